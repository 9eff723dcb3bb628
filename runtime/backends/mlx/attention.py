"""Causal attention, cut into the shapes for which Metal has a fused kernel."""

import mlx.core as mx

from edge_rag.runtime.backends.mlx.costs import FEW_TOKENS, SCORE_FLOATS

_FUSED_HEADS = (64, 128)  # the sizes that both the kernel for prompts and the one for few tokens take
_FEW_QUERIES = 32  # for each KV head, in the kernel for few tokens


def attention(queries: mx.array, keys: mx.array, values: mx.array, scale: float, window: int = 0) -> mx.array:
    """Arrays are [head][token][dimension], and the last query's key is the last. For `window`, see `Attend`.

    The fused kernels sum in float32 and keep no scores. Otherwise MLX writes all the scores out in the queries' type,
    which float16 may not hold, so that is done in float32, for a bounded number at a time.
    """
    (heads, count, size), (kv_heads, length, _) = queries.shape, keys.shape
    kind, group = queries.dtype, heads // kv_heads
    fused = kind == mx.float16 and size == values.shape[-1] and size in _FUSED_HEADS and group <= _FEW_QUERIES
    if fused:
        step = count if count > FEW_TOKENS else _FEW_QUERIES // group
    else:
        step, queries = max(SCORE_FLOATS // (heads * length), 1), queries.astype(mx.float32)
    keys, values = keys.astype(queries.dtype), values.astype(queries.dtype)

    results = []
    for start in range(0, count, step):
        stop = min(start + step, count)
        seen = length - count + stop
        first = max(seen - (stop - start) - window + 1, 0) if window else 0
        piece = queries[None, :, start:stop], keys[None, :, first:seen], values[None, :, first:seen]
        mask: str | mx.array | None = "causal" if stop - start > 1 else None
        if 0 < window < seen - first:
            back = mx.arange(seen - (stop - start), seen)[:, None] - mx.arange(first, seen)
            mask = (back >= 0) & (back < window)
        results.append(mx.fast.scaled_dot_product_attention(*piece, scale=scale, mask=mask).squeeze(0).astype(kind))
        if not fused and stop < count:
            mx.eval(results[-1])
    return mx.concatenate(results, axis=1)


def largest_shares(
    queries: mx.array, weights: mx.array, keys: mx.array, scale: float, rows: tuple[range, range, range]
) -> mx.array:
    """For each of one KV head's query heads, the most attention that a token gives each row of a window.

    A token's share counts `weights` times. `rows` are the window, the sinks and the tokens' own: a token sees these up
    to its own, and the last token's is the last.
    """
    (heads, count, _), window = queries.shape, rows[0]
    seen = mx.concatenate([keys[some.start : some.stop] for some in rows]).astype(mx.float32)
    step, largest = max(SCORE_FLOATS // (heads * len(seen)), 1), mx.zeros((heads, len(window)))
    for start in range(0, count, step):
        stop = min(start + step, count)
        products = queries[:, start:stop].astype(mx.float32) @ seen.T * scale
        visible = mx.arange(len(seen)) <= len(seen) - count + mx.arange(start, stop)[:, None]
        shares = mx.softmax(mx.where(visible, products, -mx.inf), axis=-1)[..., : len(window)]
        largest = mx.maximum(largest, (shares * weights[start:stop, None]).max(axis=1))
        mx.eval(largest)
    return largest
