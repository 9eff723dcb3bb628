"""The compressed output head."""
