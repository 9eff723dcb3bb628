"""Files that are not where they were: deleted, moved, online only, or on a disk that is away."""

import os
import shutil
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Library
from edge_rag.cli import calibration_text, training_text
from edge_rag.index import Store
from edge_rag.ingest import disks, plan, walk
from edge_rag.ingest.names import Tree, is_within
from tests.index.stand_in import prose
from tests.support.ingesting import counts, reasons, write
from tests.support.namespaces import mount, unmount, with_mounts, with_permissions


def names(library):
    return sorted(map(os.path.basename, library.files()))


def swap_drives(folder, second_place, identity):
    if identity == "unknown":  # as on FAT, exFAT and network disks
        disks._IDENTIFIED_SYSTEMS.clear()
    media = folder / "media"
    with Library(folder / "library.db") as library:
        first = write(mount(media / "A"), {"a.txt": "one", "papers/b.txt": "two"})
        device = first.stat().st_dev
        library.ingest(media)
        unmount(first)
        second = write(mount(media / second_place), {"c.txt": "three", "papers/d.txt": "four", "e.txt": "five"})
        print("The same device number:", second.stat().st_dev == device)
        for _ in range(3):
            report = library.ingest(media)
            assert report.removed == 0 and "nothing was removed" in report.failed[0].reason
        assert len(library.refresh(*library.files())) == 2
        shutil.rmtree(second / "papers")
        (second / "c.txt").unlink()
        library.ingest(media)
        assert names(library) == ["a.txt", "b.txt", "e.txt"]


@pytest.mark.parametrize("identity", ["known", "unknown"])
@pytest.mark.parametrize("second_place", ["A", "B"])
def test_another_drive_does_not_take_the_place_of_the_first(tmp_path, second_place, identity):
    with_mounts(swap_drives, tmp_path, second_place, identity)


def as_on_fat(identity):
    """Its times are coarse, and it gives the modification time for the change time."""

    def with_one_time(kind, path, size, _mtime_ns, _ctime_ns, *rest):
        return tuple.__new__(kind, (path, size, 10**18, 10**18, *rest))

    walk.File.__new__ = with_one_time
    disks._IDENTIFIED_SYSTEMS.clear()
    disks._uuid_of = lambda _: identity[0]


def swap_sticks_that_share_files(folder, has_uuid):
    as_on_fat(uuid := ["1111-AAAA" * bool(has_uuid)])
    files, stick = {f"{number}.txt": f"text {number}" for number in range(5)}, folder / "stick"
    with Library(folder / "library.db") as library:
        library.ingest(write(mount(stick), files))
        (stick / "4.txt").unlink()
        assert library.ingest(stick).removed == 1
        unmount(stick)
        uuid[0] = "2222-BBBB" * bool(has_uuid)
        write(mount(stick), dict(list(files.items())[: 3 if has_uuid else 1]))
        for _ in range(2):
            assert library.ingest(stick).removed == 0 and len(library.files()) == 4


@pytest.mark.parametrize("has_uuid", ["", "yes"])
def test_a_copied_file_does_not_make_one_stick_pass_for_another(tmp_path, has_uuid):
    with_mounts(swap_sticks_that_share_files, tmp_path, has_uuid)


@pytest.mark.skipif(os.name != "posix", reason="needs device files")
def test_a_partition_is_looked_up_by_its_device(tmp_path, monkeypatch):
    for name, target in {"0000": tmp_path / "gone", "1111": "/dev/null", "2222": "/dev/zero"}.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.setattr(disks, "_BY_UUID", tmp_path)
    assert [disks._uuid_of(device) for device in (os.stat("/dev/zero").st_rdev, -1)] == ["2222", None]


def rename_on_a_disk_without_identity(folder):
    disks._IDENTIFIED_SYSTEMS.clear()
    docs = write(mount(folder / "disk") / "docs", {"s/a.txt": "one", "s/b.txt": "two", "s/c.txt": "three"})
    with Library(folder / "library.db") as library:
        library.ingest(docs)
        (docs / "s").rename(docs / "t")
        assert (counts(report := library.ingest(docs)), report.failed) == ((3, 0, 0, 3), [])
        papers = write(docs.rename(docs.with_name("papers")), {"t/c.txt": "edited"})
        assert counts(library.ingest(papers)) == (3, 0, 0, 3)


def test_a_folder_renamed_on_a_disk_without_identity_leaves_no_dead_copies(tmp_path):
    with_mounts(rename_on_a_disk_without_identity, tmp_path)


def mount_under_another_name(folder):
    with Library(folder / "library.db") as library:
        library.ingest(first := write(mount(folder / "A"), {"a.txt": "one"}))
        (second := folder / "A1").mkdir()
        subprocess.run(["mount", "--no-mtab", "--move", first, second], check=True)
        library.ingest(write(mount(folder / "B"), {"copy.txt": "one"}))
        assert names(library) == ["a.txt", "copy.txt"]
        assert counts(library.ingest(second)) == (1, 0, 0, 1) and not library.files([first])


def test_a_disk_that_comes_back_under_another_name_leaves_no_dead_copies(tmp_path):
    with_mounts(mount_under_another_name, tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_question_keeps_a_link_to_a_disk_that_is_away(library, folder, tmp_path):
    disk = write(tmp_path / "disk", {"boiler.txt": "one"})
    (write(folder, {"a.txt": "two"}) / "boiler.txt").symlink_to(disk / "boiler.txt")
    library.ingest(folder)
    disk.rename(tmp_path / "away")
    (folder / "a.txt").unlink()
    assert reasons(library.refresh(*library.files())) == {"boiler.txt": "broken link"}
    assert names(library) == ["boiler.txt"]
    (folder / "boiler.txt").unlink()
    assert library.refresh(*library.files()) == library.files() == []


def test_a_question_does_not_list_all_of_the_folder_that_a_named_file_was_in(library, folder, monkeypatch):
    library.ingest(write(folder, {"a.txt": "one"} | {f"big/{number}.txt": "x" for number in range(100)}) / "a.txt")
    (folder / "a.txt").unlink()
    listed, look_at = [], walk.look_at
    monkeypatch.setattr(plan, "LISTING_S", 0.02)
    monkeypatch.setattr(walk, "look_at", lambda *given: listed.append(time.sleep(0.01)) or look_at(*given))
    assert library.refresh(*library.files()) == library.files() == [] and len(listed) < 20


def lose_leave_to_enter(folder):
    docs = write(folder / "docs", {"a.txt": "one", "old/b.txt": "two", "old/older/c.txt": "three"})
    with Library(folder / "library.db") as library:
        library.ingest(docs)
        (docs / "old").chmod(0o644)  # as `chmod -R 644` does: it can still be listed
        try:
            assert list(reasons(library.refresh(*library.files()))) == ["b.txt", "c.txt"]
            assert list(reasons(library.ingest(docs).failed)) == ["b.txt", "older"] and len(library.files()) == 3
        finally:
            (docs / "old").chmod(0o755)


def test_files_that_cannot_be_looked_at_are_not_taken_for_deleted(tmp_path):
    with_permissions(lose_leave_to_enter, tmp_path)


def lose_a_bind_mount(folder):
    docs = write(folder / "docs", {"a.txt": "one", "old/b.txt": "two"})
    share, other = write(folder / "share", {"c.txt": "three"}), write(folder / "other", {"d.txt": "four"})
    with Library(folder / "library.db") as library:
        library.ingest(mount(docs / "share", share).parent)
        unmount(docs / "share")
        shutil.rmtree(docs / "old")
        assert list(reasons(library.ingest(docs).failed)) == ["share"]
        library.ingest(mount(docs / "share", other).parent)
        assert names(library) == ["a.txt", "c.txt", "d.txt"]
        unmount(docs / "share")
        (share / "c.txt").unlink()
        library.ingest(mount(docs / "share", share).parent)
        assert names(library) == ["a.txt", "d.txt"]


def test_a_bind_mount_that_is_absent_keeps_its_documents(tmp_path):
    with_mounts(lose_a_bind_mount, tmp_path)


def as_first_released(library):
    with Store(library.path, None) as store:
        old = ((stamp, stamp.digest.split(":")) for stamp in store.stamps().values())
        store.touch(replace(stamp, digest=":".join((*parts[:2], "2049", parts[3]))) for stamp, parts in old)


def test_stamps_with_device_numbers_lose_no_folder_and_are_renewed(library, folder):
    library.ingest(write(folder, {"a.txt": "one", "b.txt": "two", "usb/c.txt": "three", "later/d.txt": "four"}))
    as_first_released(library)
    for name in ("b.txt", "usb/c.txt"):
        (folder / name).unlink()
    report = library.ingest(folder)
    assert (counts(report), list(reasons(report.failed))) == ((0, 0, 2, 1), ["usb"])
    shutil.rmtree(folder / "later")
    library.ingest(folder)
    assert names(library) == ["a.txt", "c.txt"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_renamed_folder_leaves_no_dead_copies(library, folder, is_old):
    library.ingest(write(folder, {f"sub/{name}.txt": prose(name) for name in ("a", "b", "edited")}))
    if is_old:
        as_first_released(library)
    renamed = write(folder.rename(folder.with_name("papers")), {"sub/edited.txt": "new"})
    report = library.ingest(renamed)
    assert (counts(report), report.embedded) == ((3, 0, 0, 3), 1)
    assert library.files() == library.files([renamed])


def test_a_locked_file_keeps_its_text_when_it_moves_but_a_copy_gets_none(library, folder, shared_data):
    file = shutil.copy(shared_data / "documents" / "password-protected.pdf", folder / "a.pdf")
    library.ingest(folder, passwords="openpassword")
    text = library.text(file)
    shutil.copy(file, folder / "copy.pdf")
    assert list(reasons(library.ingest(folder).failed)) == ["copy.pdf"]
    file.rename(folder / "b.pdf")
    for expected in ((1, 0, 0, 1), (0, 0, 1, 0)):
        assert counts(library.ingest(folder)) == expected and library.text("b.pdf") == text


def test_copies_and_a_folder_that_shares_one_file_are_not_taken_for_moves(library, folder, tmp_path):
    away = write(tmp_path / "away", {"licence.txt": "same", "a.txt": "one", "b.txt": "two"})
    library.ingest(away, write(tmp_path / "stays", {"copy.txt": "same"}))
    shutil.rmtree(away)
    library.ingest(write(folder, {"licence.txt": "same"}))
    assert names(library) == ["a.txt", "b.txt", "copy.txt", "licence.txt"]


@pytest.mark.parametrize(
    "flags", [{"st_flags": 0x40000000}, {"st_file_attributes": 0x400020}], ids=["macOS", "Windows"]
)
def test_files_that_are_online_only_are_not_opened(library, folder, monkeypatch, flags):
    """The flags are those that the systems document. No cloud drive is involved."""

    def with_flags(path, *arguments, stat=os.stat, **options):
        status = stat(path, *arguments, **options)
        if "cloud" not in os.path.basename(str(path)):
            return status
        return SimpleNamespace(**{name: getattr(status, name) for name in dir(status) if name[:3] == "st_"} | flags)

    library.ingest(write(folder, {"cloud-held.txt": "one", "cloud-edited.txt": "two"}))
    write(folder, {"cloud-new.txt": "three", "cloud-edited.txt": "later", "local.txt": "four"})
    monkeypatch.setattr(os, "stat", with_flags)
    report = library.ingest(folder)
    assert (counts(report), len(report.skipped), report.failed) == ((1, 0, 0, 0), 3, [])
    assert list(reasons(library.refresh(*library.files())).items()) == [("cloud-edited.txt", report.skipped[0].reason)]
    assert (library.text("cloud-held.txt"), library.text("cloud-edited.txt")) == ("one", "two")
    assert [passage.text for passage in training_text.read_passages([folder])] == ["four"]
    assert calibration_text.excerpts([str(folder)], None, None) == ["four"]
    assert counts(library.ingest(folder, fetch_online=True)) == (1, 1, 2, 0)


def test_an_icloud_stub_is_not_a_deletion(library, folder):
    library.ingest(write(folder, {"a.txt": "one"}))
    (folder / "a.txt").rename(folder / ".a.txt.icloud")
    assert library.ingest(folder).removed == 0


paths = st.lists(st.sampled_from(["a", "a.b", "a b", "a0", "é"]), min_size=1, max_size=3).map(
    lambda parts: os.sep + os.sep.join(parts)
)


@given(st.sets(paths), paths | st.just(os.sep))
def test_a_tree_finds_what_a_pass_over_all_would(held, root):
    assert sorted(Tree(held).under(root)) == sorted(path for path in held if is_within(path, root))
