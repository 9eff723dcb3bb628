"""What every tokenizer shares: added tokens, stop tokens, and decoding without splitting a character."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from edge_rag.runtime.text.thinking import marks_of

# Files often name only one of the tokens that end a turn, so these end it wherever a vocabulary has them.
STOP_NAMES = frozenset(
    {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
    | {"</s>", "<|EOT|>", "<EOT>", "<｜end▁of▁sentence｜>"}
    | {"<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
)
# With each of these, a usual name is something else: in Gemma a tag of HTML, and in gpt-oss the end of a message.
_NO_STOP_BESIDE = {"<eos>": "</s>", "<|return|>": "<|end|>"}

_GUARD = "\x01"  # joins no token, so it can take the space that a vocabulary puts before a text
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the text around it is split."""

    id: int
    text: str
    special: bool  # it stands for no text
    eats_space_before: bool = False
    eats_space_after: bool = False


class Vocabulary(Protocol):
    """Ordinary text and its tokens."""

    @property
    def size(self) -> int: ...

    @property
    def adds_space(self) -> bool:
        """Whether encoding puts a space in front, as SentencePiece does."""

    def encode(self, text: str, first: bool) -> list[int]:
        """Spell text without added tokens. `first` is false if an added token precedes it."""

    def piece(self, token: int) -> bytes: ...


class Tokenizer:
    """Reserved tokens give a prompt its structure, so only a template or a raw prompt can spell them."""

    def __init__(
        self,
        path: Path,
        vocabulary: Vocabulary,
        added: Iterable[AddedToken],
        *,
        stop_tokens: Iterable[int],
        prefix: list[int],
        chat_prefix: list[int],
        chat_template: str | None,
        named_tokens: Mapping[str, str],
        suppressed: Iterable[int] = (),
    ) -> None:
        self.path = path
        self.vocabulary = vocabulary
        self.prefix = prefix  # begins a raw prompt: BOS, or nothing
        self.chat_prefix = chat_prefix  # begins a conversation, if its template does not write it
        self.chat_template = chat_template
        self.named_tokens = named_tokens  # "bos_token" and so on, for the template
        self.added = {token.id: token for token in added if token.text}
        ids = {token.text: token.id for token in self.added.values()}
        stop_names = STOP_NAMES.difference(name for sign, name in _NO_STOP_BESIDE.items() if sign in ids)
        self.stop_tokens = frozenset((*stop_tokens, *(ids[name] for name in stop_names if name in ids)))
        self.suppressed = sorted({token for token in suppressed if 0 <= token < vocabulary.size})  # never to be drawn
        self.marks = marks = marks_of(chat_template or "", ids)
        self.message_end = ids.get(marks.ending)
        reserved = {token.id for token in self.added.values() if self._is_reserved(token)}
        self.added |= {ids[name]: replace(self.added[ids[name]], special=False) for name in marks.tokens if name in ids}
        self.reserved = [token for token in self.added.values() if token.id in reserved]
        self._all = _Splitter(self.added.values())
        self._unreserved = _Splitter(set(self.added.values()).difference(self.reserved))

    def _is_reserved(self, token: AddedToken) -> bool:
        if token.text.isspace():
            return False
        in_template = token.text in (self.chat_template or "")
        return token.special or in_template or token.id in self.stop_tokens or token.text.startswith(("<|", "<｜"))

    def encode(self, text: str) -> list[int]:
        """Plain text: no BOS, and whatever spells a reserved token is spelt out."""
        return self._encode(self._unreserved.split(text), {})

    def encode_continuation(self, text: str) -> list[int]:
        """As `encode`, for text in the middle of other text: no space is put in front."""
        if not self.vocabulary.adds_space:
            return self.encode(text)
        return self.encode(_GUARD + text)[len(self.encode(_GUARD)) :]

    def encode_raw(self, text: str) -> list[int]:
        """A whole prompt as its author wrote it, special tokens included, after BOS if the model wants one."""
        return with_prefix(self.prefix, self.encode_markup(text, {}))

    def encode_markup(self, text: str, stand_ins: Mapping[int, int]) -> list[int]:
        """Match reserved tokens, then turn the stand-ins in the rest back into the characters that they hide."""
        return self._encode(self._all.split(text), stand_ins)

    def _encode(self, parts: Iterable[str | int], stand_ins: Mapping[int, int]) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
                continue
            for plain in self._unreserved.split(part.translate(stand_ins)) if stand_ins else [part]:
                if isinstance(plain, int):
                    tokens.append(plain)
                else:
                    tokens += self.vocabulary.encode(_SURROGATE.sub("\ufffd", plain), first=not tokens)
        return tokens

    def piece(self, token: int) -> bytes:
        """A token's UTF-8, perhaps part of a character. Special tokens and a table's padding have none."""
        if added := self.added.get(token):
            return b"" if added.special else added.text.encode()
        return self.vocabulary.piece(token) if 0 <= token < self.vocabulary.size else b""

    def decode(self, tokens: Iterable[int]) -> str:
        stream = TextStream(self)
        return "".join(map(stream.push, tokens)) + stream.finish()


class TextStream:
    """Tokens in one at a time, whole characters out. `after` is the token that the text follows.

    Unless it is `exact`, the space that a vocabulary puts before a text is left out.
    """

    def __init__(self, tokenizer: Tokenizer, after: int | None = None, exact: bool = False) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = tokenizer.vocabulary.adds_space and not exact and (after is None or after in tokenizer.added)

    def push(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def finish(self) -> str:
        """U+FFFD if the text ended inside a character."""
        return self._decoder.decode(b"", final=True)


def with_prefix(prefix: list[int], tokens: list[int]) -> list[int]:
    return tokens if tokens[: len(prefix)] == prefix else prefix + tokens


class _Splitter:
    """Finds added tokens, leftmost and then longest. (One pattern of a thousand tokens is slow to compile.)"""

    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self._tokens = {token.text: token for token in tokens}
        self._lengths = sorted({len(text) for text in self._tokens}, reverse=True)
        self._openers = re.compile("|".join(map(re.escape, {text[:2] for text in self._tokens})) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """Token ids, and the text between them where there is any."""
        done = position = 0
        while opener := self._openers.search(text, position):
            start = opener.start()
            candidates = (text[start : start + length] for length in self._lengths)
            token = next((self._tokens[name] for name in candidates if name in self._tokens), None)
            if token is None:
                position = start + 1
                continue
            if before := text[done:start].rstrip() if token.eats_space_before else text[done:start]:
                yield before
            yield token.id
            done = start + len(token.text)
            while token.eats_space_after and text[done : done + 1].isspace():
                done += 1
            position = done
        if done < len(text):
            yield text[done:]
