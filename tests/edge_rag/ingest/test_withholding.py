"""Secrets and clutter stay out of a library, and ordinary documents that look like them do not."""

import gzip

import pytest

from edge_rag import readers
from edge_rag.cli.training_text import read_passages
from edge_rag.ingest import pool
from edge_rag.readers import clutter, withheld
from tests.support.ingesting import counts, reasons, write

BODY = "QUJD" * 16  # no real key
KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{BODY}\n-----END OPENSSH PRIVATE KEY-----\n"
LOGINS = "name,url,username,password,note\nbank,https://bank.example,me,hunter2,\n"
SECRETS = {
    withheld.KEY: {
        "id_rsa": KEY,
        "id_ed25519.bak": "x",
        "aws.pem": f"-----BEGIN CERTIFICATE-----\n{BODY}\n-----END CERTIFICATE-----\n" + KEY.replace("OPENSSH", "RSA"),
        "deploy.txt": KEY.replace("\n", "\r\n").encode("utf-16"),
        "project-1234.json": '{"type": "service_account", "private_key": "' + KEY.replace("\n", "\\n") + '"}',
        "backup.asc": f"-----BEGIN PGP PRIVATE KEY BLOCK-----\nVersion: 2\n\n{BODY}\n",
        "wg0.conf": f"[Interface]\nPrivateKey = {BODY[:43]}=\n",
    },
    withheld.CREDENTIALS: {
        "prod.env": "DB=x\n",
        "staging.env.gz": gzip.compress(b"DB=x\n"),
        "credentials.json": '{"password": "hunter2"}',
        "credentials (1).JSON": "{}",
        "secrets.yaml": "db: hunter2",
        "github-recovery-codes.txt": "1a2b3-4c5d6",
        "terraform.tfstate": "{}",
        "aws": f"[default]\naws_access_key_id = AKIA\naws_secret_access_key = {BODY[:40]}\n",
        "settings.local": "# Production\nexport DB_HOST=db\nDB_PASSWORD=hunter2\n",
    },
    withheld.PASSWORDS: {
        "Chrome Passwords.csv": LOGINS,
        "export.csv": "\ufeff" + LOGINS.replace(",", ";"),
        "from firefox.txt": '"url","username","password","httpRealm"\n"https://a.example","me","hunter2",\n',
        "vault.json": '{\n "encrypted": false,\n "items": [{"login": {"password": "hunter2"}}]}',
        "passwords.txt": "bank hunter2",
    },
    withheld.CONVERSATION: {
        "rent.md": "# Rent?\n\n## Rent?\n\nIt is 900. [1]\n\n- [1] /home/me/lease.txt, line 1\n",
    },
    withheld.LOCK_FILE: dict.fromkeys(["package-lock.json", "yarn.lock", "Cargo.lock", "pnpm-lock.yaml"], "{}"),
}
DOCUMENTS = {
    "wifi password.txt": "The wifi password is hunter2.",
    "house.md": "# House\n\nWifi name: Nest\nPassword: hunter2\n\n## Bins\n\n- [1] Tuesdays",
    "How to reset passwords.txt": "Ask the desk.",
    "password-policy.csv": "rule,password length\nstaff,12\n",
    "ssh.md": "A key begins with -----BEGIN OPENSSH PRIVATE KEY----- and must not be shared.",
    "id_rsa.pub": f"ssh-rsa {BODY} me",
    "server.pem": f"-----BEGIN CERTIFICATE-----\n{BODY}\n-----END CERTIFICATE-----\n",
    "credentials.md": "She holds a degree in law.",
    "login.py": "PASSWORD = input()\n",
    "build.conf": "DEBUG=1\nAPI_KEY=\n",
    "Library/books.txt": "Middlemarch",
    "env/climate.txt": "It is warmer.",
}


def test_secrets_are_skipped_and_listed_and_documents_are_taken(library, folder):
    write(folder, DOCUMENTS | {name: content for files in SECRETS.values() for name, content in files.items()})
    for _ in range(2):
        report = library.ingest(folder)
        assert reasons(report.skipped) == {name: kind for kind, files in SECRETS.items() for name in files}
        assert (library.files(), report.failed) == (sorted(str(folder / name) for name in DOCUMENTS), [])


@pytest.mark.parametrize("name", ["id_rsa", "aws.pem", "staging.env.gz", "export.csv"])
def test_a_secret_that_is_named_is_taken_and_then_kept_up_to_date(library, folder, name):
    [content] = (files[name] for files in SECRETS.values() if name in files)
    assert library.ingest(write(folder, {name: content})).added == 0
    assert library.ingest(folder / name).added == 1
    write(folder, {name: content * 2})
    assert counts(library.ingest(folder)) == (0, 1, 0, 0)


def test_what_was_taken_before_it_was_known_for_a_secret_or_clutter_goes(library, folder, monkeypatch):
    write(folder, {"id_rsa": "x", "notes.txt": "Soon a key.", "node_modules/a/README.md": "Left pad"})
    with monkeypatch.context() as patch:
        patch.setattr(
            pool, "_PROGRAM", "import edge_rag.readers.withheld as w; w._NAME_PATTERNS.clear(); " + pool._PROGRAM
        )
        patch.setattr(readers, "VERSION", readers.VERSION - 1)
        patch.setattr(withheld, "by_name", lambda _: None)
        patch.setattr(clutter, "kind_of", lambda *_: None)
        assert library.ingest(folder).added == 3
    report = library.ingest(write(folder, {"notes.txt": KEY}))
    assert (report.removed, library.files()) == (3, [])


def test_dependencies_and_packages_are_skipped_unless_named(library, folder):
    skipped = {
        "web/node_modules": "left-pad/README.md",
        "py311": "pyvenv.cfg",
        "miniconda": "conda-meta/history",
        "target": "CACHEDIR.TAG",
        "Notes.app": "Contents/Info.plist",
        "Photos Library.photoslibrary": "database/log.txt",
        "Library": "Application Support/log.txt",
    }
    report = library.ingest(write(folder, {f"{place}/{name}": "text" for place, name in skipped.items()}))
    assert (report.added, {note.path for note in report.skipped}) == (0, {str(folder / place) for place in skipped})
    assert library.ingest(folder, folder / "py311", folder / "web/node_modules/left-pad").added == 2
    assert counts(library.ingest(folder)) == (0, 0, 0, 0) and len(library.files()) == 2


def test_a_secret_that_a_shell_pattern_named_is_not_taken_without_a_word(library, folder):
    told, files = [], sorted(write(folder, {"id_rsa": KEY, "notes.txt": "one"}).iterdir())
    for _ in range(2):
        library.ingest(*files, progress=lambda event: told.append(event.message))
    assert [message.split()[0] for message in told if "looks secret" in message] == [str(folder / "id_rsa")]


def test_an_adapter_learns_nothing_that_a_library_would_not_take(folder):
    write(folder, {".docker/config.txt": "token", "node_modules/a/README.md": "Left pad", "id_rsa": KEY, "a.md": "one"})
    assert [passage.text for passage in read_passages([folder])] == ["one"]
