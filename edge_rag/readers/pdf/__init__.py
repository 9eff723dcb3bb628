"""Printed pages in, the blocks of a document out.

A PDF says only where glyphs and shapes are painted, so its structure is inferred, in this order:

    drawing, text, hidden, annotations   what PDFium finds on a page, as lines of words and as rules
    margins                              running headers, footers and line numbers are set aside
    layout                               ruled and banded tables, then columns, unruled tables and paragraphs
    flow                                 pages are joined, and headings are ranked

OCR enters at `margins`, with lines of its own. No step but `hidden` and `margins` may drop a word.
"""
