"""/v1/responses. Nothing is kept between requests, so each holds its whole conversation."""

import json
import time
from itertools import count
from uuid import uuid4

from edge_rag import Generation, Message
from edge_rag.serving import footer
from edge_rag.serving.delivery import Order, event
from edge_rag.serving.jobs import Job, Piece
from edge_rag.serving.refusals import Fields, Json, Refusal
from edge_rag.serving.replies import Ask, Conversation, Replier


def order(replier: Replier, body: Fields, job: Job) -> Order:
    stateful = "previous_response_id", "conversation", "prompt", "background"
    body.refuse_any("This server keeps no responses: send the whole conversation as input.", *stateful)
    talk = Conversation()
    if instructions := body.get("instructions", str):
        talk.messages.append(Message("system", instructions))
    if isinstance(text := body.values.get("input"), str):
        talk.messages.append(Message("user", text))
    for item in () if isinstance(text, str) else body.each("input"):
        match item.choice("type", "message", "function_call", "function_call_output", "reasoning"):
            case "message":
                talk.say(item)
            case "function_call":
                talk.call(item.get("call_id", str), item)
            case "function_call_output":
                talk.result(item, "call_id", "output")
    form, effort = body.inner("text").inner("format"), body.inner("reasoning").get("effort", str)
    ask = Ask.read(body, talk.messages, "max_output_tokens", form, effort)
    response = _Response(ask, body)
    events = response if body.get("stream", bool) else None
    return Order(replier.work(ask, job), response.whole, events)


class _Response:
    """Its output is built as its events are made: any reasoning, then any message, then any calls."""

    def __init__(self, ask: Ask, body: Fields) -> None:
        self._output: list[Json] = []
        self._texts: list[str] = []  # of the last item, while it is open
        self._numbers = count()
        self._body: Json = {
            "id": f"resp_{uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": ask.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "tools": [{"type": "function", "strict": False, **vars(tool)} for tool in ask.tools],
            "tool_choice": body.values.get("tool_choice") or "auto",
            "parallel_tool_calls": ask.parallel_tool_calls,
        }

    def whole(self, reply: Generation) -> Json:
        for piece in Piece(reply.reasoning, is_reasoning=True), Piece(reply.text):
            if piece.text:
                self.piece(piece)
        self.ending(reply)
        return self._body

    def opening(self) -> str:
        return self._event("created", response=self._body) + self._event("in_progress", response=self._body)

    def piece(self, piece: Piece) -> str:
        kind, events = "reasoning" if piece.is_reasoning else "message", ""
        if not (self._texts and self._output[-1]["type"] == kind):
            events = self._close_text([])
            fields: Json = {"summary": []} if piece.is_reasoning else {"role": "assistant"}
            events += self._open("rs" if piece.is_reasoning else "msg", {"type": kind, "content": [], **fields})
            events += self._of_part("content_part.added", part=self._part("", []))
        self._texts.append(piece.text)
        return events + self._of_text("delta", delta=piece.text)

    def ending(self, reply: Generation) -> str:
        events = "" if reply.text or reply.tool_calls else self.piece(Piece(""))
        status = "completed" if reply.stop_reason == "stop" else "incomplete"
        events += self._close_text([{"type": "url_citation", **each} for each in footer.annotations(reply)], status)
        for call in reply.tool_calls:
            item = {"type": "function_call", "call_id": f"call_{uuid4().hex}", "name": call.name, "arguments": ""}
            events += self._open("fc", item)
            self._output[-1]["arguments"] = arguments = json.dumps(call.arguments)
            events += self._of_item("function_call_arguments.delta", delta=arguments)
            events += self._of_item("function_call_arguments.done", name=call.name, arguments=arguments)
            events += self._close("completed")
        stats = reply.stats
        self._body |= footer.details(reply) | {"status": status}
        self._body["incomplete_details"] = None if status == "completed" else {"reason": "max_output_tokens"}
        self._body["usage"] = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.restored_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},  # they are not counted apart
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        return events + self._event(status, response=self._body)

    def failure(self, refusal: Refusal) -> str:
        """Agents wait for `response.failed`, and OpenAI's clients raise only an event that has an `error`."""
        self._body |= {"status": "failed", "error": {"code": refusal.code, "message": str(refusal)}}
        events = self._event("failed", response=self._body)
        error = {**refusal.body["error"], "type": "error", "sequence_number": next(self._numbers), **refusal.body}
        return events + event(error, "error")

    def _open(self, prefix: str, item: Json) -> str:
        self._output.append({"id": f"{prefix}_{uuid4().hex}", "status": "in_progress", **item})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_text(self, annotations: list[Json], status: str = "completed") -> str:
        if not self._texts:
            return ""
        part, self._texts = self._part("".join(self._texts), annotations), []
        self._output[-1]["content"] = [part]
        events = [
            self._of_part("output_text.annotation.added", annotation_index=index, annotation=annotation)
            for index, annotation in enumerate(annotations)
        ]
        events += [self._of_text("done", text=part["text"]), self._of_part("content_part.done", part=part)]
        return "".join(events) + self._close(status)

    def _part(self, text: str, annotations: list[Json]) -> Json:
        if self._output[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": annotations}

    def _of_text(self, name: str, **fields: object) -> str:
        if self._output[-1]["type"] == "reasoning":
            return self._of_part(f"reasoning_text.{name}", **fields)
        return self._of_part(f"output_text.{name}", logprobs=[], **fields)

    def _of_part(self, name: str, /, **fields: object) -> str:
        return self._of_item(name, content_index=0, **fields)

    def _of_item(self, name: str, /, **fields: object) -> str:
        return self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        kind = f"response.{name}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)
