"""The native scan and graph, against NumPy."""

import random
from contextlib import suppress

import numpy as np
import pytest

from edge_rag.kernels_cpu._search import PAGE_SIZE, Index


def random_codes(count, words, seed=0):
    codes = np.random.default_rng(seed).integers(0, 256, (count, words * 8 + 2), np.uint8)
    codes[:, -1] |= 1
    return codes


def page_of(codes, present):
    return (
        np.packbits(np.pad(present, (0, PAGE_SIZE - len(present))), bitorder="little").tobytes()
        + codes[present].tobytes()
    )


def index_of(codes, present=None, portable=False):
    present = np.ones(len(codes), bool) if present is None else present
    index = Index(codes.shape[1] // 8, portable)
    for page, first in enumerate(range(0, len(codes), PAGE_SIZE)):
        index.load_codes(page, page_of(codes[first : first + PAGE_SIZE], present[first : first + PAGE_SIZE]))
    return index


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("count", "words"), [(1, 1), (255, 2), (257, 7), (3001, 7), (700, 19), (300, 130)])
def test_scan_finds_the_best_estimates(count, words, portable):
    random = np.random.default_rng(count)
    codes, weights = random_codes(count, words), random.standard_normal(words * 64, np.float32)
    present, allowed = random.random((2, count)) < 0.8
    signs = np.unpackbits(codes[:, :-2], axis=1, bitorder="little") * 2.0 - 1
    expected = 3 * codes[:, -2].view(np.int8).astype(float) + codes[:, -1] * (signs @ weights)
    index = index_of(codes, present, portable)
    assert len(index) == present.sum()
    for mask, usable in ((b"", present), (allowed.tobytes(), present & allowed)):
        best = [id for id in np.argsort(-expected).tolist() if usable[id]][:20]
        found = index.scan(weights, 3, 20, mask)
        assert [id for id, _ in found] == best
        assert [score for _, score in found] == pytest.approx(expected[best], rel=1e-4)


def linked(codes):
    index = index_of(codes)
    position = 0
    while position < len(codes):
        position = index.link(position, 1000)
    return index


def test_the_graph_is_sparse_has_hubs_and_survives_storage():
    codes = random_codes(3000, 7)
    index, copy = linked(codes), index_of(codes)
    for page in index.take_changed_pages():
        copy.load_edges(page, index.store_edges(page))
    edges = [index.neighbours(id) for id in range(3000)]
    assert edges == [copy.neighbours(id) for id in range(3000)]
    assert index.take_changed_pages() == []
    degrees = np.array([len(ids) for ids in edges])
    assert degrees.min() >= 8 and degrees.mean() <= 16.1 and 40 < degrees.max() <= 64
    assert all(id not in ids and len(set(ids)) == len(ids) for id, ids in enumerate(edges))

    index.unlink(bytes([1, 0] * 1500))
    assert [index.neighbours(id) for id in range(3000)] == [
        [other for other in ids if other % 2] if id % 2 else [] for id, ids in enumerate(edges)
    ]


def test_many_equal_codes_do_not_trap_a_walk():
    codes = random_codes(6000, 7)
    codes[:, -2:] = 0, 100
    codes[::2] = codes[0]
    index = linked(codes)
    signs = np.unpackbits(codes[:, :-2], axis=1, bitorder="little").astype(np.float32) * 2 - 1
    assert sum(index.walk(signs[id], 0, 1, 256)[0][0] == id for id in range(1, 6000, 60)) >= 98


def test_bad_arguments_are_refused():
    index, weights = index_of(random_codes(10, 1)), np.ones(64, np.float32)
    for call in (
        lambda: Index(0),
        lambda: Index(10**6),
        lambda: index.scan(weights[:63], 0, 1, b""),
        lambda: index.scan(weights * np.nan, 0, 1, b""),
        lambda: index.scan(weights, 0, 0, b""),
        lambda: index.walk(weights, np.inf, 1, 1),
        lambda: index.estimates(weights, 0, [10]),
        lambda: index.load_codes(2**31, bytes(32)),
        lambda: index.load_codes(0, b""),
        lambda: index.load_codes(0, b"\1" + bytes(41)),
        lambda: index.load_edges(0, b"\x21" + bytes(256)),
        lambda: index.link(0, 0),
    ):
        with pytest.raises(ValueError):
            call()
    assert len(index.scan(weights, 0, 2**40, b"")) == 10


def test_damaged_pages_never_crash_or_invent_ids():
    choices, codes = random.Random(0), random_codes(300, 1)
    stored = (page_of(codes[:PAGE_SIZE], np.ones(PAGE_SIZE, bool)), linked(codes).store_edges(0))
    for _ in range(150):
        index = index_of(codes)
        for load, page in zip((index.load_codes, index.load_edges), map(bytearray, stored), strict=True):
            for _ in range(choices.randrange(1, 9)):
                page[choices.randrange(len(page))] = choices.randrange(256)
            with suppress(ValueError):
                load(0, bytes(page[: choices.choice([None, None, choices.randrange(len(page))])]))
        index.unlink(choices.randbytes(choices.randrange(20)))
        index.link(0, 20)
        assert all(id < 300 for id, _ in index.walk(np.ones(64, np.float32), 1, 50, 50))
