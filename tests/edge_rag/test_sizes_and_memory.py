import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.runtime import InputFault, format_size, memory, parse_size


@pytest.mark.parametrize(
    ("text", "count"), [("2GB", 2 * 10**9), ("1.5 g", 15 * 10**8), ("512MiB", 2**29), ("4096", 4096), (4096, 4096)]
)
def test_sizes_are_read(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "0", "2 GB please", "1e9", "9" * 400, "nan"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputFault):
        parse_size(text)


@given(st.integers(1000, 10**15))
def test_a_printed_size_reads_back(count):
    assert parse_size(format_size(count)) == pytest.approx(count, rel=0.051)


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"memory.max": "2000"}, [2000]),
        ("0::/", {"memory.max": "max"}, []),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "3000"}, [3000]),
        ("5:cpu:/x\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "1000"}, [1000]),
    ],
)
def test_container_limits_are_found(tmp_path, membership, files, limits):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.container_limits(tmp_path) == limits


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "held"),
    [
        ("0::/", "", "memory.max", "anon 600\nfile 900\nshmem 100"),
        ("4:memory:/", "memory", "memory.limit_in_bytes", "total_cache 900\ntotal_rss 600\ntotal_shmem 100"),
    ],
)
def test_a_containers_room_is_its_limit_less_what_cannot_be_dropped(tmp_path, membership, folder, limit, held):
    group = f"sys/fs/cgroup/{folder}"
    for name, text in {
        "proc/self/cgroup": membership,
        f"{group}/{limit}": "2000",
        f"{group}/memory.stat": held,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.container_room(tmp_path) == [1300]
