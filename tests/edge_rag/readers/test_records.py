"""XML, calendars, contacts and subtitles."""

import base64
import datetime

import pytest

from edge_rag.readers.source import Reading
from tests.support.documents import blocks_of, line_with, lines_of, sections_of, text_of

INVOICE = """<?xml version="1.0" encoding="ISO-8859-1"?><!DOCTYPE i [<!ENTITY shop "Café Noir">]>
<i:invoice xmlns:i="urn:i" number="17"><!-- paid late -->
<seller><name>&shop;</name></seller><buyer><name>Zoë</name></buyer>
<line><item>Tea</item><price currency="EUR">3</price></line><line><price>4</price><item>Milk</item></line>
<terms>Pay <b>with</b>in 10<sup>2</sup> days</terms></i:invoice>"""


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8", "utf-8-sig", "utf-16"])
def test_xml_values_keep_their_names(encoding):
    lines = lines_of("a.xml", f"\n{INVOICE}".encode(encoding))
    assert lines[:4] == ["number: 17", "[comment: paid late]", "seller.name: Café Noir", "buyer.name: Zoë"]
    assert line_with(lines, "Tea") == "item: Tea | price.currency: EUR | price: 3"
    assert line_with(lines, "Milk") == "item: Milk | price: 4"
    assert lines[-1] == "terms: Pay within 10^2 days"


def test_notes_and_feeds_are_documents_with_their_attachments():
    data = base64.encodebytes(b"Soak them first. " * 20).decode()
    content = '<![CDATA[<en-note><div><en-todo checked="true"/>Beans &amp; <s>ham</s></div></en-note>]]>'
    resource = f"<resource><data>{data}</data><a><file-name>tip.txt</file-name></a></resource>"
    note, tip, *_ = sections_of(
        "a.enex", f"<e><note><title>Stew</title><content>{content}</content>{resource}</note></e>"
    )
    assert (note.title, note.text) == ("Stew", "Stew\n\n[x] Beans & [struck out: ham]")
    assert (tip.locator.part, tip.text[:16]) == ("tip.txt", "Soak them first.")
    items = "".join(f"<item><title>{title}</title><text>&lt;p>a&lt;/p></text></item>" for title in ("One", "Two"))
    assert [item.title for item in sections_of("a.rss", f"<rss><channel>{items}</channel></rss>")] == ["One", "Two"]


def test_xml_prose_keeps_its_tables_and_equations():
    rows = "<row><entry>Beta</entry><entry/><entry>2 mg</entry></row>"
    head = "<thead><row><entry>Drug</entry><entry>Adult</entry><entry>Child</entry></row></thead>"
    half = "<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>"
    lines = lines_of("a.xml", f"<article><para>Take {half} <del>now</del></para><table>{head}{rows}</table></article>")
    assert (lines[0], lines[-1]) == ("Take 1/2 [struck out: now]", "Drug: Beta | Child: 2 mg")


def test_long_codes_are_not_taken_for_attachments():
    code, reading = "ACGT" * 80, Reading()
    assert (text_of("a.xml", f"<a><gene>{code}</gene></a>", reading), reading.warnings) == (f"gene: {code}", [])


def test_xml_reads_no_other_file_and_expands_no_bomb(tmp_path):
    (tmp_path / "private").write_text("secret")
    assert "secret" not in text_of(
        "a.xml", f'<!DOCTYPE c [<!ENTITY e SYSTEM "{(tmp_path / "private").as_uri()}">]><c>&e;</c>'
    )
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
    bomb = f'<!DOCTYPE c [<!ENTITY e0 "ha">{entities}]><c>&e9;</c>'
    assert text_of("a.xml", bomb) == bomb


@pytest.mark.parametrize("name", ["a.xml", "a.ics", "a.vcf", "a.srt"])
def test_a_file_that_is_something_else_is_still_text(name):
    assert text_of(name, "<a>Tea & milk") == "<a>Tea & milk"


def calendar(*events, head=""):
    return (
        f"BEGIN:VCALENDAR\n{head}"
        + "".join(f"BEGIN:VEVENT\n{event}\nEND:VEVENT\n" for event in events)
        + "END:VCALENDAR"
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_event(newline):
    event = r"""UID:1
ATTENDEE;CN="Lee, Al: Dr";PARTSTAT=DECLINED:MAILTO:al@example.org
DESCRIPTION:Bring tea\, milk\nand C:\\new
SUMMARY;LANGUAGE=en:Café
DTSTART;TZID=Europe/Paris:20240612T083000
DURATION:PT1H30M
RRULE:FREQ=MONTHLY;INTERVAL=2;BYDAY=2WE;UNTIL=20241231T000000Z
EXDATE;VALUE=DATE:20240814
STATUS:CANCELLED
BEGIN:VALARM
DESCRIPTION:Reminder
END:VALARM"""
    data = calendar(event).encode().replace(b"\xc3", b"\xc3\n ").replace(b"\n", newline.encode())
    assert lines_of("a.ics", data) == [
        *("Event: Café", "Starts: Wednesday 2024-06-12 08:30 Europe/Paris", "Except on: Wednesday 2024-08-14"),
        *("Lasts: 1 hours 30 minutes", "Repeats: every 2 months on second Wednesday until 2024-12-31"),
        *("Status: cancelled", "Attendee: Lee, Al: Dr <al@example.org> (declined)"),
        *("Description: Bring tea, milk", r"and C:\new"),
    ]


def test_a_description_whose_lines_are_not_folded_is_whole():
    event = "DESCRIPTION:Bring tea\n\nNote: no dogs\nLOCATION:Park"
    assert lines_of("a.ics", calendar(event))[1:] == ["Location: Park", "Description: Bring tea", "Note: no dogs"]


def test_times_are_those_that_the_calendar_shows():
    events = ["DTSTART:20240630T233000Z", "DTSTART;VALUE=DATE:20240701\nDTEND;VALUE=DATE:20240704"]
    data = calendar(*events, head="X-WR-TIMEZONE:Europe/London\n")
    times = [line for line in lines_of("a.ics", data) if "2024" in line]
    assert times == [
        "Starts: Monday 2024-07-01 00:30 Europe/London",
        "Starts: Monday 2024-07-01",
        "Ends: Wednesday 2024-07-03",
    ]
    assert [next(iter(part.blocks)).date for part in blocks_of("a.ics", data)] == [datetime.date(2024, 7, 1)] * 2
    assert "23:30 UTC" in text_of("a.ics", calendar(events[0], head="X-WR-TIMEZONE:../nowhere\n"))


def test_contacts_of_every_version():
    data = r"""BEGIN:VCARD
VERSION:2.1
N;CHARSET=UTF-8;ENCODING=QUOTED-PRINTABLE:M=C3=BCller;Zo=C3=
=AB;;Dr
TEL;CELL;PREF:07700 900001
PHOTO;ENCODING=BASE64;JPEG:AAAA
 BBBB

END:VCARD
BEGIN:VCARD
FN:Al Lee
ADR;TYPE=home:;;1 High St\nFlat 2\; rear;Leeds;;LS1;
item1.TEL;type=pref:tel:+44-113-496-0000
item1.X-ABLabel:_$!<Boat>!$_
BDAY:19800229
END:VCARD"""
    assert [(item.title, item.text.splitlines()[1:]) for item in sections_of("a.vcf", data)] == [
        ("Dr Zoë Müller", ["Phone (mobile): 07700 900001"]),
        (
            "Al Lee",
            [
                "Address (home): 1 High St, Flat 2; rear, Leeds, LS1",
                "Phone (boat): +44-113-496-0000",
                "Birthday: 1980-02-29",
            ],
        ),
    ]


SUBTITLES = {
    "a.srt": "1\n00:00:01,000 --> 00:00:03,200\n{\\an8}The pump is\n<i>in</i> shed\n\n"
    "2\n00:00:03,300 --> 00:00:05,900\n12\n\n3\n00:00:06,000 --> 00:00:07,000\n& 3 < 4.\n\n"
    "4\n01:02:03,000 --> 01:02:05,000\nLater.\n",
    "a.vtt": "WEBVTT\n\nSTYLE\n::cue {}\n\n00:01.000 --> 00:03.200 align:start\nThe pump is <c.red>in</c> shed\n\n"
    "NOTE check\n\nsecond\n00:03.300 --> 00:05.900\n12 &amp; 3 &lt; 4.\n\n01:02:03.000 --> 01:02:05.000\nLater.\n",
    "a.sbv": "0:00:01.000,0:00:03.200\nThe pump is in shed\n12 & 3 < 4.\n\n1:02:03.000,1:02:05.000\nLater.\n",
    "a.ass": "[Events]\nDialogue: 0,0:00:01.00,0:00:03.20,Main,,0,0,0,,The pump is {\\i1}in\\Nshed 12 & 3 < 4.\n"
    "Dialogue: 0,1:02:03.00,1:02:05.00,Main,,0,0,0,,Later.\n",
}


@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles_are_running_text_with_its_times(name):
    assert [(item.locator.part, item.text) for item in sections_of(name, SUBTITLES[name].replace("\n", "\r\n"))] == [
        ("at 0:00:01", "The pump is in shed 12 & 3 < 4."),
        ("at 1:02:03", "Later."),
    ]


def test_transcripts_name_their_speakers_and_say_scrolling_lines_once():
    def transcript(*cues):
        return lines_of(
            "a.vtt", "WEBVTT\n\n" + "".join(f"00:0{at}.000 --> 00:09.000\n{cue}\n\n" for at, cue in enumerate(cues))
        )

    assert transcript("<v Ann>We start", "<v Ann>in May.</v>", "<v Al>No.", "<v Al>No.") == [
        "Ann: We start in May.",
        "Al: No. No.",
    ]
    assert transcript("we<00:00:00.500><c> start</c>", "we start", "we start\nin<00:00:02.500><c> May</c>") == [
        "we start in May"
    ]


def test_an_xml_table_keeps_what_is_in_no_row_and_lowered_figures_stay_apart():
    rows = "<tr><td>Bits</td><td>101<sub>2</sub></td></tr><tr><td>Half</td><td>1<sup>1</sup>/<sub>2</sub></td></tr>"
    text = text_of("a.xml", f"<r><table><caption>Sizes</caption>{rows}<source>Our survey</source></table></r>")
    assert all(part in text for part in ("Sizes", "Our survey", "101_2", "1 1/2"))
