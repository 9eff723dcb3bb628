"""One file from the hub, in as many tries and runs as it takes.

The hub's client deletes what it has of a file at any failure. So only its HTTP session is used, with its proxies and
certificates. Each try starts from the hub's own address, which redirects to a freshly signed link.
"""

import hashlib
import re
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_rag.models.hub_errors import Backoff, Failure

PATIENCE_S = 300  # of pauses with no byte between them
_REFUSED_PATIENCE_S = 3  # a link that has only expired is mended by the next try
_SILENCE_S = 20
_PIECE_BYTES = 1 << 16


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    etag: str  # names the file in the cache: its SHA-256, or for a small file its SHA-1 as a Git blob
    is_listed: bool  # whether the listing gave the etag as a hash. A mirror's header may only look like one.


def fetch(remote: Remote, partial: Path, report: Callable[[int], None], notice: Callable[[str], None]) -> None:
    """Make `partial` whole and right, or raise `Failure`. `report` is given how many bytes it has."""
    digests = []
    for _ in range(2):
        digests.append(_complete(remote, partial, report, notice))
        if digests[-1] == remote.etag or (not remote.is_listed and digests[1:] == digests[:1]):
            return
        partial.unlink()
        if len(digests) == 1:
            notice("The download does not match its checksum, so it starts again.")
    raise Failure("the file twice did not match its checksum")


def _complete(remote: Remote, partial: Path, report: Callable[[int], None], notice: Callable[[str], None]) -> str:
    """Returns its digest, or the etag if that is no hash."""
    with partial.open("a+b") as file:
        if (have := file.tell()) > remote.size:
            have = file.truncate(0)
        backoff, furthest = Backoff(PATIENCE_S, lambda: report(have)), have
        while have < remote.size:
            try:
                with closing(_pieces(remote, have)) as pieces:
                    for offset, piece in pieces:
                        if offset != have:
                            file.truncate(offset)
                        file.write(piece)
                        file.flush()
                        report(have := offset + len(piece))
                if have < remote.size:
                    raise Failure("the connection closed early")
            except Failure as failure:
                if have > furthest:
                    backoff.waited_s, furthest = 0, have
                is_refused = failure.status is not None and not failure.is_busy
                pause = backoff.pause_for(failure)
                if pause is None or (is_refused and (is_withheld(failure) or backoff.waited_s >= _REFUSED_PATIENCE_S)):
                    raise
                if not backoff.waited_s:
                    notice(f"The download was interrupted ({failure}). Trying again.")
                backoff.wait(pause)

        if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", remote.etag):
            return remote.etag
        digest = hashlib.sha256() if len(remote.etag) == 64 else hashlib.sha1(b"blob %d\0" % remote.size)
        file.seek(0)
        while block := file.read(1 << 22):
            digest.update(block)
            report(have)
        return digest.hexdigest()


def is_withheld(failure: Failure) -> bool:
    """Whether the hub itself refuses the file, as it does a gated model's. A proxy's or a link's 403 is not that."""
    is_named = failure.status in (401, 404) or (failure.status == 403 and "X-Error-Code" in failure.headers)
    return is_named and not failure.was_redirected


def _pieces(remote: Remote, start: int) -> Generator[tuple[int, bytes], None, None]:
    """Each with its offset. A server that ignores ranges starts from 0."""
    from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        session: Any = get_session()
        if is_httpx := callable(session.stream):
            request = session.stream("GET", remote.url, headers=headers, timeout=_SILENCE_S, follow_redirects=True)
        else:  # the leann extra holds the client below 1.0, where it uses requests
            request = session.get(remote.url, headers=headers, timeout=_SILENCE_S, stream=True)
        with request as response:
            if response.status_code not in (200, 206):
                raise Failure("", response)
            offset = start if response.status_code == 206 else 0
            if offset and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Failure("the server sent another part of the file")
            # A network's sign-in page must not take the place of what has been fetched.
            length = response.headers.get("Content-Length")
            if length and "Content-Encoding" not in response.headers and offset + int(length) != remote.size:
                raise Failure("the server sent something other than the file")
            for piece in response.iter_bytes() if is_httpx else response.iter_content(_PIECE_BYTES):
                if offset + len(piece) > remote.size:
                    raise Failure("the server sent more than the file")
                yield offset, piece
                offset += len(piece)
    except Failure:
        raise
    except Exception as error:  # the HTTP libraries' failures share no base
        raise Failure.of(error) from error
