import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from edge_rag.readers import limits
from edge_rag.readers.source import Reading, Unreadable
from tests.support.documents import docx, paragraph, sections_of, text_of, zipped


def tarred(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, next(iter(files))
        archive.addfile(link)
    return file.getvalue()


PACKERS = {
    "a.zip": zipped,
    "a.tar": tarred,
    "a.TGZ": lambda files: gzip.compress(tarred(files)),
    "a.tar.xz": lambda files: lzma.compress(tarred(files)),
}


def read(name, data):
    reading = Reading()
    return [(item.locator.part, item.text) for item in sections_of(name, data, reading)], reading.warnings


@pytest.mark.parametrize("name", PACKERS)
def test_members_are_read_or_reported(name):
    files = {
        "club/minutes.docx": docx(paragraph("Carried")),
        "club/broken.docx": b"PK",
        "club/song.mp3": b"1",
        "club/old.zip": zipped({"é.txt": "Older"}),
        "club/empty.txt": b"",
        "__MACOSX/club/._minutes.docx": b"litter",
    }
    sections, warnings = read(name, PACKERS[name](files))
    assert sections == [("club/minutes.docx", "Carried"), ("club/old.zip, é.txt", "Older")]
    broken, song = sorted(warning[warning.index("club/") :] for warning in warnings)
    assert broken.startswith("club/broken.docx: is damaged")
    assert song == "club/song.mp3: was passed over: audio or video"


@pytest.mark.parametrize("name", PACKERS)
def test_secrets_and_installed_packages_are_passed_over_as_in_a_folder(name):
    secrets = {"app/id_rsa": b"a", "app/x.txt": b"url,username,password\na,b,c", "app/.env": b"A=b"}
    folders = ("app/node_modules", "app/env", "app/.git")
    files = {f"{folder}/{file}": b"Text" for folder in folders for file in ("pyvenv.cfg", "lib/a.txt")}
    reading = Reading(named=name)
    sections = sections_of(name, PACKERS[name](secrets | files | {"app/notes.txt": b"Mine"}), reading)
    assert [section.text for section in sections] == ["Mine"]
    reported = [warning[warning.index("app/") :].partition(": was passed over")[0] for warning in reading.warnings]
    assert sorted(reported) == sorted([*secrets, *folders])


def test_naming_an_archive_does_not_name_its_members():
    assert text_of("id_rsa.zip", zipped({"id_rsa": "a", "id_rsa.zip": zipped({})}), Reading(named="id_rsa.zip")) == ""


@pytest.mark.parametrize("name", PACKERS)
def test_archives_keep_to_the_limit(name, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 100_000)
    assert len(text_of(name, PACKERS[name]({"a.txt": b"a" * 70_000}))) == 70_000
    with pytest.raises(Unreadable, match="limit of 100 KB"):
        text_of(name, PACKERS[name]({f"{number}.txt": b"a" * 30_000 for number in range(4)}))


def test_archives_within_archives_share_the_limits(monkeypatch):
    data = zipped({"core.txt": "core"})
    for _ in range(limits.NESTING + 1):
        data = zipped({"a.zip": data})
    sections, (warning,) = read("a.zip", data)
    assert not sections and "nested more than" in warning
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 100_000)
    inner = zipped({"a.txt": "a" * 60_000})
    with pytest.raises(Unreadable, match="limit of 100 KB"):
        text_of("a.zip", zipped({f"{number}.zip": inner for number in range(5)}))


def test_a_damaged_or_locked_member_costs_only_itself():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("damaged", "locked", "odd", "sound"):
            archive.writestr(f"{name}.txt", name.upper())
        archive.getinfo("locked.txt").flag_bits |= 1
        archive.getinfo("odd.txt").compress_type = 9
    sections, warnings = read("a.zip", file.getvalue().replace(b"DAMAGED", b"DAMAGXD"))
    assert sections == [("sound.txt", "SOUND")]
    assert [warning.split()[:3] for warning in warnings] == [
        ["damaged.txt:", "is", "damaged"],
        ["locked.txt:", "is", "encrypted;"],
        ["odd.txt:", "is", "packed"],
    ]


@pytest.mark.parametrize("damage", [lambda data: data[:2000], lambda data: data[:1024] + b"x" * 512 + data[1536:]])
def test_a_damaged_tar_keeps_its_first_files_and_says_so(damage):
    sections, warnings = read("a.tar", damage(tarred({"a.txt": b"First", "b.txt": b"b" * 2000})))
    assert sections == [("a.txt", "First")]
    assert "last files may be missing" in warnings[0]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Договор аренды квартиры.txt", "cp866"),
        ("賃貸契約書の写し.txt", "cp932"),
        ("Zoë.txt", "utf-8"),
        ("Müller Verträge.txt", "cp437"),
    ],
)
def test_zip_names_in_a_local_code_page(name, encoding):
    stand_in = "x" * len(name.encode(encoding))
    assert read("a.zip", zipped({stand_in: "Text"}).replace(stand_in.encode(), name.encode(encoding)))[0] == [
        (name, "Text")
    ]
