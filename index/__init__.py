"""Chunks in, ranked chunks out."""
