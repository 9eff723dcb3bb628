"""What a failed request to the hub means: whether to ask again, when, and what to tell the user."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from edge_rag.errors import DownloadError

_TICK_S = 0.25


class NotOnHub(DownloadError):
    """The hub answered, but does not offer this repository or file to this user. Another one may do."""


class Failure(Exception):
    """A request that failed. `response` is of the client's HTTP library, or None if there was no answer."""

    def __init__(self, cause: str, response: Any = None) -> None:
        self.status: int | None = getattr(response, "status_code", None)
        self.headers: Any = getattr(response, "headers", {})
        self.was_redirected = bool(getattr(response, "history", None))
        super().__init__(f"HTTP {self.status}" if self.status else cause)

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        response = next((each for each in responses if each is not None), None)
        return cls((str(error) or type(error).__name__).splitlines()[0], response)

    @property
    def is_busy(self) -> bool:
        return self.status in (408, 429) or (self.status or 0) >= 500

    @property
    def retry_after_s(self) -> float:
        """What the server asks for, as seconds or as a date; or 0."""
        asked = self.headers.get("Retry-After", "").strip()
        with suppress(ValueError, OverflowError):
            return float(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
        return 0.0

    def explained(self, repository: str, endpoint: str, kept: str = "") -> DownloadError:
        if self.status in (401, 403, 404, 407):
            remedy = "A proxy or a firewall may be blocking the servers that hold the hub's files."
        elif self.is_busy:
            wait = f"in {self.retry_after_s / 60:.0f} minutes" if self.retry_after_s > 90 else "later"
            remedy = f"The hub is busy: try again {wait}, or name a model that is on disk."
        else:
            remedy = "Connect to the network and try again, or name a model that is on disk."
        return DownloadError(f"Cannot download {repository} from {endpoint} ({self}). {remedy} {kept}".rstrip())


class Backoff:
    """Pauses that double, until they would add up to more than `patience_s`."""

    def __init__(self, patience_s: float, tick: Callable[[], None] = lambda: None) -> None:
        self._patience_s, self._tick = patience_s, tick
        self.waited_s = 0.0

    def pause_for(self, failure: Failure) -> float | None:
        """None if it is time to give up."""
        pause = max(min(self.waited_s + 1, 30), failure.retry_after_s)
        return pause if self.waited_s + pause <= self._patience_s else None

    def wait(self, seconds: float) -> None:
        """`tick` is called meanwhile, so that a progress callback can cancel."""
        self.waited_s += seconds
        while seconds > 0:
            self._tick()
            time.sleep(min(seconds, _TICK_S))
            seconds -= _TICK_S
