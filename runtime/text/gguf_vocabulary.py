"""Tokenizers from GGUF metadata.

They merge in Python, straight from the file's lists. Handing a large vocabulary to the tokenizers package takes
several times as long as loading these and encoding a prompt, and that time would be paid at every start.
"""

import heapq
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, pre_tokenizers

from edge_rag.runtime.checkpoint.gguf_header import StringArray
from edge_rag.runtime.checkpoint.settings import Settings, damaged, quoted, unsupported
from edge_rag.runtime.text import spelling
from edge_rag.runtime.text.splitters import SPLITTERS, Splitter
from edge_rag.runtime.text.tokenizer import STOP_NAMES, AddedToken, Tokenizer, Vocabulary

_PREFIX = "tokenizer.ggml."
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_CACHED_CHARACTERS = 1 << 17
_LINES = re.compile(r"[^\n]+|\n+")
_BYTE_SYMBOLS = [character.encode() for character in spelling.BYTE_CHARACTERS]


def merge(symbols: list[bytes], rank: Callable[[bytes, bytes], float | None]) -> list[bytes]:
    """Join the neighbours of lowest rank, leftmost first, until no pair has one. A joined symbol leaves a gap."""
    count = len(symbols)
    following, preceding = list(range(1, count + 1)), list(range(-1, count))
    pairs: list[tuple[float, int, bytes, bytes]] = []

    def offer(left: int) -> None:
        if left >= 0 and following[left] < count:
            first, second = symbols[left], symbols[following[left]]
            if (order := rank(first, second)) is not None:
                heapq.heappush(pairs, (order, left, first, second))

    for index in range(count - 1):
        offer(index)
    while pairs:
        _, left, first, second = heapq.heappop(pairs)
        right = following[left]
        if symbols[left] == first and right < count and symbols[right] == second:
            symbols[left], symbols[right] = first + second, b""
            following[left] = following[right]
            preceding[following[left]] = left
            offer(preceding[left])
            offer(left)
    return [symbol for symbol in symbols if symbol]


class _ByWords(ABC):
    """A vocabulary that cuts text into words, and remembers the tokens of recent ones."""

    adds_space = False

    def __init__(self, tokens: list[bytes], ids: dict[bytes, int]) -> None:
        self.size = len(tokens)
        self._tokens = tokens
        self._ids = ids
        self._words: dict[str, list[int]] = {}
        self._characters = 0  # in those words

    @abstractmethod
    def _merge_word(self, word: str) -> list[int]: ...

    def _encode_word(self, word: str) -> list[int]:
        """An lru_cache of a method would make a cycle, and the vocabulary would outlive its model."""
        if (tokens := self._words.get(word)) is None:
            if self._characters >= _CACHED_CHARACTERS:
                self._words, self._characters = {}, 0
            tokens = self._words[word] = self._merge_word(word)
            self._characters += len(word)
        return tokens


class BytePairVocabulary(_ByWords):
    def __init__(self, tokens: list[bytes], ids: dict[bytes, int], merges: list[bytes], splitter: Splitter) -> None:
        super().__init__(tokens, ids)
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))  # "left right"
        self._whole_words = splitter.whole_words
        self._splitter = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
        )

    def encode(self, text: str, first: bool) -> list[int]:
        return [token for word, _ in self._splitter.pre_tokenize_str(text) for token in self._encode_word(word)]

    def _merge_word(self, word: str) -> list[int]:
        symbols = [_BYTE_SYMBOLS[byte] for byte in word.encode()]
        if self._whole_words and (whole := self._ids.get(b"".join(symbols))) is not None:
            return [whole]
        tokens = []
        for symbol in merge(symbols, lambda left, right: self._ranks.get(left + b" " + right)):
            # A merge may lead outside the vocabulary, and some vocabularies have no token for rare control bytes.
            parts = [symbol] if symbol in self._ids else [character.encode() for character in symbol.decode()]
            tokens += [self._ids[part] for part in parts if part in self._ids]
        return tokens

    def piece(self, token: int) -> bytes:
        return spelling.byte_level_bytes(self._tokens[token].decode(errors="replace"))


class CharacterPairVocabulary(_ByWords):
    """Gemma 4's: it is spelt as SentencePiece's is, but has a list of merges, and a word is a whole line."""

    def __init__(self, tokens: list[bytes], ids: dict[bytes, int], merges: list[bytes], unknown: int) -> None:
        super().__init__(tokens, ids)
        # It has half a million merges. Their sorted hashes take a tenth of a dictionary's memory.
        hashes = np.fromiter(map(hash, merges), np.int64, len(merges))
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._ranks = hashes[order].data, order.astype(np.int32).data
        self._byte_tokens = [ids.get(b"<0x%02X>" % byte, unknown) for byte in range(256)]

    def encode(self, text: str, first: bool) -> list[int]:
        lines = _LINES.findall(text.replace(" ", spelling.SPACE))
        return [token for line in lines for token in self._encode_word(line)]

    def _merge_word(self, word: str) -> list[int]:
        if word[0] == "\n" and (whole := self._ids.get(word.encode())) is not None:
            return [whole]
        tokens = []
        for symbol in merge([character.encode() for character in word], self._rank):
            tokens += [self._ids[symbol]] if symbol in self._ids else [self._byte_tokens[byte] for byte in symbol]
        return tokens

    def _rank(self, left: bytes, right: bytes) -> int | None:
        at = bisect_left(self._hashes, wanted := hash(left + b" " + right))
        return self._ranks[at] if at < len(self._hashes) and self._hashes[at] == wanted else None

    def piece(self, token: int) -> bytes:
        return spelling.sentencepiece_bytes(self._tokens[token].decode(errors="replace"))


class SentencePieceVocabulary:
    def __init__(
        self, tokens: list[bytes], ids: dict[bytes, int], scores: list[float], adds_space: bool, unknown: int
    ) -> None:
        self.size = len(tokens)
        self.adds_space = adds_space
        self._tokens = tokens
        self._ids = ids
        self._scores = scores
        self._byte_tokens = [ids.get(b"<0x%02X>" % byte, unknown) for byte in range(256)]

    def encode(self, text: str, first: bool) -> list[int]:
        text = (" " * self.adds_space + text).replace(" ", spelling.SPACE)
        tokens = []
        for symbol in merge([character.encode() for character in text], self._rank):
            tokens += [self._ids[symbol]] if symbol in self._ids else [self._byte_tokens[byte] for byte in symbol]
        return tokens

    def _rank(self, left: bytes, right: bytes) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def piece(self, token: int) -> bytes:
        return spelling.sentencepiece_bytes(self._tokens[token].decode(errors="replace"))


def check_vocabulary(metadata: Settings) -> str:
    """Its kind, unless it is one that is not implemented."""
    kind = metadata.get(_PREFIX + "model", str, "none")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise unsupported(metadata.path, f"the tokenizer {quoted(kind)}")
    metadata.expect(_PREFIX + "remove_extra_whitespaces", False)
    if kind == "gpt2":
        _splitter(metadata)
    return kind


def read_gguf_tokenizer(metadata: Settings) -> Tokenizer:
    kind = check_vocabulary(metadata)
    tokens = metadata.get(_PREFIX + "tokens", StringArray).to_list()
    types = _per_token(metadata, "token_type", len(tokens), default=1)
    named = _named_ids(metadata, len(tokens), {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {})
    stops = [named[name] for name in ("eos", "eot", "eom") if name in named]

    for token in np.flatnonzero(types == _UNUSED).tolist():
        tokens[token] = b""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    # Converters have given these the type of ordinary text. (In Qwen2's vocabulary, "</s>" really is that.)
    mistyped = [ids[name.encode()] for name in STOP_NAMES - {"</s>"} if name.encode() in ids]
    special = {*np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL))).tolist(), *stops, *mistyped}
    if "bos" in named:
        special.add(named["bos"])
    added = list(_added(tokens, special, np.flatnonzero(types == _USER_DEFINED).tolist(), kind))
    for entry in added:  # so that no merge can make one
        if ids.get(tokens[entry.id]) == entry.id and not entry.text.isspace():
            del ids[tokens[entry.id]]

    vocabulary: Vocabulary
    if kind == "gpt2":
        splitter = _splitter(metadata)
        merges = metadata.get(_PREFIX + "merges", StringArray).to_list()
        vocabulary, wants_bos = BytePairVocabulary(tokens, ids, merges, splitter), splitter.wants_bos
    elif kind == "gemma4":
        merges = metadata.get(_PREFIX + "merges", StringArray).to_list()
        vocabulary, wants_bos = CharacterPairVocabulary(tokens, ids, merges, named.get("unknown", 0)), True
    else:
        scores = _per_token(metadata, "scores", len(tokens), default=0).tolist()
        adds_space = metadata.get(_PREFIX + "add_space_prefix", bool, True)
        vocabulary, wants_bos = SentencePieceVocabulary(tokens, ids, scores, adds_space, named["unknown"]), True

    # Early files of Gemma 4 deny that it needs BOS, without which it talks nonsense.
    wants_bos = kind == "gemma4" or metadata.get(_PREFIX + "add_bos_token", bool, wants_bos)
    prefix = [named["bos"]] if wants_bos and "bos" in named else []
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    return Tokenizer(
        metadata.path,
        vocabulary,
        added,
        stop_tokens=stops,
        prefix=prefix,
        # llama.cpp adds BOS itself, so publishers take it out of GGUF templates.
        chat_prefix=prefix,
        chat_template=metadata.get("tokenizer.chat_template", str, "") or None,
        named_tokens={
            variables[name]: tokens[token].decode(errors="replace")
            for name, token in named.items()
            if name in variables
        },
        suppressed=map(int, metadata.get(_PREFIX + "suppress_tokens", np.ndarray, np.empty(0)).astype(np.int64)),
    )


def _added(tokens: list[bytes], special: set[int], user_defined: list[int], kind: str) -> Iterable[AddedToken]:
    for token in special.union(user_defined):
        text = tokens[token].decode(errors="replace")
        if kind != "gpt2" and token not in special:
            text = text.replace(spelling.SPACE, " ")
        yield AddedToken(token, text, special=token in special)


def _splitter(metadata: Settings) -> Splitter:
    name = metadata.get(_PREFIX + "pre", str, "default")
    if name not in SPLITTERS:
        remedy = "Use a newer GGUF file of this model, or its Hugging Face folder."
        raise unsupported(metadata.path, f"the pre-tokenizer {quoted(name)}", remedy)
    return SPLITTERS[name]


def _per_token(metadata: Settings, name: str, size: int, default: int) -> NDArray[np.generic]:
    values = metadata.get(_PREFIX + name, np.ndarray, np.full(size, default))
    if len(values) != size:
        raise damaged(metadata.path, f"{_PREFIX}{name} has {len(values):,} entries for {size:,} tokens")
    return values


def _named_ids(metadata: Settings, size: int, defaults: dict[str, int]) -> dict[str, int]:
    named = {}
    for name in "bos", "eos", "eot", "eom", "unknown", "padding":
        key = f"{_PREFIX}{name}_token_id"
        token = metadata.get(key, int, defaults.get(name, -1))
        if 0 <= token < size:
            named[name] = token
        elif name in defaults or (name == "eos" and key in metadata):
            raise metadata.invalid(key)
    return named
