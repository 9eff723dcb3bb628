"""Noticing changes by listing the folders again, which works on every system and on network disks."""

import os
import time
from collections.abc import Iterator, Sequence

from edge_rag.ingest.walk import File, Selection

_PAUSE_SECONDS = 0.5
# A large folder is listed less often, so that watching takes at most this share of one core.
_BUSY_SHARE = 0.05
# A file that is still being written is left until it rests, but not for ever.
_UNSETTLED_LISTINGS = 10


def changes(roots: Sequence[str], selection: Selection) -> Iterator[None]:
    """Yields at once, and then whenever the files differ from what they were before the last yield."""

    def listing() -> int:
        found = selection.walk([root for root in roots if os.path.exists(root)])
        return hash(tuple(item for item in found if isinstance(item, File) or item.kind not in ("rule", "clutter")))

    handled = previous = listing()
    yield
    pause, unsettled = _PAUSE_SECONDS, 0
    while True:
        time.sleep(pause)
        started = time.process_time()
        current = listing()
        pause = max(_PAUSE_SECONDS, (time.process_time() - started) / _BUSY_SHARE)
        unsettled = 0 if current == handled else unsettled + 1
        if unsettled and (current == previous or unsettled >= _UNSETTLED_LISTINGS):
            handled, unsettled = current, 0
            yield
        previous = current
