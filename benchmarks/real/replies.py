"""A model that gives each reply and score once over all runs, and counts the tokens that it would have read."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.peers import llama_cpp_peer
from edge_rag.runtime import Generation, Prompt, Session
from edge_rag.runtime.engine import common_prefix
from edge_rag.streams import finished


class Replies:
    """It takes over the session's `run` and `score`. Logits do not depend on what was read before, so neither do these.

    `read` counts a token unless the call before left it in the KV cache, or it opens a prompt ahead of the last
    message: the prefix cache keeps those from one question to the next.
    """

    def __init__(self, session: Session) -> None:
        self.read = 0
        self.odds: list[float] = []  # of each Yes against its No
        self._session, self._held = session, list[int]()
        self._db = sqlite3.connect(llama_cpp_peer.cache_folder() / "replies.db", timeout=60, isolation_level=None)
        self._db.execute("CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, value)")
        self._run, self._score = session.run, session.score
        session.run, session.score = self.run, self.score  # type: ignore[method-assign]

    def run(self, prompt: Prompt, **options: Any) -> Generator[str, None, Generation]:
        def reply() -> tuple[str, str]:
            whole = finished(self._run(prompt, **options))
            return whole.text, whole.stop_reason

        settings = [repr(options.get(name)) for name in ("max_tokens", "stop", "grammar")]
        text, stop_reason = self._recall(prompt, settings, reply)
        self._held += self._session.loaded.tokenizer.encode(text)
        yield text
        nothing = self._session.unstarted()
        stats = replace(nothing.stats, prompt_tokens=self._session.count(prompt))
        return replace(nothing, text=text, stop_reason=stop_reason, stats=stats)

    def score(self, prompt: Prompt, continuations: Sequence[str], **options: Any) -> list[float]:
        scores = self._recall(prompt, continuations, lambda: self._score(prompt, continuations, **options))
        self.odds.append(scores[0] - scores[-1])
        return list(scores)

    def _recall(self, prompt: Prompt, settings: Sequence[str], make: Callable[[], Any]) -> Any:
        """The key is the prompt's text and not its tokens, which may hold today's date."""
        prompter = self._session.prompter
        tokens = prompter.encode(prompt)
        known = common_prefix(self._held, tokens)
        self.read += len(tokens) - max(known, prompter.history_length(prompt, tokens))
        self._held = tokens
        key = hashlib.sha256(repr((self._session.name, replace(prompt, sources=()), settings)).encode()).digest()
        if not (row := self._db.execute("SELECT value FROM replies WHERE key = ?", [key]).fetchone()):
            row = (json.dumps(make()),)
            self._db.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", [key, *row])
        return json.loads(row[0])
