"""Ask questions of your own documents, offline, and get quick, cited answers."""

# The command can catch Ctrl-C only after this has run, so it imports nothing that Python has not loaded already.
import os

from edge_rag.version import VERSION

TYPE_CHECKING = False

if not os.path.isdir(os.path.join(__path__[0], "index")):
    from pkgutil import extend_path

    # Inside a clone this folder shadows the installed package, which holds the subpackages.
    __path__ = extend_path(__path__, __name__)
__version__ = VERSION

if TYPE_CHECKING:
    from edge_rag.answering.results import Answer as Answer
    from edge_rag.answering.results import AnswerStream as AnswerStream
    from edge_rag.answering.results import Citation as Citation
    from edge_rag.answering.results import SearchStep as SearchStep
    from edge_rag.chat import Chat as Chat
    from edge_rag.errors import ContextError as ContextError
    from edge_rag.errors import DownloadError as DownloadError
    from edge_rag.errors import EdgeRagError as EdgeRagError
    from edge_rag.errors import InputError as InputError
    from edge_rag.errors import LibraryError as LibraryError
    from edge_rag.errors import ModelError as ModelError
    from edge_rag.errors import StorageError as StorageError
    from edge_rag.extraction.records import Cell as Cell
    from edge_rag.extraction.records import Record as Record
    from edge_rag.extraction.records import extract as extract
    from edge_rag.ingest.report import FileNote as FileNote
    from edge_rag.ingest.report import IngestReport as IngestReport
    from edge_rag.library import Library as Library
    from edge_rag.model import Model as Model
    from edge_rag.results import Document as Document
    from edge_rag.results import Embedding as Embedding
    from edge_rag.results import Hit as Hit
    from edge_rag.results import LibraryBytes as LibraryBytes
    from edge_rag.results import LibraryStatus as LibraryStatus
    from edge_rag.results import Row as Row
    from edge_rag.runtime import Generation as Generation
    from edge_rag.runtime import Message as Message
    from edge_rag.runtime import Pin as Pin
    from edge_rag.runtime import Progress as Progress
    from edge_rag.runtime import Stats as Stats
    from edge_rag.runtime import Tool as Tool
    from edge_rag.runtime import ToolCall as ToolCall
    from edge_rag.streams import Stream as Stream

# The public names, by module. Each is imported on first use, so that a command loads only what it runs.
_EXPORTS = {
    "answering.results": "Answer AnswerStream Citation SearchStep",
    "chat": "Chat",
    "errors": "ContextError DownloadError EdgeRagError InputError LibraryError ModelError StorageError",
    "extraction.records": "Cell Record extract",
    "ingest.report": "FileNote IngestReport",
    "library": "Library",
    "results": "Document Embedding Hit LibraryBytes LibraryStatus Row",
    "model": "Model",
    "runtime": "Generation Message Pin Progress Stats Tool ToolCall",
    "streams": "Stream",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
