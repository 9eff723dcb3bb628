"""Who may use the server. A web page must not, even by rebinding its own name to this machine's address."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from edge_rag import InputError
from edge_rag.serving.refusals import Refusal

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


@dataclass(frozen=True)
class Access:
    address: str = "127.0.0.1"  # to listen on
    key: str | None = None
    hosts: tuple[str, ...] = ()  # more names by which it may be reached
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (address := _address(self.address)):
            raise InputError(f"--host must be an address, such as 127.0.0.1 or 0.0.0.0, not {self.address!r}.")
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise InputError("The API key must be printable ASCII, with no spaces. Choose another.")
        if not (address.is_loopback or self.key):
            raise InputError(
                f"On {self.address}, other machines could read your documents. Set EDGE_RAG_API_KEY, or drop --host."
            )

    def check(self, headers: Headers) -> None:
        given = ",".join(headers.getlist("host")).lower()
        name = (match[1] or match[2]) if (match := _HOST.fullmatch(given)) else ""
        # No page can rebind an address. Which ones lead here is unknown only off loopback, where there is a key.
        is_ours = (address := _address(name)) and (address.is_loopback or self.key)
        if not (is_ours or name in ("localhost", *map(str.lower, self.hosts))):
            remedy = "Use its address, or start it with --allow-host NAME."
            raise Refusal(f"This server is not called {given[:80]!r}. {remedy}", status=403, code="host_not_allowed")
        for origin in headers.getlist("origin"):
            if origin not in self.origins:
                remedy = "If it is an app of yours, start the server with --allow-origin ORIGIN."
                raise Refusal(f"{origin[:80]!r} may not call. {remedy}", status=403, code="origin_not_allowed")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self.key.encode())):
            remedy = "Send the server's as `Authorization: Bearer KEY`."
            raise Refusal(f"The API key is missing or wrong. {remedy}", status=401, code="invalid_api_key")


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check(Headers(scope=scope))
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guard


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
