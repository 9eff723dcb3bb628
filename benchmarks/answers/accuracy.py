"""How often answers are right, and rightly cited: `Chat` against a plain pipeline, on the same engine and weights.

    python -m benchmarks.answers_accuracy SQUAD_FOLDER [--quick]

The plain pipeline puts the top five vector hits in a simple prompt. Both decode greedily, over the whole corpus. An
answer is right if it holds a gold answer; a declined one is wrong. To tune, use `--part tuning` and a smaller model.
"""

import sys
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.answers.data import Question, corpus_library, is_right, remembering, squad_questions
from benchmarks.harness import ResultsLog, command_line, gain, share
from edge_rag import Chat, Generation, Hit, Library, Model
from edge_rag.answering.attribution import attribute

MAX_TOKENS = 128
PLAIN_HITS = 5
PLAIN_PROMPT = "Answer the question using the context.\n\nContext:\n{context}\n\nQuestion: {question}"

Result = dict[str, Any]
Answered = list[tuple[Question, Result]]


def plain(library: Library, model: Model, question: Question) -> Result:
    hits = library.search(question.text, PLAIN_HITS, mode="vector")
    reply = model.generate(PLAIN_PROMPT.format(context="\n\n".join(hit.text for hit in hits), question=question.text))
    return _result(reply, hits)


def ours(library: Library, model: Model, question: Question) -> Result:
    answer = Chat(library, model).ask(question.text)
    return _result(answer, list(answer.sources)) | {
        "declined": answer.declined,
        "sources": [*map(asdict, answer.sources)],
    }


PIPELINES = {"plain": plain, "ours": ours}


def _result(reply: Generation, read: list[Hit]) -> Result:
    counts = {"prompt_tokens": reply.stats.prompt_tokens, "generated_tokens": reply.stats.generated_tokens}
    return {"text": reply.text, **counts, "read": [hit.id for hit in read]}


def cited(question: Question, result: Result) -> str | None:
    """The paragraph cited for the first sentence that holds the gold answer, or if none does, for the first of all."""
    text, sources = result["text"], [Hit(**source) for source in result["sources"]]
    citations = attribute(text, question.text, sources)
    holding = [one for one in citations if question.is_answered_in(text[one.start : one.end])] or citations
    return sources[holding[0].source].id if holding and holding[0].source is not None else None


def report(results: dict[str, Answered]) -> None:
    for name, answered in results.items():
        ran = [result for _, result in answered if not result.get("declined")]
        prompt, answer = (mean(result[count] for result in ran) for count in ("prompt_tokens", "generated_tokens"))
        print(f"{name}: right {share([is_right(*one) for one in answered])}; {len(answered) - len(ran)} declined")
        print(f"  {prompt:.0f} prompt tokens and {answer:.1f} answer tokens, on average, where the model ran")
    if results.keys() == PIPELINES.keys():
        gains = [
            is_right(*one) - is_right(*other) for one, other in zip(results["ours"], results["plain"], strict=True)
        ]
        print(f"Gain: {gain(gains)}")
    answered = [(question, result) for question, result in results.get("ours", ()) if not result["declined"]]
    right = [(question, cited(question, result)) for question, result in answered if is_right(question, result)]
    wrong = [cited(question, result) for question, result in answered if not is_right(question, result)]
    print(f"A right answer cites the gold paragraph: {share([paragraph in q.relevant for q, paragraph in right])}")
    print(f"Right answers marked unsupported: {share([paragraph is None for _, paragraph in right])}")
    print(f"Wrong answers marked unsupported: {share([paragraph is None for paragraph in wrong])}")


def main() -> None:
    parser = command_line(__doc__, quick="eight questions", questions=8)
    parser.add_argument("data", type=Path, help="a folder with SQuAD as corpus.jsonl.gz and queries.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--part", choices=("tuning", "report"), default="report")
    parser.add_argument("--questions", type=int, default=150)
    parser.add_argument("--start", type=int, default=0, help="skip so many, to share the work between processes")
    parser.add_argument("--only", choices=PIPELINES, help="run one pipeline")
    parser.add_argument("--saved", action="store_true", help="report on the questions that are finished, and run none")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    log = ResultsLog("answers_accuracy", arguments.fresh)
    asked = squad_questions(arguments.data, arguments.part)[arguments.start : arguments.questions]

    @cache
    def opened() -> tuple[Library, Model]:
        # A head that is fitted along the way would not be the same for both pipelines.
        model = Model(
            arguments.model,
            threads=arguments.threads,
            max_tokens=MAX_TOKENS,
            context=2048,
            head="dense",
            kv_store=False,
        )
        return remembering(corpus_library(arguments.data)), model

    def run(name: str, question: Question) -> Result:
        print(f"{name}: {question.text}", file=sys.stderr)
        return PIPELINES[name](*opened(), question)

    results: dict[str, Answered] = {name: [] for name in PIPELINES if arguments.only in (None, name)}
    for question in asked:
        keys = {name: f"{name}, {arguments.model}: {question.id}" for name in results}
        if not arguments.saved or all(key in log.results for key in keys.values()):
            for name, key in keys.items():
                results[name].append((question, log.measure(key, partial(run, name, question))))
    if min(map(len, results.values())) < 2:
        parser.error("fewer than two questions are finished")
    report(results)


if __name__ == "__main__":
    main()
