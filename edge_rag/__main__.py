"""The `edge-rag` program. It imports nothing until Ctrl-C can be caught."""

import sys


def main() -> int:
    try:
        from edge_rag.cli import run_as_program

        return run_as_program()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
