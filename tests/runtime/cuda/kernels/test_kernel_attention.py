"""The cache's kernels against plain NumPy in float64, and eviction's scores against the CPU's definition."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow
GAP = 3  # rows between heads, which no kernel may touch
every_cache = pytest.mark.parametrize("kind", [np.float16, np.int8])


class Cache:
    """Random rows for each head's length and `tokens` more. The pool's other rows would spoil any result."""

    def __init__(self, kernels, rng, kind, lengths, tokens, size, value_size):
        self.lengths = lengths
        self.starts = np.cumsum([GAP] + [length + tokens + GAP for length in lengths])
        used = np.zeros((self.starts[-1], 1), bool)
        for start, length in zip(self.starts, lengths, strict=False):
            used[start : start + length + tokens] = True
        shapes, scales = [(len(used), size), (len(used), value_size)], []
        if kind is np.int8:
            pools = [rng.integers(-127, 128, shape, kind) for shape in shapes]
            scales = [np.where(used[:, 0], rng.uniform(0.005, 0.02, len(used)), np.nan).astype("f") for _ in shapes]
        else:
            pools = [np.where(used, rng.standard_normal(shape), np.nan).astype(kind) for shape in shapes]
        arrays = *pools, self.starts[:-1], np.array(lengths, np.int32), *scales
        self.layer = kernels.cache.LayerCache(*map(kernels.put, arrays))

    def floats(self):
        pairs = (self.layer.keys, self.layer.key_scales), (self.layer.values, self.layer.value_scales)
        return [
            pool.cpu().numpy().astype(float) * (1 if scales is None else scales.cpu().numpy()[:, None])
            for pool, scales in pairs
        ]

    def seen_by(self, token, kv_head):
        return slice(self.starts[kv_head], self.starts[kv_head] + self.lengths[kv_head] + token + 1)


def softmax(scores):
    powers = np.exp(scores - scores.max())
    return powers / powers.sum()


def attend(kernels, queries, cache, scale, latents=None):
    tokens, heads, _ = queries.shape
    output = kernels.blank(tokens, heads * cache.layer.values.shape[1])
    queries, latents = (each if each is None else kernels.rows(each.reshape(tokens, -1)) for each in (queries, latents))
    kernels.attention.attend(queries, cache.layer, output, scale, kernels.workspace(), latents)
    return kernels.get(output).reshape(tokens, heads, -1)


def check_attention(kernels, kind, lengths, tokens, group, size, rank=0):
    rng, heads = np.random.default_rng(tokens), group * len(lengths)
    cache = Cache(kernels, rng, kind, lengths, tokens, size, rank or size)
    queries, scale = rng.standard_normal((tokens, heads, size + rank), np.float32), 2 / np.sqrt(size + rank)
    result = attend(kernels, queries[..., :size], cache, scale, queries[..., size:] if rank else None)
    keys, values = cache.floats()
    keys = np.hstack([keys, values]) if rank else keys
    for token, head in np.ndindex(tokens, heads):
        rows = cache.seen_by(token, head // group)
        expected = softmax(keys[rows] @ queries[token, head] * scale) @ values[rows]
        np.testing.assert_allclose(result[token, head], expected, atol=5e-3, equal_nan=False)


@every_cache
@pytest.mark.parametrize(("tokens", "group", "size"), [(1, 1, 16), (5, 7, 80), (12, 2, 64), (97, 3, 32), (2, 2, 256)])
def test_attention_over_uneven_heads(kernels, kind, tokens, group, size):
    check_attention(kernels, kind, [0, 530, 63], tokens, group, size)


@every_cache
@pytest.mark.parametrize("tokens", [1, 19])
def test_latent_attention(kernels, kind, tokens):
    check_attention(kernels, kind, [270], tokens, 5, 16, rank=160)


@pytest.mark.parametrize("tokens", [1, 70])
def test_attention_with_each_cards_tiles(kernels, any_tiles, tokens):
    check_attention(kernels, np.float16, [70], tokens, 2, 32)


@pytest.mark.parametrize("tokens", [1, 200])
def test_attention_over_a_prompt_of_real_length(kernels, tokens):
    check_attention(kernels, np.float16, [2500, 70], tokens, 2, 128)


def test_a_few_tokens_attend_as_they_would_alone(kernels):
    rng = np.random.default_rng(0)
    cache, queries = Cache(kernels, rng, np.float16, [253], 8, 32, 32), rng.standard_normal((8, 4, 32))
    together = attend(kernels, queries, cache, 0.2)
    # The interpreter's BLAS sums a row by its place in the tile. Other splits would round far more differently.
    np.testing.assert_allclose(attend(kernels, queries[:1], cache, 0.2), together[:1], rtol=0, atol=5e-7)
    cache.layer.lengths.add_(7)
    np.testing.assert_allclose(attend(kernels, queries[7:], cache, 0.2), together[7:], rtol=0, atol=5e-7)


@every_cache
@pytest.mark.parametrize(
    ("neighbours", "extras", "value_size"), [(True, False, 144), (False, True, 48), (True, True, 48)]
)
def test_rotating_and_appending(kernels, kind, neighbours, extras, value_size):
    rng, tokens, size = np.random.default_rng(0), 47, 48
    cache = Cache(kernels, rng, kind, [5, 0], tokens, size, value_size)
    expected = cache.floats()
    q, k, v = (rng.standard_normal((tokens, *shape)) for shape in [(6, size), (2, size), (2, value_size)])
    v[0, 0, 0], v[1, 0] = 1e5, 0
    biases, norms = [rng.standard_normal(each.shape[1:]) for each in (q, k, v)], rng.standard_normal((2, size))
    turns = np.exp(1j * rng.uniform(0, 7, (tokens, 1, size // 2)))
    rows = [kernels.rows(each.reshape(tokens, -1)) for each in (q, k, v, np.dstack([turns.real, turns.imag]))]
    vectors = [tuple(kernels.put(each.ravel().astype("f")) for each in some) for some in (biases, norms)]
    kernels.cache.rotate_and_append(*rows, neighbours, cache.layer, *([*vectors, 0.1] if extras else []))

    if extras:
        q, k, v = (each + bias for each, bias in zip((q, k, v), biases, strict=True))
        q, k = (x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * w for x, w in zip((q, k), norms, strict=True))
    for x in (q, k):
        first, second = (x[..., 0::2], x[..., 1::2]) if neighbours else np.split(x, 2, axis=-1)
        turned = (first + 1j * second) * turns
        first[:], second[:] = turned.real, turned.imag
    np.testing.assert_allclose(kernels.get(rows[0]), q.reshape(tokens, -1), atol=1e-5)
    for pool, found, new in zip(expected, cache.floats(), (k, v), strict=True):
        for head, first in enumerate(cache.starts[:-1] + cache.lengths):
            pool[first : first + tokens] = new[:, head] if kind is np.int8 else new[:, head].clip(-65504, 65504)
        step = np.abs(pool).max(axis=1, keepdims=True) / 127 if kind is np.int8 else np.abs(pool) / 1024
        assert np.isclose(found, pool, rtol=0, atol=np.nan_to_num(0.501 * step) + 1e-5, equal_nan=True).all()


@every_cache
@pytest.mark.parametrize(("tokens", "own_back", "size"), [(1, 0, 16), (131, 9, 48), (3, 2, 256)])
def test_scores_are_the_most_attention_that_a_row_gets(kernels, kind, tokens, own_back, size):
    rng, sinks, window_back, window = np.random.default_rng(tokens), 4, 150, 133
    cache = Cache(kernels, rng, kind, [150, 152, 201], tokens, size, 16)
    queries, weights = rng.standard_normal((tokens, 6, size)), rng.uniform(0.5, 2, tokens).astype(np.float32)
    expected = rng.uniform(0, 0.004, (6, window))
    scores, rows = kernels.rows(expected), kernels.rows(queries.reshape(tokens, -1))
    kernels.scoring.score(
        rows, cache.layer, size**-0.5, kernels.put(weights), sinks, window_back, own_back, scores, kernels.workspace()
    )

    keys, _ = cache.floats()
    for token, head in np.ndindex(tokens, 6):
        length = cache.lengths[head // 2]
        first = length - window_back
        seen = np.r_[first : first + window, : min(sinks, first), length - own_back : length + token + 1]
        shares = softmax(keys[cache.starts[head // 2] + seen] @ queries[token, head] / np.sqrt(size))
        expected[head] = np.maximum(expected[head], shares[:window] * weights[token])
    np.testing.assert_allclose(kernels.get(scores), expected, rtol=5e-3)
