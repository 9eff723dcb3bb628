"""GGUF files from Ollama's own converter, as llama.cpp's would have written them.

They hold a model's vision too, give some settings and tensors other names, leave out what Ollama's code knows, and may
have no chat template.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from edge_rag.runtime.checkpoint.gguf_header import StringArray
from edge_rag.runtime.checkpoint.settings import Settings
from edge_rag.runtime.graph import EMBEDDING, Shape

Values = dict[str, Any]

_OTHER_PARTS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # for images, for sound and for drafting
_OWN_KEYS = ("add_padding_token", "eos_token_ids", "v_head_reordered", "rope.local.freq_base", "rope.scaling_beta")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    "ssm_dt": "ssm_dt.bias",
    "attn_sinks": "attn_sinks.weight",
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_TOKENS, _TYPES, _PRE = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "pre"))
_TEMPLATE = "tokenizer.chat_template"
_ORDINARY, _CONTROL = 1, 3
_STRETCHED_GEMMAS = (34, 48, 62)  # the layers of those whose rope is slowed eightfold


def standardized(settings: Settings, tensors: dict[str, Shape]) -> tuple[Settings, dict[str, str]]:
    """The settings, and the usual name of each tensor that is for text. Other converters' files stay as they are."""
    text = {name: name for name in tensors if not name.startswith(_OTHER_PARTS)}
    kind = settings.get("general.architecture", str)
    is_ollamas = len(text) < len(tensors) or any(key.endswith(_OWN_KEYS) for key in settings.values)
    if kind == "gptoss":  # its first files had the experts in a form of its own
        is_ollamas = "blk.0.ffn_gate_exps.weight" in text
    if not (is_ollamas and kind in _FAMILIES):
        return settings, text

    prefix, values, own = f"{kind}.", {}, {}
    for key, value in settings.values.items():
        if key.startswith(prefix):
            own[_KEYS.get(key[len(prefix) :], key[len(prefix) :])] = value
        else:
            values[key] = value
    names = _TENSORS | ({"ffn_norm.weight": "post_attention_norm.weight"} if kind == "gptoss" else {})
    text = {name: _renamed(name, names) for name in text}
    template = _FAMILIES[kind](own, values)
    values |= {f"{values['general.architecture']}.{key}": value for key, value in own.items()}
    values[_TEMPLATE] = values.get(_TEMPLATE) or template
    if tensors.get(EMBEDDING):
        _mend_tokens(values, tensors[EMBEDDING][0], template)
    return Settings(settings.path, values), text


def _renamed(name: str, names: dict[str, str]) -> str:
    *layer, inner = name.split(".", 2)
    return ".".join([*layer, names.get(inner, inner)])


def _mend_tokens(values: Values, rows: int, template: str) -> None:
    """Tokens for images may lie beyond the weights, and those that frame a message may pass for text."""
    tokens, types = values.get(_TOKENS), values.get(_TYPES)
    if not (isinstance(tokens, StringArray) and isinstance(types, np.ndarray) and len(types) == len(tokens)):
        return
    if rows < len(tokens):
        values[_TOKENS] = tokens = StringArray(tokens.data[: tokens.starts[rows]], tokens.starts[:rows])
    if isinstance(scores := values.get("tokenizer.ggml.scores"), np.ndarray):
        values["tokenizer.ggml.scores"] = scores[:rows]
    values[_TYPES], source = (types := types[:rows].copy()), template.encode()
    for index, token in enumerate(tokens.to_list()):
        if (
            len(token) > 5
            and token[0] in b"<["
            and token[-1] in b">]"
            and token in source
            and types[index] == _ORDINARY
        ):
            types[index] = _CONTROL


def _turns(start: str, end: str, assistant: str) -> str:
    role = f"('{assistant}' if m.role == 'assistant' else m.role)"
    return f"{{{{ '{start}' + {role} + '\\n' + m.content | trim + '{end}\\n' }}}}"


def _gemma3(own: Values, values: Values) -> str:
    usual: Values = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if type(layers := own.get("block_count")) is int and layers in _STRETCHED_GEMMAS:
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    own |= usual | own
    values["tokenizer.ggml.add_space_prefix"] = False
    return (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
        + _turns("<start_of_turn>", "<end_of_turn>", "model")
        + "{% endfor %}{{ '<start_of_turn>model\\n' }}"
    )


def _gemma4(own: Values, values: Values) -> str:
    values["tokenizer.ggml.model"] = "gemma4"
    is_small = "true" if np.any(own.get("embedding_length_per_layer_input")) else "false"  # these open no empty thought
    return (
        "{{ bos_token }}{% set system = messages[0].role == 'system' %}{% if system or enable_thinking %}"
        "{{ '<|turn>system\\n' + '<|think|>\\n' * enable_thinking }}"
        "{{ (messages[0].content | trim) * system + '<turn|>\\n' }}"
        "{% endif %}{% for m in messages[system:] %}" + _turns("<|turn>", "<turn|>", "model") + "{% endfor %}"
        "{{ '<|turn>model\\n' + '<|channel>thought\\n<channel|>' * (not (enable_thinking or " + is_small + ")) }}"
    )


def _qwen35(own: Values, values: Values) -> str:
    if isinstance(heads := own.get("attention.head_count_kv"), np.ndarray):  # a recurrent layer has none
        own["attention.head_count_kv"] = heads.max(initial=0).item()
        own["attention.recurrent_layers"] = heads == 0
    for key in "rope.mrope_interleaved", "rope.mrope_section":
        own.pop(key, None)
    return (
        "{% for m in messages %}" + _turns("<|im_start|>", "<|im_end|>", "assistant") + "{% endfor %}"
        "{{ '<|im_start|>assistant\\n<think>\\n' + '\\n</think>\\n\\n' * (not enable_thinking) }}"
    )


def _gpt_oss(own: Values, values: Values) -> str:
    own |= {"rope.scaling.type": "yarn", "expert_feed_forward_length": own.get("feed_forward_length")} | own
    values |= {"general.architecture": "gpt-oss", _PRE: "gpt-4o"}
    return (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n"
        "Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
        "{% for m in messages %}<|start|>{% if m.role == 'system' %}"
        "developer<|message|># Instructions\n\n{{ m.content + '\\n\\n' }}{% else %}"
        "{{ m.role + '<|channel|>final' * (m.role == 'assistant') }}<|message|>{{ m.content }}{% endif %}<|end|>"
        "{% endfor %}<|start|>assistant{# It reasons in <|channel|>analysis<|message|> #}"
    )


def _ministral(own: Values, values: Values) -> str:
    if isinstance(scale := own.get("rope.scaling.mscale"), float) and scale == 1:
        del own["rope.scaling.mscale"]
    values[_PRE] = "tekken"
    return (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
        "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}"
        "{% endfor %}{# It may reason between [THINK] and [/THINK] #}"
    )


# Each mends the family's own settings and the file's others, and gives a template for messages of plain text.
_FAMILIES: dict[str, Callable[[Values, Values], str]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gptoss": _gpt_oss,
    "mistral3": _ministral,
}
