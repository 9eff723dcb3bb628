"""The OpenAI-compatible server: its socket, its routes, and how it stops."""

import socket
import time
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edge_rag import InputError, Library
from edge_rag.serving import completions, responses, vectors
from edge_rag.serving.delivery import Endpoint
from edge_rag.serving.guard import Access, guarded
from edge_rag.serving.jobs import Lane
from edge_rag.serving.refusals import Json, Refusal, json_response
from edge_rag.serving.replies import Replier

_STOPPING_PATIENCE_S = 3  # for clients that read nothing


def listen(address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(f"Cannot listen on {address}, port {port}: {reason}. Change --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token may wait 40 ms for an acknowledgement
    return listener


class Server(uvicorn.Server):
    """The language model has one queue and the search models another, so that an embedding waits for no reply."""

    def __init__(self, library: Library, replier: Replier, access: Access, queue: int, keep_alive_s: float) -> None:
        self._replier, self._started = replier, int(time.time())
        self._lanes = replies, searches = Lane("replies", queue), Lane("searches", queue)
        posts = {
            "chat/completions": (partial(completions.order, replier), replies),
            "responses": (partial(responses.order, replier), replies),
            "embeddings": (partial(vectors.embeddings, library), searches),
            "rerank": (partial(vectors.rerank, library), searches),
        }
        routes = [Route(f"/v1/{path}", Endpoint(*post, keep_alive_s), methods=["POST"]) for path, post in posts.items()]
        routes += [Route("/v1/models", self._models), Route("/v1/models/{name:path}", self._model)]
        self._paths = f"GET /v1/models, and POST {', '.join(f'/v1/{path}' for path in posts)}"
        app = Starlette(routes=routes, exception_handlers={HTTPException: self._refused, Refusal: self._refused})
        app.router.redirect_slashes = False
        super().__init__(
            uvicorn.Config(
                guarded(app, access),
                loop="asyncio",
                http="h11",
                ws="none",
                interface="asgi3",
                lifespan="off",
                log_config=None,
                log_level="error",
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,  # longer than clients keep a connection, or one may close as it is reused
                timeout_graceful_shutdown=_STOPPING_PATIENCE_S,
            )
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            for lane in self._lanes:
                lane.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for lane in self._lanes:
            lane.abandon_all()
        await super().shutdown(sockets)

    async def _models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._described, self._replier.names))})

    async def _model(self, request: Request) -> Response:
        self._replier.check_name(name := request.path_params["name"])
        return json_response(self._described(name))

    def _described(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "edge-rag"}

    async def _refused(self, _: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(f"{error.detail}. There are {self._paths}.", status=error.status_code, code="unknown_url")
        return Refusal.of(error).response()
