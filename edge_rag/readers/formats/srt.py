"""Subtitles and transcripts (SubRip, WebVTT, SubViewer and SubStation Alpha), as running text with its times."""

import html
import re
from collections.abc import Iterator

from edge_rag.index.records import Locator
from edge_rag.readers import inline
from edge_rag.readers.decoding import decode
from edge_rag.readers.document import Block, Paragraph
from edge_rag.readers.formats import txt
from edge_rag.readers.source import Source

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,:]\d{1,3})?"
_TIMES = re.compile(rf"\s*{_TIME}(?:\s*-+>\s*\d|,\d+:\d\d:\d\d\.\d+\s*$)")
_DIALOGUE = re.compile(rf"Dialogue:[^,]*,{_TIME},[^,]*,[^,]*,([^,]*),(?:[^,]*,){{4}}(.*)")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_TAG = re.compile(r"</?(?:[ibuscv]|font|lang|ruby|rt)(?:[.\s][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*}", re.I)
_SPEAKER = re.compile(r"[-–]\s?\w|>>|[^\W\d][\w .'’-]{0,40}: ")
_SENTENCE_END = re.compile(r"""[.!?。！？…]["”’')]?$""")
# A passage is cited by the time at which it starts. It ends with a sentence, unless the text has no punctuation.
_PASSAGE_SECONDS, _LONGEST_SECONDS = 60, 120


def read(source: Source) -> Iterator[Block]:
    turn: list[str] = []
    start, voice = None, ""
    for seconds, speaker, line in _lines(decode(source.whole(), source.charset)):
        start = seconds if start is None else start
        is_over = abs(seconds - start) >= (
            _PASSAGE_SECONDS if _SENTENCE_END.search("".join(turn[-1:])) else _LONGEST_SECONDS
        )
        if is_over or speaker != voice or _SPEAKER.match(line):
            yield _paragraph(turn, start)
            turn, start = [], seconds if is_over else start
        turn.append(f"{speaker}: {line}" if speaker and not turn else line)
        voice = speaker
    yield from txt.read(source) if start is None else [_paragraph(turn, start)]


def _paragraph(lines: list[str], seconds: int) -> Paragraph:
    return Paragraph(" ".join(lines), Locator(part=f"at {seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"))


def _lines(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line that is said, with its time and its speaker."""
    # Captions that scroll, whose words are timed one by one, repeat each line in the cues that follow.
    scrolls, last = "><c>" in text, ""
    for seconds, lines in _cues(text.split("\n")):
        speaker = ""
        for line in lines:
            speaker = voice[1].strip() if (voice := _VOICE.search(line)) else speaker
            if (said := inline.one_line(html.unescape(_TAG.sub("", line)))) and not (scrolls and said == last):
                yield seconds, html.unescape(speaker), (last := said)


def _cues(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    starts = [(at, times) for at, line in enumerate(lines) if (times := _TIMES.match(line) or _DIALOGUE.match(line))]
    for (at, times), end in zip(starts, [*(at for at, _ in starts[1:]), None], strict=False):
        seconds = int(times[1] or 0) * 3600 + int(times[2]) * 60 + int(times[3])
        if times.re is _DIALOGUE:
            yield seconds, [f"<v {times[4]}>" + re.sub(r"\\[Nnh]", " ", times[5])]
            continue
        own = lines[at + 1 : end]
        # The line before the next times is that cue's number or name.
        if end and own and (own[-1].strip().isdecimal() or (len(own) > 1 and not own[-2].strip())):
            own.pop()
        notes = (index for index, line in enumerate(own) if index and not own[index - 1] and line.startswith("NOTE"))
        yield seconds, own[: next(notes, None)]
