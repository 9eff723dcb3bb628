"""Many clients at once. Each request holds a word of its own, and its reply is checked against the Python API's."""

import random
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import psutil

from benchmarks.serving.process import Served, contents, events
from edge_rag import Chat, Library, Model, Tool

CLIENTS, TOKENS, CHAT = 20, 8, "chat/completions"
PEOPLE = "Ada", "Bruno", "Chiara", "Dmitri", "Esme", "Farid"
NOTES = {f"{name}.txt": f"{name} keeps the key to locker {417 + 31 * at}.\n" for at, name in enumerate(PEOPLE)}

Outcome = tuple[Any, Callable[[], Any]]  # what came back, and how to work out what should have


class _Requests:
    def __init__(self, server: Served, library: Library, model: Model) -> None:
        self._server, self._library, self._model = server, library, model
        self._answer = cache(lambda question: Chat(library, model).ask(question, max_tokens=TOKENS).text)

    def whole(self, word: str) -> Outcome:
        return self._text(_asked(word)), lambda: self._generated(_messages(word))

    def streamed(self, word: str) -> Outcome:
        with self._server.opened(CHAT, _asked(word, stream=True)) as response:
            return "".join(contents(response)), lambda: self._generated(_messages(word))

    def response(self, word: str) -> Outcome:
        asked = {"model": "model", "input": _messages(word), "max_output_tokens": TOKENS, "stream": True}
        with self._server.opened("responses", asked) as response:
            text = "".join(each["delta"] for each in events(response) if each["type"] == "response.output_text.delta")
        return text, lambda: self._generated(_messages(word))

    def follow_up(self, word: str) -> Outcome:
        talk = [*_messages(word), {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Say it."}]
        return self._text(_asked(word, messages=talk)), lambda: self._generated(talk)

    def schema(self, word: str) -> Outcome:
        form = {"type": "json_schema", "json_schema": {"schema": {"const": word}}}
        return self._text(_asked(word, response_format=form, max_tokens=99)), lambda: f'"{word}"'

    def tool(self, word: str) -> Outcome:
        tool = {"type": "function", "function": vars(Tool(word))}
        reply = self._server.call(CHAT, _asked(word, tools=[tool], tool_choice=tool, max_tokens=99))[1]
        return reply["choices"][0]["message"]["tool_calls"][0]["function"], lambda: {"name": word, "arguments": "{}"}

    def library(self, word: str) -> Outcome:
        question = f"Which locker's key does {random.Random(word).choice(PEOPLE)} keep?"
        text = self._text(_asked(word, model="edge-rag", messages=[{"role": "user", "content": question}]))
        return text.partition("\n\n---\n\n")[0], lambda: self._answer(question)

    def embedding(self, word: str) -> Outcome:
        reply = self._server.call("embeddings", {"input": word})[1]
        return reply["data"][0]["embedding"], lambda: list(self._library.embed([word])[0].vector)

    def rerank(self, word: str) -> Outcome:
        texts = ["It rained.", f"The password is {word}."]
        reply = self._server.call("rerank", {"query": f"Is the password {word}?", "documents": texts})[1]
        return [each["index"] for each in reply["results"]], lambda: [1, 0]

    def malformed(self, word: str) -> Outcome:
        bodies = b'{"model": "' + word.encode(), _asked(word, messages=word), _asked(word * 9999), _asked(word, top_p=7)
        status, reply = self._server.call(CHAT, random.Random(word).choice(bodies))
        return (status, reply["error"]["type"]), lambda: (400, "invalid_request_error")

    def hung_up(self, word: str) -> Outcome:
        """While it waits, or after its first piece."""
        with self._server.sent(CHAT, _asked(word, stream=True, max_tokens=2000)) as connection:
            if random.Random(word).random() < 0.5:
                with connection.getresponse() as response:
                    next(contents(response), None)
                    return response.status, lambda: 200
        return None, lambda: None

    def _text(self, asked: dict[str, Any]) -> str:
        return str(self._server.call(CHAT, asked)[1]["choices"][0]["message"]["content"])

    def _generated(self, messages: list[dict[str, str]]) -> str:
        return self._model.generate(messages, max_tokens=TOKENS).text


def mix(server: Served, library: Library, model: Model, requests: int) -> dict[str, Any]:
    """The server must have `library`, holding the NOTES, and the same model."""
    kinds, made = [name for name in vars(_Requests) if not name.startswith("_")], _Requests(server, library, model)
    process, lock, megabytes = psutil.Process(server.process.pid), threading.Lock(), []
    outcomes: list[tuple[str, Outcome]] = []

    def send(number: int) -> None:
        chance = random.Random(number)
        kind, word = chance.choice(kinds), "".join(chance.choices("bdfgklmnprstvz", k=7))
        outcome = getattr(made, kind)(word)
        with lock:
            outcomes.append((kind, outcome))
            if len(outcomes) % (requests // 5) == 0:
                megabytes.append(round(process.memory_info().rss / 1e6))

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(send, range(requests)))
    return {
        "sent": dict(Counter(kind for kind, _ in outcomes)),
        "wrong": [(kind, got, wanted) for kind, (got, expected) in outcomes if got != (wanted := expected())],
        "distinct streamed replies": len({got for kind, (got, _) in outcomes if kind == "streamed"}),
        "megabytes after each fifth": megabytes,
    }


def _messages(word: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"My password is {word}. Repeat it."}]


def _asked(word: str, **more: Any) -> dict[str, Any]:
    return {"model": "model", "messages": _messages(word), "max_tokens": TOKENS} | more
