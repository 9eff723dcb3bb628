"""Text to tokens and back, and conversations to prompts."""

from edge_rag.runtime.checkpoint import Checkpoint
from edge_rag.runtime.checkpoint.settings import damaged
from edge_rag.runtime.conversation import Message
from edge_rag.runtime.text.chat_template import ChatTemplate
from edge_rag.runtime.text.gguf_vocabulary import read_gguf_tokenizer
from edge_rag.runtime.text.json_vocabulary import read_json_tokenizer
from edge_rag.runtime.text.tokenizer import TextStream, Tokenizer

__all__ = ["ChatTemplate", "Message", "TextStream", "Tokenizer", "load_tokenizer"]


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    read = read_gguf_tokenizer if checkpoint.format == "gguf" else read_json_tokenizer
    tokenizer = read(checkpoint.settings)
    # The other way round is usual, since embedding tables are padded.
    if tokenizer.vocabulary.size > checkpoint.graph.vocabulary:
        sizes = f"{tokenizer.vocabulary.size:,} tokens, but its weights only {checkpoint.graph.vocabulary:,}"
        raise damaged(tokenizer.path, f"its tokenizer has {sizes}")
    return tokenizer
