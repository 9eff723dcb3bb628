"""Searches an index built by the leann package, where it lies and without changing it."""
