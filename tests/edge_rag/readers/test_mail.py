from email.message import EmailMessage

import pytest

from edge_rag.readers.source import Reading, Unreadable
from tests.support.documents import docx, paragraph, pdf, placed, sections_of, text_of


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
    assert [warning.split(",")[0] for warning in reading.warnings] == ["bad.docx: is damaged"]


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
