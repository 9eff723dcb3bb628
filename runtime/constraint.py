"""Constrained output: which tokens a grammar allows next, and which it forces. llguidance does the parsing."""

import json
import threading
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from edge_rag.runtime.conversation import Grammar
from edge_rag.runtime.errors import InputFault, ModelFault
from edge_rag.runtime.text import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches
_LIMITS = LLParserLimits(verbose_errors=False)
_LONGEST_COMPLAINT = 300


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, table: LLTokenizer, grammar: Grammar) -> None:
        source = json.dumps({"grammars": [{"lark_grammar": grammar.source}]})
        self._matcher = LLMatcher(table, source, log_level=0, limits=_LIMITS)
        self._what = grammar.what
        self._check()

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.intp]:
        """They include the stop tokens wherever the reply may end."""
        mask = self._matcher.compute_logit_bias()
        self._check()
        return np.flatnonzero(np.frombuffer(mask, np.uint8))

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice. Text that a longer token could include is left unforced."""
        return self._matcher.compute_ff_tokens()

    def allowed_start(self, draft: list[int]) -> list[int]:
        return draft[: self._matcher.validate_tokens(draft)] if draft else draft

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0][:_LONGEST_COMPLAINT].rstrip(".")
            raise InputFault(f"The {self._what} cannot be used: {reason}. Correct or simplify it.")


class Constraints:
    """Compiles grammars for one tokenizer, whose table is built when the first comes. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._table: LLTokenizer | None = None

    def compile(self, grammar: Grammar) -> Constraint:
        with self._lock:
            if self._table is None:
                spelling = _Spelling(self._tokenizer)
                self._table = LLTokenizer(TokenizerWrapper(spelling), eos_token=sorted(self._tokenizer.stop_tokens))
        return Constraint(self._table, grammar)


class _Spelling:
    """A tokenizer as llguidance reads one. A grammar's text matches no reserved token: `<[id]>` names one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_tokens:
            raise ModelFault(f"{tokenizer.path} has no token that ends a reply, so its output cannot be constrained.")
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.stop_tokens)
        size = max(tokenizer.vocabulary.size, max(tokenizer.added, default=0) + 1)
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        for token in tokenizer.stop_tokens.union(each.id for each in tokenizer.reserved):
            self.tokens[token] = _SPECIAL + f"<[{token}]>".encode()
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> Sequence[int]:
        tokens = self._tokenizer.encode_continuation(data.decode(errors="replace"))
        if b"".join(map(self._tokenizer.piece, tokens)) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]  # the tokenizer normalized the text
