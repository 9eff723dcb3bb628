"""Stored, pinned and compressed KV."""
