"""Excel workbooks, which are read as any other."""

from edge_rag.readers.formats.xls import read

__all__ = ["read"]
