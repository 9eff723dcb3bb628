"""Bringing a library up to date with files and folders: find them, read what changed, commit each whole."""
