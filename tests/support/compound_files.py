"""Writes compound files ([MS-CFB]), and Outlook messages in them."""

import struct

_END, _NONE, _FAT_SECTOR = 0xFFFFFFFE, 0xFFFFFFFF, 0xFFFFFFFD


class _Sectors:
    def __init__(self, size):
        self.size, self.data, self.table = size, b"", []

    def add(self, data):
        first, count = len(self.table), -(-len(data) // self.size)
        self.data += data.ljust(count * self.size, b"\0")
        self.table += [*range(first + 1, first + count), _END][:count]
        return first if count else _END

    def packed_table(self):
        return struct.pack(f"<{len(self.table)}I", *self.table) + b"\xff" * (-4 * len(self.table) % 512)


def compound_file(tree):
    """`tree` maps names to the bytes of streams, and to further trees. It may hold some 6 MB."""
    large, small = _Sectors(512), _Sectors(64)
    entries = [{"name": "Root Entry", "kind": 5}]

    def add(parent, members):
        link = (parent, "child")
        for name in sorted(members, key=lambda name: (len(name), name.upper())):
            link[0][link[1]] = len(entries)
            entries.append(entry := {"name": name, "kind": 1})
            if isinstance(data := members[name], dict):
                add(entry, data)
            else:
                entry.update(kind=2, size=len(data), start=(small if len(data) < 4096 else large).add(data))
            link = (entry, "right")

    add(entries[0], tree)
    entries[0].update(size=len(small.data), start=large.add(small.data))
    directory = b""
    for entry in entries:
        name = entry["name"].encode("utf-16-le")
        links = (_NONE, entry.get("right", _NONE), entry.get("child", _NONE))
        place = (entry.get("start", 0), entry.get("size", 0))
        directory += struct.pack("<64sHBB3I36xIQ", name, len(name) + 2, entry["kind"], 1, *links, *place)
    small_table, first_entry = large.add(small.packed_table()), large.add(directory)
    first, count = len(large.table), len(large.table) // 127 + 1
    large.table += [_FAT_SECTOR] * count
    counts = (count, first_entry, 0, 4096, small_table, len(small.packed_table()) // 512, _END, 0)
    header = struct.pack("<8s16x5H10x8I", bytes.fromhex("d0cf11e0a1b11ae1"), 0x3E, 3, 0xFFFE, 9, 6, *counts)
    header += struct.pack(f"<{count}I", *range(first, first + count))
    return header.ljust(512, b"\xff") + large.data + large.packed_table()


def outlook_item(properties, header_size=32, **folders):
    """Properties by their numbers: text, bytes, whole numbers, or trees. A key of (number, type) sets the type."""
    tree, fixed = dict(folders), bytes(header_size)
    for key, value in properties.items():
        key, kind = key if isinstance(key, tuple) else (key, {str: 0x1F, bytes: 0x102, int: 3, dict: 0xD}[type(value)])
        if isinstance(value, int):
            fixed += struct.pack("<HHIQ", kind, key, 6, value)
        else:
            tree[f"__substg1.0_{key:04X}{kind:04X}"] = value.encode("utf-16-le") if isinstance(value, str) else value
    return tree | {"__properties_version1.0": fixed}
