import base64
import datetime
import struct
from email.message import EmailMessage
from urllib.parse import quote

import compressed_rtf
import pytest

from edge_rag.readers.source import Reading, Unreadable
from tests.support.compound_files import compound_file, outlook_item
from tests.support.documents import blocks_of, docx, lines_of, paragraph, pdf, placed, sections_of, text_of


def message(subject, body, **options):
    mail = EmailMessage()
    mail["Subject"] = subject
    mail.set_content(body, **options)
    return mail


def test_headers_bodies_and_attachments():
    mail = message("Договор аренды", "Смотрите вложения.", charset="koi8-r", cte="base64")
    mail["From"] = "Zoë <zoe@example.org>"
    mail.add_alternative("<p>Смотрите <b>вложения</b>.</p>", subtype="html")
    files = {
        "é.pdf": pdf("", placed(9, 9, "Rent")),
        "b.docx": docx(paragraph("Keys")),
        "bad.docx": b"PK",
        "c.mp3": b"1",
    }
    for name, data in files.items():
        mail.add_attachment(data, "application", "octet-stream", filename=name)
    mail.add_attachment(message("Earlier", "Forwarded"))
    head = "Subject: Договор аренды\nFrom: Zoë <zoe@example.org>\nAttachments: é.pdf, b.docx, bad.docx, c.mp3"
    reading = Reading()
    sections = sections_of("a.eml", bytes(mail), reading)
    assert [(section.locator.part, section.locator.page, section.text) for section in sections] == [
        (None, None, f"{head}\n\nСмотрите вложения."),
        ("é.pdf", 2, "Rent"),
        ("b.docx", None, "Keys"),
        (None, None, "Subject: Earlier\n\nForwarded"),
    ]
    assert sections[1].title == "Договор аренды"
    assert [warning.split(",")[0] for warning in reading.warnings] == [
        "bad.docx: is damaged",
        "c.mp3: was passed over: audio or video",
    ]


def test_a_plain_stub_gives_way_to_the_html():
    mail = message("News", "See HTML.")
    mail.add_alternative("<p>The office moves to Leeds on the first of May.</p>", subtype="html")
    assert text_of("a.eml", bytes(mail)).endswith("\n\nThe office moves to Leeds on the first of May.")


def test_mail_that_breaks_the_rules():
    data = "Subject: Café\nFrom: a@b@c <\nDate: soon\nContent-Type: text/plain; charset=unheard-of\n\nL’été à Paris"
    for encoding in ("utf-8", "cp1252"):
        assert text_of("a.eml", data.encode(encoding)) == "Subject: Café\nFrom: a@b@c <\nDate: soon\n\nL’été à Paris"


@pytest.mark.parametrize(("name", "newline"), [("a.mbox", "\n"), ("a.MBOX", "\r\n"), ("a.mbx", "\r"), ("Inbox", "\n")])
def test_mailboxes(name, newline):
    separator = "From a@example.org Mon Jun  1 10:00:00 2009\n"
    data = f"{separator}Subject: One\n\n>From here\n\nFrom there on\n\n{separator}Subject: Two\n\nEnd"
    assert [(item.locator.part, item.title, item.text) for item in sections_of(name, data.replace("\n", newline))] == [
        ("message 1", "One", "Subject: One\n\nFrom here\n\nFrom there on"),
        ("message 2", "Two", "Subject: Two\n\nEnd"),
    ]


def test_endless_forwarding_is_refused():
    with pytest.raises(Unreadable, match="nested"):
        text_of("a.eml", "Content-Type: message/rfc822\n\n" * 40 + "Subject: core\n\ntext")


@pytest.mark.parametrize(
    "odd", [b"Content-Type: text/html\n\n" + bytes(range(256)), b"Content-Type: message/rfc822\n\n" * 40]
)
def test_one_odd_message_does_not_cost_the_mailbox(odd):
    messages = [b"Subject: First\n\nOne", odd, b"Subject: \x01\x02 Third \xe9\n\nThree"]
    data = b"".join(b"From a@b Mon Jan  1 00:00:00 2020\n" + text + b"\n\n" for text in messages)
    reading = Reading()
    assert [item.text.split()[-1] for item in sections_of("a.mbox", data, reading)] == ["One", "Three"]
    assert [warning[:27] for warning in reading.warnings] == ["message 2 could not be read"]


@pytest.mark.parametrize("encoding", ["base64", "BASE64 "])
def test_encoded_bodies_and_forwarded_messages_are_decoded(encoding):
    def part(kind, data):
        return (
            f"--b\nContent-Type: {kind}\nContent-Transfer-Encoding: {encoding}\n\n{base64.encodebytes(data).decode()}"
        )

    parts = part("text/plain", b"See below") + part("message/rfc822", message("Earlier", "Forwarded").as_bytes())
    mail = f"Content-Type: multipart/mixed; boundary=b\n\n{parts}--b--\n"
    assert text_of("a.eml", mail) == "See below\n\nSubject: Earlier\n\nForwarded"


@pytest.mark.parametrize("field", ["received: 2024-01-01", "Received: by post", "message-id: 17", "delivered-to: Ann"])
def test_a_file_of_fields_is_not_taken_for_mail(field):
    text = f"number: 17\n{field}\namount: 500"
    assert text_of("invoice.yaml", text) == text


@pytest.mark.parametrize(
    "field",
    [
        "Return-Path: <>",
        "Received: from a.example.org\n by b.example.org; Mon, 1 Jan 2024 09:30:00 +0000",
        "Received: by 2002:a05:6a10::1 with SMTP id x",
        "Delivered-To: ann@example.org",
        "MIME-Version: 1.0",
        "Message-ID:\n <1@example.org>",
    ],
)
def test_mail_is_known_without_an_extension(field):
    assert text_of("1704101400.M1.host", f"Subject: Keys\n{field}\n\nUnder the mat") == "Subject: Keys\n\nUnder the mat"


@pytest.mark.parametrize(
    ("charset", "codec", "text"),
    [
        ("gb2312", "gbk", "朱镕基的合同"),
        ("windows-874", "cp874", "สัญญาเช่า"),
        ("iso-8859-8-i", "iso8859-8", "חוזה שכירות"),
        ("iso-8859-1", "cp1252", "Loyer de 900 €"),
        ("utf-8", "utf-8", "Договор"),
    ],
)
def test_headers_and_file_names_are_read_in_their_supersets(charset, codec, text):
    data = text.encode(codec)
    words = " ".join(f"=?{charset}?B?{base64.b64encode(half).decode().rstrip('=')}?=" for half in (data[:3], data[3:]))
    for name in (f'name="{words}"', f"name*={charset}''{quote(data)}"):
        mail = f"Subject: Re: {words} ok\nContent-Type: text/plain; {name}\n\nText"
        assert lines_of("a.eml", mail) == [f"Subject: Re: {text} ok", f"Attachments: {text}", "Text"]


def test_the_form_that_is_shown_is_the_one_that_is_read():
    mail = message("Offer", "Now £60£45. " + "Unseen words. " * 30)
    mail.add_alternative('<p>Now <s>£60</s>£45.</p><p style="display:none">Unseen words.</p>', subtype="html")
    assert lines_of("a.eml", bytes(mail))[1:] == ["Now [struck out: £60] £45."]
    mail = message("Poster", "The fair is on the first of May, on the green, from ten.")
    mail.add_alternative('<img src="cid:a"><p>Unsubscribe</p>', subtype="html")
    assert "first of May" in text_of("a.eml", bytes(mail))


def test_a_mail_gives_the_day_on_which_it_was_sent():
    assert blocks_of("a.eml", "Date: Mon, 1 Jan 2024 23:30:00 -0800\n\nHi")[0].date == datetime.date(2024, 1, 1)
    assert blocks_of("a.eml", "Date: Mon, 41 Jan 2024 23:30:00\n\nHi")[0].date is None


def test_an_invitation_is_read_and_a_logo_is_not_reported():
    mail = message("Lunch", "Join us")
    mail.add_alternative(
        "BEGIN:VCALENDAR\nBEGIN:VEVENT\nLOCATION:Canteen\nEND:VEVENT\nEND:VCALENDAR", subtype="calendar"
    )
    mail.add_attachment(b"\x89PNG", "image", "png", disposition="inline", filename="logo.png", cid="<a>")
    reading = Reading()
    lines = lines_of("a.eml", bytes(mail), reading)
    assert (lines[1], lines[-1], reading.warnings) == ("Join us", "Location: Canteen", [])


def smime(kind, content):
    identifier = bytes.fromhex("06092a864886f70d0107")
    data = (
        b"\x30\x80"
        + identifier
        + bytes([kind])
        + b"\xa0\x80\x30\x80\2\1\1\x31\0\x30\x80"
        + identifier
        + b"\1"
        + content
    )
    head = b"Subject: Keys\nContent-Type: application/pkcs7-mime\nContent-Transfer-Encoding: base64\n\n"
    return head + base64.b64encode(data)


@pytest.mark.parametrize(
    "content", [b"\xa0\x11\4\x81\x0e\nUnder the mat\xa0\2\4\0", b"\xa0\x80\x24\x80\4\6\nUnder\4\x08 the mat\0\0"]
)
def test_signed_mail_is_read_and_encrypted_mail_is_reported(content):
    assert lines_of("a.eml", smime(2, content)) == ["Subject: Keys", "Under the mat"]
    reading = Reading()
    assert lines_of("a.eml", smime(3, content), reading) == ["Subject: Keys"]
    assert "is encrypted" in reading.warnings[0]


def test_an_outlook_message_with_its_people_and_attachments():
    earlier = outlook_item({0x37: "Earlier", (0x1000, 0x1E): "Привет\0".encode("cp1251")}, 24)
    attachments = [
        {0x3707: "b.docx", 0x3701: docx(paragraph("Keys"))},
        {0x3001: "Earlier", 0x3701: earlier},
        {0x3707: "logo.png", 0x3712: "a", 0x3701: b"1"},
        {0x3707: "song.mp3", 0x3701: b"1"},
        {0x3707: "linked.pdf"},
    ]
    people = [{0x0C15: 1, 0x3001: "Al", 0x3003: "/O=EXCHANGE", 0x39FE: "al@example.org"}, {0x0C15: 2, 0x3001: "Bo"}]
    folders = {f"__attach_version1.0_#{at:08X}": outlook_item(one, 8) for at, one in enumerate(attachments)}
    folders |= {f"__recip_version1.0_#{at:08X}": outlook_item(one, 8) for at, one in enumerate(people)}
    sent = (datetime.datetime(2024, 3, 5, 9, 30) - datetime.datetime(1601, 1, 1)) // datetime.timedelta(seconds=1)
    properties = {0x37: "Rent", 0x0C1A: "Zoë", 0x0C1F: "zoe@example.org", (0x39, 0x40): sent * 10**7, 0x3FFD: 1251}
    data = compound_file(outlook_item(properties | {0x1000: "£60£45", 0x1013: "<s>£60</s>£45".encode()}, **folders))
    reading = Reading()
    head = "Subject: Rent\nFrom: Zoë <zoe@example.org>\nTo: Al <al@example.org>\nCc: Bo\nDate: 2024-03-05 09:30 UTC"
    sections = sections_of("a.msg", data, reading)
    assert sections[0].text.startswith(f"{head}\nAttachments: b.docx, Earlier, song.mp3, linked.pdf\n")
    assert sections[0].text.endswith("[struck out: £60] £45")
    assert [(item.locator.part, item.text) for item in sections[1:]] == [
        ("b.docx", "Keys"),
        ("Earlier", "Subject: Earlier\n\nПривет"),
    ]
    assert [warning.split(":")[0] for warning in reading.warnings] == ["song.mp3", "linked.pdf"]
    assert blocks_of("unnamed", data)[0].date == datetime.date(2024, 3, 5)


@pytest.mark.parametrize(
    "body",
    [
        rb"{\rtf1\ansi Caf\'e9 {\strike \'a360}{\v unseen}\par}",
        rb"{\rtf1\ansi\fromhtml1{\*\htmltag64 <p>}\htmlrtf {\b RTF only\htmlrtf0 Caf\'e9 {\*\htmltag84 <s>}"
        rb"{\*\htmltag84 &pound;}\htmlrtf \'a3\htmlrtf0 60{\*\htmltag84 </s><i hidden>}unseen\htmlrtf }\htmlrtf0}",
    ],
)
def test_outlook_bodies_in_compressed_rtf(body):
    packed = compressed_rtf.compress(body)
    assert text_of("a.msg", compound_file(outlook_item({0x1009: packed, 0x1000: "Plain"}))) == "Café [struck out: £60]"
    assert text_of("a.msg", compound_file(outlook_item({0x1009: packed[:-9], 0x1000: "Plain"}))) == "Plain"


def test_an_outlook_appointment_gives_its_place():
    names = {"__nameid_version1.0": {"__substg1.0_00030102": struct.pack("<IHH", 0x8208, 6, 2)}}
    assert text_of("a.msg", compound_file(outlook_item({0x8002: "Canteen"}, **names))) == "Location: Canteen"
