"""How often the evidence is among an answer's sources, and with --model, how often the answer is right.

    python -m benchmarks.real DATA_FOLDER [--only SET...] [--model MODEL] [--quick]

Each set is a folder with `docs/` and `questions.jsonl`, and gets a library of its own. The plain pipeline takes the
top five vector hits. Give --label when the code changes: results are saved under it, and the reranker's are shared.
"""

from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.answers.accuracy import MAX_TOKENS, PLAIN_HITS
from benchmarks.answers.data import remembering
from benchmarks.harness import FOLDER, ResultsLog, command_line, share
from benchmarks.real.scoring import Question, read_questions
from edge_rag import Chat, Library, Model
from edge_rag.answering import excerpts
from edge_rag.answering.finder import Finder


def finding(library: Library, question: Question) -> dict[str, bool]:
    """A question that is declined has no sources."""
    finder = Finder(library)
    found = finder.find(question.question, question.turns)
    chosen = excerpts.choose(found.hits, partial(finder.relevances, found.query)) if found.answerable else []
    plain = library.search(question.question, PLAIN_HITS, mode="vector") if question.files else []
    return {
        "found": any(question.is_evidence(excerpt.hit) for excerpt in chosen),
        "plain": any(map(question.is_evidence, plain)),
        "declined": not found.answerable,
    }


def answering(library: Library, model: Model, question: Question) -> dict[str, Any]:
    answer = Chat(library, model, history=question.turns).ask(question.question)
    return {"text": answer.text, "declined": answer.declined, "tokens": answer.stats.prompt_tokens}


def main() -> None:
    parser = command_line(__doc__, quick="five questions of each set", questions=5)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--part", choices=("tuning", "report", "all"), default="report")
    parser.add_argument("--model", help="answer too")
    parser.add_argument("--questions", type=int, help="the most of each set")
    parser.add_argument("--label", default="current")
    arguments = parser.parse_args()
    log = ResultsLog(f"real_{arguments.label}", arguments.fresh)
    # A head that is fitted along the way would differ between runs.
    model = cache(partial(Model, arguments.model, max_tokens=MAX_TOKENS, head="dense", kv_store=False))

    for name in arguments.only or sorted(path.parent.name for path in arguments.data.glob("*/questions.jsonl")):
        asked = [one for one in read_questions(arguments.data / name) if arguments.part in ("all", one.part)]
        asked = asked[: arguments.questions]
        with remembering(Library(FOLDER / "real" / f"{name}.db")) as library:
            library.ingest(arguments.data / name / "docs")
            rows = [(one, log.measure(f"{name}: {one.id}", partial(finding, library, one))) for one in asked]
            answerable = [row for one, row in rows if one.files]
            print(name)
            for label, key in (
                ("evidence found", "found"),
                ("by the plain pipeline", "plain"),
                ("declined", "declined"),
            ):
                print(f"  {label}: {share([row[key] for row in answerable])}")
            print(f"  unanswerable ones declined: {share([row['declined'] for one, row in rows if not one.files])}")
            if arguments.model:
                answered = [
                    (
                        one,
                        log.measure(f"{name}, {arguments.model}: {one.id}", partial(answering, library, model(), one)),
                    )
                    for one in asked
                    if one.answers is not None
                ]
                print(f"  right: {share([one.is_right(row['text'], row['declined']) for one, row in answered])}")
                print(f"  prompt tokens: {mean([row['tokens'] for _, row in answered if row['tokens']] or [0]):.0f}")


if __name__ == "__main__":
    main()
