"""/v1/embeddings and /v1/rerank, by the library's own search models, whatever model a request names."""

import base64
import math
import struct
from collections.abc import Iterator
from itertools import takewhile

from edge_rag import Library
from edge_rag.serving.delivery import Order
from edge_rag.serving.jobs import Job
from edge_rag.serving.refusals import Fields, Json

_MOST_TEXTS = 2048
_LONGEST_TEXT = 100_000  # characters
_BATCH = 8  # between two looks at whether the client has left


def embeddings(library: Library, body: Fields, job: Job) -> Order:
    if isinstance(given := body.values.get("input"), list) and given and isinstance(given[0], int | list):
        remedy = "Send text; in LangChain, pass check_embedding_ctx_length=False."
        raise body.refusal("input", f"holds another model's tokens. {remedy}")
    texts = body.strings("input", _MOST_TEXTS, _LONGEST_TEXT)
    if not (texts and all(texts)):
        raise body.refusal("input", "must have some text in each string.")
    as_floats, dimensions = body.choice("encoding_format", "float", "base64") == "float", body.get("dimensions", int)
    is_query = body.choice("input_type", "passage", "document", "query") == "query"

    def spelt(vector: tuple[float, ...]) -> object:
        if dimensions not in (None, len(vector)):
            raise body.refusal("dimensions", f"must be {len(vector)} for this embedder, or be left out.")
        return vector if as_floats else base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

    def work() -> Json:
        made = [each for batch in _batches(texts, job) for each in library.embed(batch, query=is_query)]
        data = [{"object": "embedding", "index": at, "embedding": spelt(each.vector)} for at, each in enumerate(made)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(each.tokens for each in made))
        return {"object": "list", "data": data, "model": made[0].embedder, "usage": usage}

    return Order(work)


def rerank(library: Library, body: Fields, job: Job) -> Order:
    query, top_n = body.need("query", str), body.get("top_n", int)
    if not query.strip() or len(query) > _LONGEST_TEXT:
        raise body.refusal("query", f"must have some text, and at most {_LONGEST_TEXT:,} characters.")
    if top_n is not None and top_n < 1:
        raise body.refusal("top_n", "must be at least 1.")
    given = [each.get("text") if isinstance(each, dict) else each for each in body.need("documents", list)]
    texts = Fields({"documents": given}).strings("documents", _MOST_TEXTS, _LONGEST_TEXT)
    with_texts = body.get("return_documents", bool)

    def work() -> Json:
        logits = [logit for batch in _batches(texts, job) for logit in library.rerank(query, batch)]
        results: list[Json] = [
            {"index": at, "relevance_score": (1 + math.tanh(logits[at] / 2)) / 2}
            for at in sorted(range(len(logits)), key=lambda at: -logits[at])[:top_n]
        ]
        for result in results if with_texts else ():
            result["document"] = {"text": texts[result["index"]]}
        return {"object": "list", "results": results}

    return Order(work)


def _batches(texts: list[str], job: Job) -> Iterator[list[str]]:
    batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
    return takewhile(lambda _: not job.cancel.is_set(), batches)
