"""Invented documents in several layouts, model-labelled. `SAMPLES` helped to choose the prompt; `UNSEEN` did not."""

FIELDS = ("supplier", "date", "total", "order number", "IBAN")

# A file's text, and for each field the right value; or None where the document has none.
Samples = dict[str, tuple[str, tuple[str | None, ...]]]

SAMPLES: Samples = {
    "0417.txt": (
        "Bill to: Marlow & Finch Architects\n14 Quay Street, Bristol\n\nINVOICE 2291\n\nFrom: Ostrander Glazing Ltd\n"
        "Issued 4 March 2024. Payment due 3 April 2024.\nYour order: PO-7731\n\nDouble-glazed units, 3: £1,260.00\n"
        "Fitting: £240.00\nSubtotal: £1,500.00\nVAT 20%: £300.00\nAmount payable: £1,800.00\n",
        ("Ostrander Glazing Ltd", "4 March 2024", "1,800.00", "PO-7731", None),
    ),
    "water.md": (
        "# Fenland Water\n\nMrs A. Okafor, account 5520 1187\n\nStatement of 12/09/2023, for 1 June 2023 to 31 August "
        "2023\n\n|Charge|Amount|\n|---|---|\n|Last bill|88.10|\n|Paid, thank you|-88.10|\n|Fresh water|51.30|\n"
        "|Waste water|43.15|\n|To pay|94.45|\n\nWe will collect it on 26/09/2023.\n",
        ("Fenland Water", "12/09/2023", "94.45", None, None),
    ),
    "beleg.txt": (
        "Tischlerei Hagedorn GmbH, Am Markt 3, 37073 Göttingen\n\nAn: Praxis Dr. Lenz\n\nRechnung Nr. 118\n"
        "Rechnungsdatum: 17.01.2025\nLieferdatum: 09.01.2025\n\nRegal, Eiche: 1.050,00 €\nUmsatzsteuer 19 %: 199,50 €\n"
        "Gesamtbetrag: 1.249,50 €\n\nBitte überweisen Sie auf DE02 1203 0000 0000 2020 51.\n",
        ("Tischlerei Hagedorn GmbH", "17.01.2025", "1.249,50", None, "DE02 1203 0000 0000 2020 51"),
    ),
    "quote.txt": (
        "Dear Ms Varga,\n\nThank you for your enquiry of May 2, 2024. We will send our price for the 40 chairs once "
        "the fabric is chosen.\n\nYours,\nJo Pruitt\nKestrel Seating Inc.\nMay 6, 2024\n",
        ("Kestrel Seating Inc", "May 6, 2024", None, None, None),
    ),
}

_THINGS = "tower", "ladder", "mixer", "pump", "heater", "drill", "barrier", "lamp", "cable", "trailer", "hoist", "saw"
_TERMS = "\n\n".join(
    f"{number}. The hirer answers for the {thing} from delivery until collection, and must keep it dry, locked and "
    f"insured. Any fault in the {thing} must be reported at once, and no repair may be made without written consent. "
    "Wear that comes of careful use is not charged for."
    for number, thing in enumerate(_THINGS, 1)
)
UNSEEN: Samples = {
    "receipt.txt": (
        "GULLY ROAD HARDWARE\n88 Gully Road, Dunedin\n\n14/08/2024 10:42  Till 2\n\nWood screws 4x40   7.90\n"
        "Masking tape   4.50\nPaint 1 L   32.00\n\nTOTAL   44.40\nCash   50.00\nChange   5.60\n",
        ("GULLY ROAD HARDWARE", "14/08/2024", "44.40", None, None),
    ),
    "dispatch.eml": (
        "From: Tansy Books <shop@tansy.example>\nTo: lee@example.org\nDate: Tue, 9 Jul 2024 08:15:00 +0000\n"
        "Subject: Your books are on their way\n\nHello Lee,\n\nOrder 55-90213 of 8 July 2024 should arrive by 12 July."
        "\n\nBooks: $61.00\nShipping: $4.99\nCharged to your card: $65.99\n",
        ("Tansy Books", "8 July 2024", "65.99", "55-90213", None),
    ),
    "facture.txt": (
        "Facture F-0092\n\nClient : Café des Ormes\nÉmetteur : Blanchisserie Roux SARL\n\nDate : 3 octobre 2024\n"
        "Échéance : 2 novembre 2024\nBon de commande : BC-441\n\nNappes, 120 : 300,00 €\nTVA 20 % : 60,00 €\n"
        "Total TTC : 360,00 €\n\nIBAN : FR76 3000 6000 0112 3456 7890 189\n",
        ("Blanchisserie Roux SARL", "3 octobre 2024", "360,00", "BC-441", "FR76 3000 6000 0112 3456 7890 189"),
    ),
    "hosting.html": (
        "<h1>Invoice</h1><p>Cloudmere, Inc.</p><table><tr><th>Invoice number<td>CM-20931<tr><th>Date of issue"
        "<td>February 1, 2025<tr><th>Date due<td>March 3, 2025</table><p>Billed to Quill Labs</p><table><tr><th>Item"
        "<th>Amount<tr><td>Servers<td>$412.00<tr><td>Storage<td>$38.20<tr><td>Credit<td>-$50.00<tr><td>Amount due"
        "<td>$400.20</table>",
        ("Cloudmere, Inc", "February 1, 2025", "400.20", None, None),
    ),
    "letter.txt": (
        "21 November 2023\n\nDear Mr Adeyemi,\n\nFor tuning your piano on 16 November and replacing two strings at £18 "
        "each, I ask £131 in all. Please pay into GB29 NWBK 6016 1331 9268 19 within a month.\n\nYours,\nIda Marsh\n",
        ("Ida Marsh", "21 November 2023", "131", None, "GB29 NWBK 6016 1331 9268 19"),
    ),
    "hire.txt": (
        "Brackley Plant Hire\n\nHire invoice for Denholm Builders\nDate: 2024-06-28\nPurchase order: 88120\n\n"
        f"{_TERMS}\n\nHire: £2,140.00\nDelivery: £60.00\nVAT: £440.00\nTotal: £2,640.00\n",
        ("Brackley Plant Hire", "2024-06-28", "2,640.00", "88120", None),
    ),
}
