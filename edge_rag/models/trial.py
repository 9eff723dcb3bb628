"""A few easy questions, which a model must answer before it becomes the default.

Any sound model of the list answers them from their notes. One with damaged weights, or whose family, template or stop
tokens are run wrongly, does not.
"""

from contextlib import closing

from edge_rag import runtime
from edge_rag.runtime import (
    DeviceFull,
    Host,
    Message,
    ModelFault,
    ModelFiles,
    Options,
    Progress,
    Prompt,
    Session,
    Unavailable,
    Unsupported,
    counter,
)
from edge_rag.streams import finished

_INSTRUCTION = "Answer the question from the note, in one short sentence."
# A note, a question, and a word that its answer has.
QUESTIONS = (
    ("The shop opens at seven. The bakery belongs to Clara Jensen.", "Who owns the bakery?", "jensen"),
    ("The museum is closed on Tuesdays. Tickets are free.", "On which day is the museum closed?", "tuesday"),
    ("The mill is very old. Its flour is sold in Norway.", "Where is the flour sold?", "norway"),
    ("Sam drives a yellow van. He works at night.", "What colour is the van?", "yellow"),
)
_MISSES_ALLOWED = 1  # the smallest models slip now and then, and differently on each kind of CPU


def failure(files: ModelFiles, options: Options, host: Host) -> str | None:
    """Prepare the model and try it. Gives "" if it passes, and None if it cannot run with these options."""

    def without_notices(event: Progress) -> None:  # the load that follows gives them
        if options.progress and event.stage != "notice":
            options.progress(event)

    plain = Options(
        **{name: getattr(options, name) for name in ("quantize", "kv_type", "head", "device", "memory", "gpu_memory")},
        threads=options.threads,
        pack=options.pack,
        engine="native",
        context=512,
        max_tokens=48,
        kv_store=False,
        progress=without_notices,
    )
    try:
        with closing(runtime.load_model(runtime.open_model(files, None, plain, host))) as session:
            misses = _misses(session)
    except (Unavailable, Unsupported, DeviceFull):
        return None
    except ModelFault as fault:
        return str(fault)
    return misses[0] if len(misses) > _MISSES_ALLOWED else ""


def _misses(session: Session) -> list[str]:
    report, misses = counter(session.options.progress, "prepare", f"Trying {session.name} (once)", "questions"), []
    for number, (note, question, word) in enumerate(QUESTIONS):
        report(number, len(QUESTIONS))
        prompt = Prompt([Message("system", _INSTRUCTION), Message("user", f"Note: {note}\n\nQuestion: {question}")])
        reply = finished(session.run(prompt, progress=lambda event: None))
        # To repeat the prompt, or to go on without end, is not to answer.
        if word not in reply.text.lower() or question in reply.text or reply.stop_reason != "stop":
            misses.append(f"Asked {question!r} about a short note, it wrote {reply.text[:60]!r}.")
        if len(misses) > _MISSES_ALLOWED:
            break
    report(len(QUESTIONS), len(QUESTIONS))
    return misses
