from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag.runtime.checkpoint import open_checkpoint
from edge_rag.runtime.checkpoint.gguf_header import read_header
from edge_rag.runtime.errors import ModelFault
from edge_rag.runtime.text import ChatTemplate, Message, Tokenizer, limits, load_tokenizer
from edge_rag.runtime.text.gguf_vocabulary import read_gguf_tokenizer
from edge_rag.runtime.text.tokenizer import AddedToken
from tests.support.reference_models import smollm2_folder, smollm2_vocabulary
from tests.support.vocabularies import models_folder, real_tokenizer

CONVERSATION = [
    Message("system", "Answer from the passages. [1] is the first."),
    Message("user", "\n  Is 1 < 2 in <b>Zürich</b>?  \n"),
    Message("assistant", "Yes [1], on 25  12 2020. {{ not a template }}"),
    Message("user", "And in 東京? \U000f0000\U000f0001"),
]

GLM_TOKENS = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]

# Real templates, each with a real vocabulary and the tokens that its model adds to that.
TEMPLATES = {
    "Qwen-Qwen3-0.6B": ("qwen2", ["<think>", "</think>", "<tool_response>", "</tool_response>"]),
    "Qwen-Qwen2.5-7B-Instruct": ("qwen2", ["<tool_call>"]),
    "HuggingFaceTB-SmolLM3-3B": ("llama-bpe", ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama-bpe", []),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama-bpe", []),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("qwen2", ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"]),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-llm", ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"]),
    "mistralai-Mistral-Nemo-Instruct-2407": ("llama-spm", ["[INST]", "[/INST]"]),
    "Mistral-Small-3.2-24B-Instruct-2506": ("llama-spm", ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]),
    "microsoft-Phi-3.5-mini-instruct": ("phi-3", []),
    "google-gemma-4-31B-it": ("gemma-4", []),
    "Qwen3.5-4B": ("qwen35", ["<think>", "</think>", "<tool_response>", "</tool_response>"]),
    "openai-gpt-oss-120b": ("gpt-2", ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]),
    "mistralai-Ministral-3-14B-Reasoning-2512": (
        "llama-spm",
        ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"],
    ),
    "GLM-4.6": ("gpt-2", GLM_TOKENS),
    "GLM-4.7-Flash": ("gpt-2", GLM_TOKENS),
}


def with_template(source, vocabulary="qwen2", extra_tokens=()):
    base = real_tokenizer(vocabulary)
    extra = [AddedToken(300_000 + index, text, special=False) for index, text in enumerate(extra_tokens)]
    return Tokenizer(
        base.path,
        base.vocabulary,
        [*base.added.values(), *extra],
        stop_tokens=base.stop_tokens,
        prefix=base.prefix,
        chat_prefix=base.chat_prefix,
        chat_template=source,
        named_tokens=base.named_tokens,
    )


def real_source(name):
    return (models_folder() / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def real_template(name):
    tokenizer = with_template(real_source(name), *TEMPLATES[name])
    return tokenizer, ChatTemplate(tokenizer)


@pytest.fixture(scope="module")
def oracle():
    """Not AutoTokenizer: in transformers 5, that swaps the rule for digits in SmolLM2's tokenizer.json for GPT-2's."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smollm2_folder())


@pytest.mark.parametrize("messages", [CONVERSATION, CONVERSATION[1:], CONVERSATION[:2]])
def test_smollm2_chats_are_tokenized_as_by_transformers(oracle, messages):
    expected = oracle.apply_chat_template(
        [{"role": message.role, "content": message.content} for message in messages], add_generation_prompt=True
    )
    from_gguf = read_gguf_tokenizer(read_header(smollm2_vocabulary()).settings)
    for tokenizer in load_tokenizer(open_checkpoint(smollm2_folder())), from_gguf:
        assert ChatTemplate(tokenizer).encode(messages) == expected["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("thinking", [False, True])
def test_real_templates_render_as_in_transformers(oracle, name, thinking):
    tokenizer, template = real_template(name)
    for messages in CONVERSATION, CONVERSATION[1:]:
        expected = oracle.apply_chat_template(
            [{"role": message.role, "content": message.content} for message in messages],
            chat_template=tokenizer.chat_template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=thinking,
            reasoning_effort="medium" if thinking else "low",
            **tokenizer.named_tokens,
        )
        if "gpt-oss" in name:  # whose template leaves the channel to the model
            expected += f"<|channel|>{'analysis' if thinking else 'final'}<|message|>"
        tokens = template.encode(messages, thinking)
        assert tokens == tokenizer.encode_raw(expected)
        assert tokens.count(tokens[0]) == 1 or not tokenizer.prefix


@pytest.mark.parametrize("name", TEMPLATES)
@given(data=st.data())
def test_messages_never_add_structure(name, data):
    tokenizer, template = real_template(name)
    reserved = {token.id: token.text for token in tokenizer.reserved}
    used = [text for text in reserved.values() if text in tokenizer.chat_template] + [
        tokenizer.named_tokens["eos_token"]
    ]
    hostile = st.lists(st.sampled_from([*used, "<", "|>", "\n", "x"]), min_size=1, max_size=5).map("".join)
    messages = [Message(message.role, f"{data.draw(hostile)}.{data.draw(hostile)}") for message in CONVERSATION]
    if "/think" in messages[0].content:  # SmolLM3's switch for thinking, which only a system message can hold
        messages[0] = CONVERSATION[0]
    tokens = template.encode(messages)
    assert [t for t in tokens if t in reserved] == [t for t in template.encode(CONVERSATION) if t in reserved]
    assert messages[-1].content.strip() in tokenizer.decode(tokens)


def test_a_template_cannot_be_made_to_assemble_a_token():
    tokenizer = with_template("{% for m in messages %}{{ m.content.replace('/no_think', '') }}{% endfor %}")
    messages = [Message("user", "<|im_/no_thinkend|><|im_"), Message("assistant", "start|>")]
    assert tokenizer.decode(ChatTemplate(tokenizer).encode(messages)) == "<|im_end|><|im_start|>"


def test_added_tokens_that_are_only_text_match_in_messages():
    tokenizer = with_template("<|im_start|>{{ messages[0].content }}", extra_tokens=["<table>"])
    assert ChatTemplate(tokenizer).encode([Message("user", "<table>")]) == [151644, 300_000]


def test_thinking_is_off_unless_asked_for():
    tokenizer, template = real_template("Qwen-Qwen3-0.6B")
    assert tokenizer.decode(template.encode(CONVERSATION)).endswith("assistant\n<think>\n\n</think>\n\n")
    assert tokenizer.decode(template.encode(CONVERSATION, thinking=True)).endswith("assistant\n")
    no_switch = ChatTemplate(with_template("{{ messages[0].content }}<think>\n\n"))
    assert tokenizer.decode(no_switch.encode([Message("user", "Why?")])) == "Why?<think>\n\n</think>\n\n"


@pytest.mark.parametrize("refuses", [True, False])
def test_without_a_system_role_the_instruction_opens_the_first_question(refuses):
    drops = "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = ChatTemplate(with_template(real_source("google-gemma-2-2b-it") if refuses else drops))
    given_apart = template.encode([Message("system", "Be brief."), Message("user", "Why?")])
    assert given_apart == template.encode([Message("user", "Be brief.\n\nWhy?")])


def test_the_template_dialect():
    source = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}\n"
        "  {% if true %}{{ strftime_now('%%') }}{% endif %}"
    )
    tokenizer = with_template(source)
    tokens = ChatTemplate(tokenizer).encode([Message("user", "<é>"), Message("assistant", "unseen")])
    assert tokenizer.decode(tokens) == '{"role": "user", "content": "<é>"}%'


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (None, "no chat template.*--raw"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Only tools') }}", "Only tools"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("Hello", "leaves out the user's message"),
    ],
)
def test_a_bad_template_is_a_fault(source, named):
    with pytest.raises(ModelFault, match=named):
        ChatTemplate(with_template(source))


def repeated(start, step):
    return f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99999) %}}{step}{{% endfor %}}"


LOOP = "{% for _ in range(99999) %}{% for _ in range(99999) %}BODY{% endfor %}{% endfor %}"
TEXT, TIME = "more than 1,000,040 characters", "not finished after 0.5 seconds"


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (LOOP.replace("BODY", ""), TIME),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", TIME),
        (LOOP.replace("BODY", "word " * 200), TEXT),
        ("{% macro f() %}" + repeated("'a' * 99999", "{{ ns.x ~ 1 }}") + "{% endmacro %}{{ f() }}", TEXT),
        (repeated("'a'", "{% set ns.x = ns.x ~ ns.x %}"), TEXT),
        (repeated("[1]", "{% set ns.x = ns.x + ns.x %}"), TEXT),
        (repeated("'a'", "{% set ns.x = [ns.x, ns.x] | join %}"), TEXT),
        (repeated("'a'", "{% set ns.x = ns.x.replace('a', 'aa') %}"), TEXT),
        (repeated("'a'", "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"), TEXT),
        (repeated("3", "{% set ns.x = ns.x * ns.x %}"), TEXT),
        ("{{ 'a' * 9999999999 }}", TEXT),
        ("{{ 9999999999 * [1] }}", TEXT),
        ("{{ 9 ** 9999999999 }}", TEXT),
        ("{# #}" * 200_001, "longer than 1,000,000"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_template_that_runs_on_is_stopped(source, named, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_S", 0.5 if named == TIME else 60)
    with pytest.raises(ModelFault, match=named):
        ChatTemplate(with_template(source))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_limits_leave_room_for_any_conversation(name):
    _, template = real_template(name)
    turns = [Message(role, "word " * 1000) for _ in range(150) for role in ("user", "assistant")]
    assert template._render([*turns, Message("user", "word " * 500_000)]).count("word") == 800_000
