"""The `edge-rag` command: how it starts and how it ends. Commands import the heavy modules inside their bodies."""

import _thread
import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from edge_rag.cli.output import FAILED, INTERRUPTED, warn
from edge_rag.errors import EdgeRagError, storage_error

_ON_WINDOWS = sys.platform == "win32"


def run_as_program() -> int:
    """As `main`, in a process that is ours to end.

    An interrupt that lands in an import or a finalizer can come out as another error, or be swallowed with a traceback.
    """
    interrupts: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    def interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            sys.__unraisablehook__(unraisable)
            return
        timer = threading.Timer(0.01, _thread.interrupt_main)  # once the finalizer has been left
        timer.daemon = True
        timer.start()

    # Unwinding on `kill` or a closed terminal, as on Ctrl-C, lets partly written files be removed.
    signals = [signal.SIGTERM, *[signal.SIGINT] * (signal.getsignal(signal.SIGINT) is signal.default_int_handler)]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # nohup has it ignored
        signals.append(signal.SIGHUP)
    for number in signals:
        signal.signal(number, interrupt)
    sys.unraisablehook = interrupt_again
    try:
        return main()
    except Exception as error:
        if interrupts:
            raise KeyboardInterrupt from error
        raise
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)  # nothing is left to unwind


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # a service or a scheduled job may start with any of them closed
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A terminal's encoding may lack a document's characters, and so does the one that Windows gives a file.
            is_legacy = _ON_WINDOWS and not (stream.isatty() or os.environ.get("PYTHONIOENCODING"))
            stream.reconfigure(encoding="utf-8" if is_legacy else None, errors="backslashreplace")
    atexit.register(gc.freeze)  # spares the exit its search of every object for cycles
    try:
        status = _run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except EdgeRagError as error:
        _complain(error, error.__cause__)
        return FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has had enough
            _complain(storage_error(error, "the output"), error)
        # Python flushes once more as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    if status == INTERRUPTED:
        warn("Interrupted.")
    return status


def _complain(error: EdgeRagError, cause: BaseException | None) -> None:
    message = str(error)
    if isinstance(cause, FileNotFoundError) and not cause.filename:
        try:
            os.getcwd()
        except FileNotFoundError:
            message = "The current folder has been deleted. Change to another."
    warn(f"Error: {message}")


def _run(arguments: Sequence[str] | None) -> int:
    import click

    from edge_rag.cli.app import app

    try:
        # On Windows click would expand wildcards and variables, in questions too.
        return app.main(arguments, "edge-rag", standalone_mode=False, windows_expand_args=False) or 0
    except click.ClickException as misuse:
        misuse.show()
        if "unexpected extra argument" in misuse.message:
            warn('Put a question or a path that has spaces in quotes: "like this".')
        return misuse.exit_code
    except click.Abort:
        return INTERRUPTED
    except SystemExit as stop:
        return int(stop.code or 0)
