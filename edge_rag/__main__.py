import sys

from edge_rag.cli import main

if __name__ == "__main__":
    sys.exit(main())
