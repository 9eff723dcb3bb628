"""Files that a question names with `@`, and the library's files by the ends of their paths."""

import os
import re
import unicodedata
from collections.abc import Collection

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]+)"|(\S+))')
_BEGUN = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))\Z')
_PUNCTUATION = "?!.,;:)"
_MOST_COMPLETIONS = 50


def files_called(name: str, held: Collection[str]) -> list[str]:
    """Those whose paths end so. If none does as it is spelt, any letter case will do."""
    ending = os.path.join(os.sep, os.path.normpath(os.path.expanduser(name)))
    if exact := [path for path in held if path.endswith(ending)]:
        return sorted(exact)
    ending = _plain(ending)
    return sorted(path for path in held if _plain(path).endswith(ending))


def mentioned(question: str, held: Collection[str]) -> list[str]:
    """A word that is no file's name, such as `@property`, is only a word."""
    return list(dict.fromkeys(path for mention in _MENTION.finditer(question) for path in _meant(mention, held)))


def unmarked(question: str, held: Collection[str]) -> str:
    """With its files' names as anyone would write them, for the search and the model."""
    return _MENTION.sub(lambda mention: mention[1] or mention[2] if _meant(mention, held) else mention[0], question)


def _meant(mention: re.Match[str], held: Collection[str]) -> list[str]:
    quoted, bare = mention.groups()
    names = [quoted] if quoted else [bare, bare.rstrip(_PUNCTUATION), bare.removesuffix("'s")]
    return next(filter(None, (files_called(name, held) for name in names if name)), [])


def is_begun(text: str) -> bool:
    return bool(_BEGUN.search(text))


def completed(text: str, held: Collection[str]) -> dict[str, str]:
    """For each file that the last word may mean, the text with that word completed. Matching names come first."""
    if not (begun := _BEGUN.search(text)):
        return {}
    wanted = _plain(begun[1] or begun[2] or "")
    names = {path: _plain(os.path.basename(path)) for path in held if wanted in _plain(path)}
    ranked = sorted(names, key=lambda path: (not names[path].startswith(wanted), wanted not in names[path], path))
    offered = ranked[:_MOST_COMPLETIONS]
    namesakes: dict[str, list[str]] = {os.path.basename(path): [] for path in offered}
    for path in held:
        namesakes.get(os.path.basename(path), []).append(path)
    spelt = {path: _shortest_name(path, namesakes[os.path.basename(path)]) for path in offered}
    return {path: f"{text[: begun.start()]}@{_quoted(name)} " for path, name in spelt.items()}


def _shortest_name(path: str, namesakes: Collection[str]) -> str:
    parts = path.split(os.sep)
    names = (os.sep.join(parts[-count:]) for count in range(1, len(parts)))
    return next((name for name in names if sum(other.endswith(os.sep + name) for other in namesakes) == 1), path)


def _quoted(name: str) -> str:
    return f'"{name}"' if len(name.split()) > 1 else name


def _plain(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()
