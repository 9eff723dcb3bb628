"""Weights on their way to a back end: their layout, the packed file, and paging them from the disk."""
