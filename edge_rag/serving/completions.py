"""/v1/chat/completions."""

import json
import time
from uuid import uuid4

from edge_rag import Generation
from edge_rag.serving import footer
from edge_rag.serving.delivery import Order, event
from edge_rag.serving.jobs import Job, Piece
from edge_rag.serving.refusals import Fields, Json, Refusal
from edge_rag.serving.replies import Ask, Conversation, Replier


def order(replier: Replier, body: Fields, job: Job) -> Order:
    body.refuse_any("Leave it out.", "logprobs", "logit_bias", "audio")
    body.refuse_any("Use tools.", "functions")
    if body.get("n", int) not in (None, 1):
        raise body.refusal("n", "must be 1. Send a request for each reply.")
    talk = Conversation()
    for message in body.each("messages"):
        if message.need("role", str) == "tool":
            talk.result(message, "tool_call_id", "content")
            continue
        talk.say(message)
        for call in message.each("tool_calls"):
            talk.call(call.get("id", str), call.inner("function"))
    limit = "max_tokens" if body.values.get("max_completion_tokens") is None else "max_completion_tokens"
    ask = Ask.read(body, talk.messages, limit, body.inner("response_format"), body.get("reasoning_effort", str))
    completion = _Completion(ask.model, bool(body.inner("stream_options").get("include_usage", bool)))
    events = completion if body.get("stream", bool) else None
    return Order(replier.work(ask, job), completion.whole, events)


class _Completion:
    def __init__(self, model: str, streams_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": model}
        self._streams_usage = streams_usage

    def whole(self, reply: Generation) -> Json:
        content = reply.text if reply.text or not reply.tool_calls else None
        message = {"role": "assistant", "content": content, **_beside_text(reply)}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return self._head | body | footer.details(reply)

    def opening(self) -> str:
        return self._delta({"role": "assistant", "content": ""})

    def piece(self, piece: Piece) -> str:
        return self._delta({"reasoning_content" if piece.is_reasoning else "content": piece.text})

    def ending(self, reply: Generation) -> str:
        chunks = [self._delta({}, event=source) for source in footer.source_events(reply)]
        if rest := _beside_text(reply):
            for index, call in enumerate(rest.get("tool_calls", ())):
                call["index"] = index
            chunks.append(self._delta(rest))
        chunks.append(self._delta({}, _finish_reason(reply), **footer.details(reply)))
        chunks += [self._chunk(choices=[], usage=_usage(reply))] * self._streams_usage
        return "".join(chunks) + "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return event(refusal.body)

    def _delta(self, delta: Json, finish_reason: str | None = None, **more: object) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}], **more)

    def _chunk(self, **fields: object) -> str:
        return event({**self._head, "object": "chat.completion.chunk", **fields})


def _beside_text(reply: Generation) -> Json:
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in reply.tool_calls]
    found = {
        "tool_calls": [{"id": f"call_{uuid4().hex}", "type": "function", "function": each} for each in functions],
        "annotations": [{"type": "url_citation", "url_citation": each} for each in footer.annotations(reply)],
    }
    return {name: items for name, items in found.items() if items}


def _finish_reason(reply: Generation) -> str:
    return "length" if reply.stop_reason != "stop" else "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Generation) -> Json:
    stats = reply.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.restored_tokens},
    }
