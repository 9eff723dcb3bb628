"""Declining, follow-up questions and deep search, none of which needs a language model.

    python -m benchmarks.answers_finding DATA_FOLDER [--quick]

The folder holds squad, hotpotqa, musique and any xquad-* sets, each as corpus.jsonl.gz and queries.jsonl.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from threading import Event

from benchmarks.answers.data import (
    Part,
    Question,
    corpus_library,
    library_without,
    read_questions,
    remembering,
    squad_questions,
)
from benchmarks.harness import ResultsLog, command_line, gain, share
from edge_rag.answering import deep
from edge_rag.answering.finder import Finder, Turn


def is_declined(finder: Finder, question: str, history: Sequence[Turn] = ()) -> bool:
    return finder.is_unrelated(finder.find(question, history))


def is_first(finder: Finder, question: Question, wording: str, history: Sequence[Turn] = ()) -> bool:
    found = finder.find(wording, history)
    return not finder.is_unrelated(found) and found.hits[0].id in question.relevant


def turn(question: Question) -> list[Turn]:
    return [(question.text, question.answers[0])]


def declining(data: Path, part: Part, count: int, log: ResultsLog) -> None:
    asked = squad_questions(data / "squad", part)[:count]
    finder = Finder(remembering(corpus_library(data / "squad")))
    present = [log.measure(f"present: {one.id}", partial(is_declined, finder, one.text)) for one in asked]
    absent, changed = [], []
    for article in sorted({one.article for one in asked}):
        before = turn(next(one for one in asked if one.article != article))
        with library_without(data / "squad", article) as library:
            lacking = Finder(remembering(library))
            for one in (one for one in asked if one.article == article):
                absent.append(log.measure(f"absent: {one.id}", partial(is_declined, lacking, one.text)))
                changed.append(log.measure(f"absent later: {one.id}", partial(is_declined, lacking, one.text, before)))
    print(f"Declined, with the article absent: {share(absent)}")
    print(f"  after a turn about another article: {share(changed)}")
    print(f"Declined, with the article present: {share(present)}")
    foreign = [
        log.measure(f"{folder.name}: {one.id}", partial(is_declined, finder, one.text))
        for folder in sorted(data.glob("xquad-*"))
        if folder.name != "xquad-en"
        for one in squad_part(read_questions(folder), asked)[: count // 2]
    ]
    print(f"Declined, when asked in another language: {share(foreign)}")


def squad_part(questions: list[Question], like: list[Question]) -> list[Question]:
    articles = {one.article for one in like}
    return sorted((one for one in questions if one.article in articles), key=lambda one: one.id[::-1])


def with_a_pronoun(question: Question) -> str:
    """The question with "it" for its article's name, or for the last word of that name if it is a proper one."""
    name = question.article.replace("_", " ")
    last = name.split()[-1]
    pattern = rf"\b(?:the )?(?:{name}{f'|{last}' * last.istitle()})('s)?(?!\w)"
    return re.sub(pattern, lambda match: "its" if match[1] else "it", question.text, flags=re.IGNORECASE)


def follow_ups(data: Path, part: Part, count: int, log: ResultsLog) -> None:
    named = [one for one in squad_questions(data / "squad", part) if with_a_pronoun(one) != one.text]
    finder = Finder(remembering(corpus_library(data / "squad")))
    outcomes: dict[str, list[bool]] = {}
    for one in named[:count]:
        same = next(
            other for other in reversed(named) if other.article == one.article and other.relevant != one.relevant
        )
        elsewhere = next(other for other in reversed(named) if other.article != one.article)
        for way, wording, history in (
            ("as written", one.text, []),
            ("as written, after a turn about another article", one.text, turn(elsewhere)),
            ("with a pronoun, alone", with_a_pronoun(one), []),
            ("with a pronoun, after a turn about its article", with_a_pronoun(one), turn(same)),
        ):
            outcome = log.measure(f"{way}: {one.id}", partial(is_first, finder, one, wording, history))
            outcomes.setdefault(way, []).append(outcome)
    for way, firsts in outcomes.items():
        print(f"Gold paragraph first, {way}: {share(firsts)}")


def both_searches(finder: Finder, question: Question) -> list[int]:
    """Whether each finds every supporting paragraph, and how many passages each had. Declining finds nothing."""
    first = finder.find(question.text, ())
    found = [hit.id for step in deep.search(finder, first, None, Event()) for hit in step.found]
    once = [hit.id for hit in first.hits[: len(found)]]
    is_declined = finder.is_unrelated(first, deep=True)
    return [not is_declined and set(question.relevant) <= set(found), set(question.relevant) <= set(once), len(found)]


def deep_search(data: Path, part: Part, count: int, log: ResultsLog) -> None:
    for name in ("hotpotqa", "musique"):
        finder = Finder(remembering(corpus_library(data / name)))
        asked = read_questions(data / name)[part == "report" :: 2][:count]
        rows = [log.measure(f"{name}: {one.id}", partial(both_searches, finder, one)) for one in asked]
        gains = [row[0] - row[1] for row in rows]
        print(f"{name}, all supporting paragraphs among {mean(row[2] for row in rows):.1f} passages")
        print(f"  deep {share([row[0] for row in rows])}; one reranked search {share([row[1] for row in rows])}")
        print(f"  gain: {gain(gains)}")


MEASURES = {"declining": (declining, 300), "follow-ups": (follow_ups, 50), "deep": (deep_search, 50)}


def main() -> None:
    parser = command_line(__doc__, quick="ten questions", questions=10)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=("tuning", "report"), default="report")
    parser.add_argument("--only", choices=MEASURES)
    parser.add_argument("--questions", type=int, help="for each measure")
    arguments = parser.parse_args()
    log = ResultsLog(f"answers_finding_{arguments.part}", arguments.fresh)
    for name, (measure, count) in MEASURES.items():
        if arguments.only in (None, name):
            measure(arguments.data, arguments.part, arguments.questions or count, log)


if __name__ == "__main__":
    main()
