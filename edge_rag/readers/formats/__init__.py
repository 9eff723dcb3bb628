"""One module a format, named after its usual extension, with a function `read(source) -> Iterator[Section]`."""
