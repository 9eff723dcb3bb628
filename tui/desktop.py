"""What the app asks of the system: its viewers and its clipboard."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from edge_rag import InputError

# A library also holds scripts, and to open one of those is to run it.
_SAFE_TO_OPEN = {
    *(".csv", ".docx", ".eml", ".epub", ".htm", ".html", ".jpeg", ".jpg", ".json", ".jsonl", ".log", ".markdown"),
    *(".md", ".odp", ".ods", ".odt", ".pdf", ".png", ".pptx", ".rst", ".rtf", ".tif", ".tiff", ".tsv", ".txt"),
    *(".xls", ".xlsx"),
}
_PATIENCE_S = 2  # an opener fails at once, or else may last as long as its viewer
_MARKING_S = 20


def open_in_viewer(path: str) -> Path:
    """Open a document, or the folder of a file that might be a program. Returns which it was."""
    file = Path(os.path.realpath(path))
    if not os.path.isfile(file):
        raise InputError(f"{path} is no longer on the disk. If it was moved, add its new folder with /add.")
    is_document = file.suffix.lower() in _SAFE_TO_OPEN
    target = file if is_document else file.parent
    if sys.platform == "win32":
        os.startfile(target)
        return target
    command = ["xdg-open", str(target)]
    if sys.platform == "darwin":  # where a folder can be a program too
        command = ["open", str(file)] if is_document else ["open", "-R", str(file)]
    if not shutil.which(command[0]):
        raise InputError(f"This system has no {command[0]} to open {path} with. Install xdg-utils.")
    quiet = subprocess.DEVNULL
    opener = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        if opener.wait(_PATIENCE_S):
            raise InputError(f"The system has no viewer for {target}. Choose one in its settings, or open it yourself.")
    except subprocess.TimeoutExpired:
        threading.Thread(target=opener.wait, daemon=True).start()
    return target


def marked_pages(path: str, pages: tuple[int, int], passage: str, span: tuple[int, int], folder: str) -> str | None:
    """A new PDF below `folder`, of the first to the last of `pages`, with a span of the passage highlighted.

    None if it cannot be made, as when the file needs a password.
    """
    first, last = pages
    name = f"{Path(path).stem[:50]}, {f'pages {first}-{last}' if last > first else f'page {first}'}.pdf"
    target = os.path.join(tempfile.mkdtemp(dir=folder), name)
    with suppress(subprocess.SubprocessError):
        subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("pdf_page.py"))],
            input=json.dumps([path, first, last, passage, *span, target]).encode(),
            capture_output=True,
            timeout=_MARKING_S,
            check=True,
        )
        return target
    return None


def copy_to_system_clipboard(text: str) -> None:
    """For the terminals that ignore Textual's request to copy. Over SSH there is no clipboard, and only that works."""
    import pyperclip

    with suppress(pyperclip.PyperclipException, OSError):
        pyperclip.copy(text)
