"""The marks with which a model sets its reasoning apart from its answer."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Marks:
    opening: str
    closing: str
    tokens: tuple[str, ...] = ()  # that spell them. They are given text, even where the vocabulary has them as special.
    margin: str = ""  # between each mark and the reasoning
    gap: str = ""  # between the closing mark and the answer
    # Where a reply must name its channel, the prompt ends in `opening`, or in this.
    answering: str = ""
    ending: str = ""  # a token that ends the reasoning or the answer, whichever it is in


THINK = Marks("<think>", "</think>", ("<think>", "</think>"), margin="\n", gap="\n\n")
_FINAL = "<|channel|>final<|message|>"
HARMONY = Marks(  # gpt-oss's
    "<|channel|>analysis<|message|>",
    f"<|end|><|start|>assistant{_FINAL}",
    ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    answering=_FINAL,
    ending="<|end|>",
)
_GEMMA = Marks("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), margin="\n")
_MISTRAL = Marks("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))


def marks_of(template: str, added: Collection[str]) -> Marks:
    """Those whose tokens a vocabulary has `added`, and its chat template mentions."""
    for marks in HARMONY, _GEMMA, _MISTRAL:
        if all(token in added and token in template for token in marks.tokens):
            return marks
    return THINK
