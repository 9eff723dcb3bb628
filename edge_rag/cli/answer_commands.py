"""The commands that run a language model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

import edge_rag
from edge_rag.cli import SOME_FILES_SKIPPED
from edge_rag.cli.model_options import ModelOptions, with_model_options
from edge_rag.cli.options import AsJson, LibraryFile
from edge_rag.cli.output import say, say_json, warn
from edge_rag.cli.progress_display import ProgressDisplay
from edge_rag.cli.summary import print_report, short
from edge_rag.errors import InputError, LibraryError

if TYPE_CHECKING:
    from edge_rag import Generation, Stream

Documents = Annotated[
    list[Path] | None, Option("--docs", metavar="PATH", help="A file or folder to ingest first. May be repeated.")
]


def _not_blank(text: str) -> str:
    """Refused here as well as by the API, so that no model is fetched for nothing."""
    if not text.strip():
        raise BadParameter("it is empty.")
    return text


@with_model_options
def ask(
    model_options: ModelOptions,
    question: Annotated[str, Argument(metavar="QUESTION", callback=_not_blank)],
    docs: Documents = None,
    library_file: LibraryFile = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question from your documents, and list the sources."""
    offline, skipped = model_options.get("offline", False), False
    with ProgressDisplay() as progress, edge_rag.Library(library_file, offline=offline, progress=progress) as library:
        if docs:
            report = library.ingest(*docs)
            progress.clear()
            print_report(report, warn)
            skipped = bool(report.failed)
        if not library.status().chunks:
            raise LibraryError(
                f"The library {library.path} is empty. Add documents with --docs PATH or `edge-rag ingest`."
            )
        with edge_rag.Model(**model_options, progress=progress) as model:
            stream = edge_rag.Chat(library, model).stream(question)
            if not as_json:
                _print_pieces(stream)
            answer = stream.result()
    if as_json:
        say_json({"answer": answer.text, **vars(answer)})
    else:
        say("\nSources:")
        for number, source in enumerate(answer.sources, 1):
            say(", ".join(filter(None, (f"  [{number}] {short(source.path)}", source.location))))
    _print_notices(answer)
    if skipped:
        raise Exit(SOME_FILES_SKIPPED)


@with_model_options
def generate(
    model_options: ModelOptions,
    prompt: Annotated[str, Argument(metavar="PROMPT", callback=_not_blank)],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the language model alone, with no documents."""
    with ProgressDisplay() as progress, edge_rag.Model(**model_options, progress=progress) as model:
        stream = model.stream(prompt, raw=raw)
        if not as_json:
            _print_pieces(stream)
        generation = stream.result()
    if as_json:
        say_json(generation)
    _print_notices(generation)


@with_model_options
def chat(
    model_options: ModelOptions,
    paths: Annotated[list[Path] | None, Argument(metavar="[PATH]...", help="Files or folders to ingest first.")] = None,
    library_file: LibraryFile = None,
) -> None:
    """Chat with your documents in the terminal. `edge-rag` alone does the same."""
    open_chat(library_file, paths or [], model_options)


def open_chat(library_file: Path | None, paths: list[Path], model_options: ModelOptions) -> None:
    if missing := [path for path in paths if not path.expanduser().exists()]:
        raise InputError(f"{missing[0]} does not exist. Check the path.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("Chat needs a terminal. In a script, use `edge-rag ask QUESTION`; see `edge-rag --help`.")
    from edge_rag.tui.app import ChatApp

    app = ChatApp(library_file, paths, model_options)
    app.run()
    raise Exit(app.return_code or 0)


def _print_pieces(stream: "Stream[Generation]") -> None:
    line_is_open = False
    try:
        for piece in stream:
            # A CR LF may arrive in two pieces, and a CR alone would be shown as an escape.
            say(piece.removesuffix("\r"), end="")
            line_is_open = not piece.endswith("\n")
    finally:
        if line_is_open:
            say()


def _print_notices(generation: "Generation") -> None:
    for notice in generation.notices:
        warn(f"Note: {notice}")
