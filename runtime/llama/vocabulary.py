"""llama.cpp's tokenizer, under the rules that every tokenizer here follows."""

import ctypes
import re
from collections.abc import Iterable
from itertools import repeat

from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.engine import common_prefix
from edge_rag.runtime.llama.instance import Instance
from edge_rag.runtime.text.tokenizer import AddedToken, Tokenizer

_UNKNOWN, _CONTROL, _USER_DEFINED, _EATS_BEFORE, _EATS_AFTER = 1, 8, 16, 128, 256  # llama.h's attributes
_GUARD = "\x01"  # joins no token, so it can take the space that a vocabulary puts before a text
# Some of llama.cpp's patterns recurse for each character of a word, and a long enough one overflows the stack.
_LONG_RUN = re.compile(r"(?<!\S)\S{1000,}|(?<!\s)\s{1000,}")
_LONGEST_WORD = 1000


class LlamaVocabulary:
    """llama.cpp finds user-defined tokens in any text, and merges can make others. Reserved ones are spelt out here."""

    def __init__(self, instance: Instance, a_special_token: str) -> None:
        self.size = instance.vocabulary_size
        self._instance = instance
        self._reserved: dict[int, str] = {}
        self._unknown: set[int] = set()
        self.adds_space = self._opens_with_space(self._tokenize("a"))
        self._adds_space_later = self._opens_with_space(self._tokenize(a_special_token + "a", special=True))
        self._guard = self._tokenize(_GUARD)

    def reserve(self, tokens: Iterable[AddedToken], unknown: set[int]) -> None:
        self._reserved, self._unknown = {token.id: token.text for token in tokens}, unknown

    def encode(self, text: str, first: bool) -> list[int]:
        cuts = [cut for run in _LONG_RUN.finditer(text) for cut in range(*run.span(), _LONGEST_WORD)[1:]]
        return self._encode_parts(text, cuts, first or self._adds_space_later)

    def piece(self, token: int) -> bytes:
        llama, size = self._instance.llama, 64
        with self._instance.vocabulary() as vocabulary:
            while True:
                buffer = ctypes.create_string_buffer(size)
                if (size := llama.llama_token_to_piece(vocabulary, token, buffer, size, 0, False)) >= 0:
                    return buffer.raw[:size]
                size = -size

    def _encode_parts(self, text: str, cuts: list[int], spaced: bool) -> list[int]:
        parts = zip([0, *cuts], [*cuts, len(text)], strict=True)
        return [token for start, end in parts for token in self._encode(text[start:end], spaced and not start)]

    def _encode(self, text: str, spaced: bool) -> list[int]:
        if spaced or not self.adds_space:
            tokens = self._tokenize(text)
        else:
            tokens = self._tokenize(_GUARD + text)
            del tokens[: common_prefix(self._guard, tokens)]
        made = self._reserved.keys() & tokens
        # Cut each one's text after its first character. What cannot be cut is left out.
        spelt = [self._reserved[token].strip() for token in made]
        cuts = {match.start() + 1 for name in spelt if len(name) > 1 for match in re.finditer(re.escape(name), text)}
        if cuts:
            return self._encode_parts(text, sorted(cuts), spaced)
        return [token for token in tokens if token not in made or token in self._unknown] if made else tokens

    def _tokenize(self, text: str, special: bool = False) -> list[int]:
        llama, data = self._instance.llama, text.encode()
        count = len(data) + 8
        with self._instance.vocabulary() as vocabulary:
            while True:
                tokens = (ctypes.c_int32 * count)()
                if (count := llama.llama_tokenize(vocabulary, data, len(data), tokens, count, False, special)) >= 0:
                    return tokens[:count]
                count = -count

    def _opens_with_space(self, tokens: list[int]) -> bool:
        return b"".join(map(self.piece, tokens)).startswith(b" ")


def read_tokenizer(instance: Instance, metadata: Settings) -> Tokenizer:
    llama, size = instance.llama, instance.vocabulary_size
    with instance.vocabulary() as pointer:
        attributes = list(map(llama.llama_vocab_get_attr, repeat(pointer), range(size)))
        named = {name: getattr(llama, f"llama_vocab_{name}")(pointer) for name in ("bos", "eos", "eot", "sep", "pad")}
        named["eom"] = metadata.get("tokenizer.ggml.eom_token_id", int, -1)
        named["unk"] = next((token for token, bits in enumerate(attributes) if bits & _UNKNOWN), -1)
        named = {name: token for name, token in named.items() if 0 <= token < size}
        whole = {token for token, bits in enumerate(attributes) if bits & (_UNKNOWN | _CONTROL | _USER_DEFINED)}
        texts = {
            token: llama.llama_vocab_get_text(pointer, token).decode(errors="replace")
            for token in whole.union(named.values())
        }
        stops = {token for token in texts if llama.llama_vocab_is_eog(pointer, token)}
        prefix = [named["bos"]] if llama.llama_vocab_get_add_bos(pointer) and "bos" in named else []

    added = []
    for token in sorted(whole):
        bits = attributes[token]
        is_special = bool(bits & (_UNKNOWN | _CONTROL)) or token in stops or token in prefix
        added.append(AddedToken(token, texts[token], is_special, bool(bits & _EATS_BEFORE), bool(bits & _EATS_AFTER)))
    vocabulary = LlamaVocabulary(instance, next((texts[token] for token in whole if attributes[token] & _CONTROL), ""))
    tokenizer = Tokenizer(
        metadata.path,
        vocabulary,
        added,
        stop_tokens=stops,
        prefix=prefix,
        chat_prefix=prefix,
        chat_template=metadata.get("tokenizer.chat_template", str, "") or None,
        named_tokens={f"{name}_token": texts[token] for name, token in named.items()},
    )
    # llama.cpp knows more of the models in which a usual name does not end the turn.
    tokenizer.stop_tokens = frozenset(stops)
    vocabulary.reserve(tokenizer.reserved, {token for token in whole if attributes[token] & _UNKNOWN})
    return tokenizer


def suppressed_tokens(instance: Instance) -> list[int]:
    """Those that the file says must never be drawn."""
    count = ctypes.c_int32()
    with instance.vocabulary() as pointer:
        tokens = instance.llama.llama_vocab_get_suppress_tokens(pointer, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < instance.vocabulary_size] if tokens else []
