"""A request's way through the server: read, checked, queued, and answered whole or as server-sent events."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from edge_rag.serving.jobs import Done, Job, Lane, Piece
from edge_rag.serving.refusals import Fields, Json, Refusal, json_response

MOST_BODY_BYTES = 8_000_000
_BODY_PATIENCE_S = 60
_WHOLE_PATIENCE = 10  # keep-alive periods


class Events(Protocol):
    """One reply as the text of server-sent events."""

    def opening(self) -> str: ...

    def piece(self, piece: Piece) -> str: ...

    def ending(self, result: Any) -> str: ...

    def failure(self, refusal: Refusal) -> str: ...


@dataclass(frozen=True)
class Order:
    """A request that has been checked. The result of its `work` is sent as `events`, or with none, `whole`."""

    work: Callable[[], Any]
    whole: Callable[[Any], Json] = dict
    events: Events | None = None


class Endpoint:
    """An ASGI application. `check` runs on a thread at once, so that a bad request never waits to be refused.

    The status goes out with the first piece, or with the first keep-alive. A later error can only be in the body.
    """

    def __init__(self, check: Callable[[Fields, Job], Order], lane: Lane, keep_alive_s: float) -> None:
        self._check, self._lane, self._keep_alive_s = check, lane, keep_alive_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _body(Request(scope, receive))
            with self._lane.place() as job:
                watch = asyncio.create_task(_abandon_on_leaving(receive, job))
                try:
                    order = await asyncio.to_thread(lambda: self._check(Fields.parse(body), job))
                    self._lane.start(job, order.work)
                    if result := await self._deliver(job, order, send):
                        await json_response(result)(scope, receive, send)
                finally:
                    watch.cancel()
        except ClientDisconnect:
            await Refusal("The body was cut short.").response()(scope, receive, send)
        except Exception as error:
            await Refusal.of(error).response()(scope, receive, send)

    async def _deliver(self, job: Job, order: Order, send: Send) -> Json | None:
        """Returns a whole reply that is yet to be sent."""
        events, is_begun = order.events, False
        opening = events.opening() if events else ""

        async def write(text: str, more: bool = True) -> None:
            nonlocal is_begun
            if not is_begun:
                kind = b"text/event-stream; charset=utf-8" if events else b"application/json"
                headers = [(b"content-type", kind), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                is_begun, text = True, opening + text
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            await asyncio.sleep(0)  # or a backlog of pieces would be written on to a connection that is lost

        while True:
            report = None
            with suppress(TimeoutError):
                async with asyncio.timeout(self._keep_alive_s * (1 if events else _WHOLE_PATIENCE)):
                    while isinstance(report := await job.reports.get(), Piece) and not events:
                        report = None
            match report:
                case None:
                    await write(": working\n\n" if events else " ")  # JSON may begin with spaces
                case Piece() if events:
                    await write(events.piece(report))
                case Refusal():
                    if not is_begun:
                        raise report
                    await write(events.failure(report) if events else json.dumps(report.body), more=False)
                    return None
                case Done(result):
                    if not (events or is_begun):
                        return order.whole(result)
                    await write(events.ending(result) if events else json.dumps(order.whole(result)), more=False)
                    return None


def event(data: Json, name: str | None = None) -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"


async def _body(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("Send JSON, with `Content-Type: application/json`.", status=415, code="unsupported_media_type")
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_BODY_PATIENCE_S):
            chunks = request.stream()
            while max(declared, len(body)) <= MOST_BODY_BYTES:
                if not (chunk := await anext(chunks)):
                    return bytes(body)
                body += chunk
    except TimeoutError:
        raise Refusal(f"The body took over {_BODY_PATIENCE_S} seconds.", status=408, code="timeout") from None
    raise Refusal("The body is over the limit of 8 MB. Send less at a time.", status=413, code="body_too_large")


async def _abandon_on_leaving(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abandon()
