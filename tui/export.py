"""A conversation as Markdown, in which nothing that a user, a file's name or a document wrote can act as markup."""

import re

from markdown_it import MarkdownIt

from edge_rag.tui.conversation import Conversation, Turn

# Ingesting passes over a file that opens with this, or an answer would cite it in place of its sources.
_MARK = "<!-- Exported by edge-rag. It is not ingested with the folder that holds it. -->"
# An underscore within a word is never markup, and file names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]#|~]|(?<![^\W_])_|_(?![^\W_])")
_ENTITY = re.compile(r"&(?=#?\w+;)")
_ACTIVE = {"html_block", "html_inline", "image", "link_open"}
_REMARKS = {"stopped": "(Stopped.)", "erased": "(Erased with its document.)"}


def conversation_markdown(conversation: Conversation) -> str:
    turns = (f"## {_line(turn.question)}\n\n{turn_markdown(turn)}" for turn in conversation.turns)
    return "\n\n".join((_MARK, f"# {_line(conversation.title)}", *turns)) + "\n"


def turn_markdown(turn: Turn) -> str:
    """The answer with its citations written in, and then its sources."""
    text = turn.answer
    for sentence in reversed(turn.sentences):
        label = " [unsupported]" if sentence.source is None else f" [{sentence.source + 1}]"
        text = text[: sentence.end] + label + text[sentence.end :]
    trail = "\n".join(f"- Searched for: {_line(step.query)}" for step in turn.trail)
    sources = "\n".join(
        ", ".join(filter(None, (f"- [{number}] {_line(source.path)}", _line(source.location))))
        for number, source in enumerate(turn.sources, 1)
    )
    parts = (trail, _answer(text.strip()), _REMARKS.get(turn.outcome), *map(_line, turn.notices), sources)
    return "\n\n".join(filter(None, parts))


def _answer(text: str) -> str:
    """Its own Markdown stays, unless it holds HTML, a link or a picture, or would swallow what follows it."""
    definitions: dict[str, object] = {}
    blocks = MarkdownIt("commonmark").enable("table").parse(f"{text}\n\nend", definitions)
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    is_inert = kinds.isdisjoint(_ACTIVE) and not definitions.get("references") and blocks[-1].type == "paragraph_close"
    return text if is_inert else _escaped(text)


def _line(text: str) -> str:
    return _escaped(" ".join(text.split()))


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _ENTITY.sub("&amp;", text)).replace("<", "&lt;")
