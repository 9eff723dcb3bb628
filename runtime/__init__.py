"""Tokens in, tokens out."""

MOST_THREADS = 1024
