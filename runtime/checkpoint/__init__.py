"""Open a GGUF file or a Hugging Face folder, and check it, without reading its weights."""

from pathlib import Path

from edge_rag.runtime.checkpoint.layout import Checkpoint
from edge_rag.runtime.errors import ModelFault

__all__ = ["Checkpoint", "is_gguf", "open_checkpoint"]


def is_gguf(path: Path) -> bool:
    """Whether it would be read as one."""
    return not (path.is_dir() or (path.suffix == ".safetensors" and path.is_file()))


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is a GGUF file (any part of a split one) or a folder with config.json and safetensors files."""
    # Links are not followed: in a Hugging Face cache, a file's siblings lie beside the link.
    path = path.absolute()
    try:
        if not is_gguf(path):
            from edge_rag.runtime.checkpoint.hugging_face import open_folder

            return open_folder(path if path.is_dir() else path.parent)
        from edge_rag.runtime.checkpoint.gguf import open_gguf

        return open_gguf(path)
    except OSError as error:
        raise ModelFault(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the path and its permissions."
        ) from error
