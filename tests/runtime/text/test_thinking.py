"""Each family's reasoning is set apart, with its real template, on a small random model whose words are dictated."""

import threading

import pytest

from edge_rag import Model
from edge_rag.runtime import Grammar, Message, Prompt
from edge_rag.streams import Stream
from tests.runtime.text.test_chat_template import TEMPLATES, real_source
from tests.support import small_gguf

GEMMA, GPT_OSS, MINISTRAL = "google-gemma-4-31B-it", "openai-gpt-oss-120b", "mistralai-Ministral-3-14B-Reasoning-2512"
GEMMA_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
WHY = Prompt([Message("user", "Why?")])


def speaking(tmp_path, name, script, **metadata):
    """The tokens of the template are special, and so have no text of their own. It gives the model's words too."""
    settings = small_gguf.settings(1024)
    tokens, types = settings["tokenizer.ggml.tokens"], settings["tokenizer.ggml.token_type"]
    for index, text in enumerate((text for text in TEMPLATES[name][1] or GEMMA_TOKENS if text not in tokens), 620):
        tokens[index], types[index] = text, 3
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    path = small_gguf.write_small_qwen3(
        tmp_path / "m.gguf", metadata=settings | metadata | {"tokenizer.chat_template": real_source(name)}
    )
    model = Model(path, threads=1, device="cpu", head="dense", with_library=False, speculate=False)
    session, extend = model.session, model.session.loaded.engine.extend
    wanted = session.loaded.tokenizer.encode_markup(script, {})

    def dictated(tokens, logits=1, watch=None):
        rows = extend(tokens, logits, watch)
        said = len(session.loaded.engine.tokens) - session._running.stats.prompt_tokens
        rows[:, wanted[min(max(said, 0), len(wanted) - 1)]] += 1000
        return rows

    session.loaded.engine.extend = dictated
    return model


def reply(model, prompt=WHY, **how):
    with model:
        return Stream(model.session.run(prompt, **{"max_tokens": 40} | how), threading.Event()).result()


@pytest.mark.parametrize(
    ("name", "think", "script"),
    [
        (GEMMA, True, "<|channel>thought\nHmm.\n<channel|>It is due.<turn|>"),
        (GEMMA, False, "It is due.<turn|>"),
        (GPT_OSS, True, "Hmm.<|end|><|start|>assistant<|channel|>final<|message|>It is due.<|return|>"),
        (GPT_OSS, False, "It is due.<|return|>"),
        (GPT_OSS, False, "It is due.<|end|>"),
        (MINISTRAL, True, "[THINK]Hmm.[/THINK]It is due.<|im_end|>"),
        ("Qwen3.5-4B", True, "Hmm.\n</think>\n\nIt is due.<|im_end|>"),
        ("Qwen3.5-4B", False, "It is due.<|im_end|>"),
        ("GLM-4.6", True, "\n<think>Hmm.</think>\nIt is due.<|im_end|>"),
        ("GLM-4.7-Flash", True, "Hmm.</think>It is due.<|im_end|>"),
        ("GLM-4.7-Flash", False, "It is due.<|im_end|>"),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(tmp_path, name, think, script):
    told = []
    found = reply(speaking(tmp_path, name, script), Prompt(WHY.messages, think=think), on_reasoning=told.append)
    assert "".join(told) == found.reasoning
    assert (found.reasoning, found.text, found.stop_reason) == ("Hmm." * think, "It is due.", "stop")


@pytest.mark.parametrize("name", [GEMMA, GPT_OSS, MINISTRAL])
def test_an_endless_thought_is_closed_with_the_models_own_mark_before_a_constrained_answer(tmp_path, name):
    model = speaking(tmp_path, name, small_gguf.TRAINING_TEXT)
    found = reply(model, Prompt(WHY.messages, think=True), grammar=Grammar('start: "Yes"'))
    assert small_gguf.TRAINING_TEXT.startswith(found.reasoning) and found.reasoning
    assert (found.text, found.stop_reason) == ("Yes", "stop")


def test_the_end_of_a_message_does_not_end_raw_text_in_gpt_oss(tmp_path):
    assert reply(speaking(tmp_path, GPT_OSS, "Hmm.<|end|>Due.<|return|>"), Prompt("Why?")).text == "Hmm.<|end|>Due."


def test_a_question_that_ends_in_the_opening_mark_opens_no_thought(tmp_path):
    found = reply(speaking(tmp_path, MINISTRAL, "A tag.<|im_end|>"), Prompt([Message("user", "What is [THINK]")]))
    assert (found.reasoning, found.text) == ("", "A tag.")


def test_a_token_that_the_file_suppresses_is_never_drawn(tmp_path):
    assert reply(speaking(tmp_path, GEMMA, "<turn|>", suppress_tokens=[621]), max_tokens=3).stop_reason == "length"
