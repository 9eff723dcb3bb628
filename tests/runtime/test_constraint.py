"""Constrained output, on models that talk nonsense: only the grammar can make it right."""

import json
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Model
from edge_rag.runtime import Grammar, InputFault, Message, Prompt
from edge_rag.runtime.constraint import Constraints
from edge_rag.runtime.generation import Generator
from edge_rag.runtime.options import Sampling
from tests.conformance.test_head import exact_head
from tests.runtime.test_generation import ToyEngine
from tests.runtime.test_session import WHY, dictate, result
from tests.support.vocabularies import TEXTS, real_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "tenant": {"type": "string", "maxLength": 6},
        "notice": {"enum": ["three months", "two weeks", "図書館"]},
        "rent": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    },
    "required": ["tenant", "notice", "rent"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["native", "llama"])
def session(request, random_model):
    if request.param == "llama":
        pytest.importorskip("llama_cpp")
    with Model(random_model, engine=request.param, threads=1, kv_store=False) as model:
        yield model.session


@pytest.mark.parametrize("seed", range(6))
def test_a_reply_fits_its_schema(session, seed):
    reply = result(session, grammar=Grammar.json(SCHEMA), temperature=2, top_k=40 * (seed % 2), seed=seed)
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert reply.stop_reason == "stop"


def test_a_safetensors_model_fills_a_schema(real_model):
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False}
    asked = Prompt([Message("user", "What is the capital of France? Reply in JSON.")])
    reply = result(real_model.session, asked, grammar=Grammar.json({"type": "object", **schema}), max_tokens=20)
    assert json.loads(reply.text) == {"city": "Paris"}


def test_forced_tokens_share_a_pass_and_a_finished_grammar_needs_none(session):
    tokenizer, engine = session.loaded.tokenizer, ToyEngine(lambda text: 0, batch=64, noise=1)
    grammar = Grammar('start: "The tenant may end the lease:" /[01]/ " by giving three months of notice:" /[01]/ "."')
    run = Generator(engine, tokenizer).generate([5], constraint=Constraints(tokenizer).compile(grammar))
    assert re.fullmatch(r"The tenant may end the lease:[01] by giving three months of notice:[01]\.", "".join(run))
    assert len(engine.calls) == 2 and run.stop_reason == "stop"


@given(seed=st.integers(0, 1000))
def test_speculation_changes_nothing(session, seed):
    tokenizer, texts = session.loaded.tokenizer, []
    grammar, cycle = Grammar('start: (/[a-z ]{3,12}/ "; and then ")+'), tokenizer.encode(" the lease; and the rent 1")
    for speculate in True, False:
        engine = ToyEngine(lambda text: cycle[len(text) % len(cycle)], batch=64, noise=2)
        engine.streams, constraint = True, session._constraints.compile(grammar)
        sampling = Sampling(temperature=1, seed=seed)
        run = Generator(engine, tokenizer).generate(cycle * 3, 40, sampling, speculate, constraint=constraint)
        texts.append("".join(run))
        assert bool(run.stats.drafted_tokens) <= speculate
    assert texts[0] == texts[1]


def test_the_compressed_head_chooses_as_the_exact_one_among_unlikely_tokens(random_model):
    grammar, options = Grammar("start: /[0-9]{100}/"), {"head": "arc", "threads": 1, "kv_store": False}
    with Model(random_model, speculate=False, **options) as model:
        session, exact, states = model.session, exact_head(model), []
        session.loaded.engine.backend.observer = lambda some: states.extend(some.copy())
        digits = [session.loaded.tokenizer.encode(digit)[0] for digit in "0123456789"]
        text = result(session, grammar=grammar).text
    assert text == "".join(map(str, (np.array(states[-100:]) @ exact[digits].T).argmax(axis=1)))
    with Model(random_model, **options) as model:
        assert result(model.session, grammar=grammar).text == text


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe"])
def test_any_forced_text_is_spelt_exactly(name):
    tokenizer = real_tokenizer(name)
    constraints = Constraints(tokenizer)

    @given(text=TEXTS.filter(bool))
    def check(text):
        constraint = constraints.compile(Grammar(f"start: {json.dumps(text, ensure_ascii=False)}"))
        tokens = []
        while not constraint.is_complete:
            for token in constraint.forced() or [int(constraint.allowed()[-1])]:
                constraint.advance(token)
                tokens.append(token)
        assert b"".join(map(tokenizer.piece, tokens)).decode() == text

    check()


@pytest.mark.parametrize("thought", ["Hm.</think>", "Hm."])
def test_the_grammar_waits_for_the_reasoning(random_model, thought):
    with Model(random_model, think=True, threads=1, kv_store=False) as model:
        session = dictate(model.session, f"<think>\n{thought}")
        reply = result(session, grammar=Grammar('start: "yes" | "no"'))
    assert reply.reasoning == "Hm." and reply.text in ("yes", "no")


@pytest.mark.parametrize(
    "grammar", [Grammar("start: missing"), Grammar.json({"type": "colour"}), Grammar.json({"$ref": "other.json"})]
)
def test_a_bad_grammar_is_refused_before_any_work(session, grammar):
    with pytest.raises(InputFault, match=r"cannot be used: .* Correct or simplify it"):
        session.run(WHY, grammar=grammar)


def test_an_opening_is_continued_and_scored_as_the_same_raw_text(session):
    opened = Prompt(WHY.messages, opening="The tenant", think=True)
    raw = Prompt("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nThe tenant")
    assert session.prompter.encode(opened) == session.prompter.encode(raw)
    assert result(session, opened, max_tokens=6).text == result(session, raw, max_tokens=6).text
    assert session.score(opened, [" may", " is due"]) == pytest.approx(session.score(raw, [" may", " is due"]), 1e-2)
