"""Files from Hugging Face repositories. This module holds the project's only use of the network.

Files on disk are found by reading the cache's folders, so the hub's client is imported only to download.
"""

import inspect
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_rag import paths
from edge_rag.errors import DownloadError, ModelError, StorageError, storage_error
from edge_rag.runtime import ProgressCallback, counter, format_size, notify

_PATIENCE_S = 10  # for an answer about a repository or a file; a dead network must not look like a hang


class NotOnHub(DownloadError):
    """The hub answered, but does not offer this repository or file to this user. Another one may do."""


class _FromCallback(BaseException):
    """Carries what the caller's progress callback raised past the handlers for the client's failures."""


@dataclass(frozen=True)
class Listing:
    repository: str
    revision: str
    sizes: dict[str, int | None]  # by file name; mirrors leave sizes out


def is_repository_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None


def snapshots(repository: str) -> list[Path]:
    """The repository's folders on disk, the current revision first. Any of them may lack files."""
    found = []
    for cache in paths.hub_folders():
        root = cache / f"models--{repository.replace('/', '--')}"
        try:
            current = (root / "refs" / "main").read_text(errors="replace").strip()
        except OSError:
            current = ""
        found += sorted(root.glob("snapshots/*/"), key=lambda folder: (folder.name != current, folder.name))
    return found


def fetch(
    source: str, files: Sequence[str], *, offline: bool = False, progress: ProgressCallback | None = None
) -> Path:
    """A folder that holds `files`: `source` itself if it is one, else that repository's, downloaded if need be."""
    local = Path(os.path.expanduser(source))
    if local.is_dir():
        if missing := [name for name in files if not (local / name).is_file()]:
            raise ModelError(f"{local} lacks {', '.join(missing)}. Copy the whole model there.")
        return local
    if not is_repository_name(source):
        raise ModelError(f"{source} is neither a folder nor a repository's name (owner/name). Check the spelling.")
    for folder in snapshots(source):
        if all((folder / name).is_file() for name in files):
            return folder
    return download(list_files(source, offline=offline), files, progress)


def list_files(repository: str, *, offline: bool = False) -> Listing:
    if offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        cause = "offline mode is on" if offline else "HF_HUB_OFFLINE is set"
        raise DownloadError(
            f"{repository} is not on disk, or only in part, and {cause}. Allow one run with the network to download it."
        )
    with _client(repository) as client:
        details = client.model_info(repository, files_metadata=True, timeout=_PATIENCE_S)
    return Listing(repository, details.sha, {file.rfilename: file.size for file in details.siblings or ()})


def download(
    listing: Listing, files: Sequence[str], progress: ProgressCallback | None = None, packed_share: float = 0
) -> Path:
    """Fetch the missing files, in the order given, and return their folder. Each appears whole or not at all.

    `packed_share` of their size must be free besides, for the packed weights that will be made from them.
    """
    repository, cache = listing.repository, paths.hub_folders()[0]
    if absent := [name for name in files if name not in listing.sizes]:
        raise NotOnHub(f"The repository {repository} has no {', '.join(absent)}. Name another model.")
    folder = cache / f"models--{repository.replace('/', '--')}" / "snapshots" / listing.revision
    with _client(repository) as client:
        from huggingface_hub import hf_hub_download, hf_hub_url

        where = {"revision": listing.revision, "endpoint": client.endpoint}
        sizes = {
            name: listing.sizes[name] or client.get_hf_file_metadata(url=hf_hub_url(repository, name, **where)).size
            for name in files
            if not (folder / name).is_file()
        }
        total = sum(sizes.values())
        cache.mkdir(parents=True, exist_ok=True)
        needed = total + (int(total * packed_share) if _disk_of(paths.packed_folder()) == _disk_of(cache) else 0)
        if (free := shutil.disk_usage(cache).free) < needed:
            raise StorageError(
                f"The disk is too full: {repository} needs {format_size(needed)}, and {cache} has {format_size(free)} "
                "free. Free some space, or set HF_HOME to another disk."
            )
    notify(progress, f"Downloading {repository} ({format_size(total)}) from {client.endpoint} to {cache}.")
    report = counter(progress, "download", f"Downloading {repository}", "bytes")
    done = 0
    report(done, total)
    with _client(repository):
        for name, size in sizes.items():
            options = {**where, "cache_dir": cache}
            # The leann extra holds the client below 1.0, where it takes no such class and draws a bar of its own.
            if "tqdm_class" in inspect.signature(hf_hub_download).parameters:
                options["tqdm_class"] = _reporting_bar(report, done, size, total)
            with _plain_http_for(size):
                hf_hub_download(repository, name, **options)
            done += size
    report(done, total)
    return folder


def _needs_xet(size: int) -> bool:
    from huggingface_hub import constants

    return size > constants.MAX_HTTP_DOWNLOAD_SIZE


@contextmanager
def _plain_http_for(size: int) -> Iterator[None]:
    """Unless the file is too large for it. Xet, the client's default, may hold gigabytes and cannot be cancelled."""
    from huggingface_hub import constants

    if constants.HF_HUB_DISABLE_XET or _needs_xet(size):
        yield
        return
    constants.HF_HUB_DISABLE_XET = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = False


def _disk_of(folder: Path) -> int:
    """The folder need not exist yet."""
    return next(place for place in (folder, *folder.absolute().parents) if place.exists()).stat().st_dev


def _reporting_bar(report: Callable[[int, int], None], before: int, size: int, total: int) -> type:
    """The client reports a file's progress only to a tqdm class. This one draws nothing and passes the count on."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            try:
                report(before + min(int(self.n), size), total)
            except Exception as error:
                if not _needs_xet(size):  # which would only print it, and go on
                    raise _FromCallback(error) from error

        def update_transfer(self, *_: object, **__: object) -> None:
            """Its presence stops the client from making a second bar, for bytes on the wire."""

        set_transfer_postfix_str = update_transfer  # which the client then expects too

    return Bar


@contextmanager
def _client(repository: str) -> Iterator[Any]:
    # The client reads these when it is first imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")
    from huggingface_hub import HfApi

    client = HfApi(endpoint=os.environ.get("HF_ENDPOINT") or "https://huggingface.co")
    try:
        yield client
    except _FromCallback as carrier:
        raise carrier.args[0] from None
    except StorageError:
        raise
    except Exception as error:
        # The client's failures share no base: they come from its HTTP library, from Xet's Rust and from the system.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise storage_error(error, paths.hub_folders()[0]) from error
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", None)
        if status in (401, 403, 404):
            raise NotOnHub(
                f"{client.endpoint} does not offer {repository} (HTTP {status}), and no local path has that name. "
                "Check the spelling; for a private or gated model, set HF_TOKEN."
            ) from error
        cause = f"HTTP {status}" if status else (str(error) or type(error).__name__).splitlines()[0]
        raise DownloadError(
            f"Cannot download {repository} from {client.endpoint} ({cause}). "
            "Connect to the network and try again, or name a model that is on disk."
        ) from error
