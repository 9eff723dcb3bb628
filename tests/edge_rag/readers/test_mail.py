import base64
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
