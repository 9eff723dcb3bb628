"""How often answers are right: `Chat` against a plain pipeline, on the same engine and weights.

python -m benchmarks.answers_accuracy SQUAD_FOLDER [--quick]
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.answers_data import Question, corpus_library, squad_questions
from benchmarks.results_log import ResultsLog
from edge_rag import Library, Model

MAX_TOKENS = 128
PLAIN_HITS = 5
PLAIN_PROMPT = "Answer the question using the context.\n\nContext:\n{context}\n\nQuestion: {question}"

Result = dict[str, Any]


def plain(library: Library, model: Model, question: Question) -> Result:
    hits = library.search(question.text, PLAIN_HITS, mode="vector")
    reply = model.generate(PLAIN_PROMPT.format(context="\n\n".join(hit.text for hit in hits), question=question.text))
    return {
        "text": reply.text,
        "prompt_tokens": reply.stats.prompt_tokens,
        "generated_tokens": reply.stats.generated_tokens,
        "read": [hit.id for hit in hits],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--part", choices=("tuning", "report"), default="report")
    parser.add_argument("--questions", type=int, default=150)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    log = ResultsLog("answers_accuracy")
    asked = squad_questions(arguments.data, arguments.part)[arguments.start : arguments.questions]
    model = Model(arguments.model, threads=arguments.threads, max_tokens=MAX_TOKENS, context=2048)
    with corpus_library(arguments.data) as library, model:
        for question in asked:
            log.measure(f"plain, {arguments.model}: {question.id}", partial(plain, library, model, question))


if __name__ == "__main__":
    main()
