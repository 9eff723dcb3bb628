"""How byte-level vocabularies cut text into words before merging, by GGUF's name for the rule."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # each cuts what the one before it left; text between matches is a word too
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    wants_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"

# DeepSeek-V2's letters are the cased ones, less some scripts and late additions to Unicode.
_LEFT_OUT = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab6f"
_LEFT_OUT += "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
_CASED = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]"
_MARKS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_IDEOGRAPHS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _gpt4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "gpt-2 mpt olmo": Splitter((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": Splitter((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Splitter((_gpt4(r"\p{N}{1,3}"),), whole_words=True, wants_bos=True),
    "smaug-bpe dbrx chatglm-bpe": Splitter((_gpt4(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen megrez": Splitter((_gpt4(r"\p{N}"),)),
    "qwen35": Splitter((_gpt4(r"\p{N}", letters=r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitter((_by_case(r"\p{N}"),), whole_words=True, wants_bos=True),
    "gpt-4o": Splitter((_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    "glm4 glm5": Splitter((_gpt4(r"\p{N}{1,3}"),), whole_words=True),
    "deepseek-coder": Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, r"\p{N}")),
    "deepseek-llm": Splitter((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_MARKS}+", r"\s+$", _IDEOGRAPHS, r"\p{N}+")),
    "deepseek-v3": Splitter((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3)),
}
SPLITTERS = {name: splitter for names, splitter in _FAMILIES.items() for name in names.split()}
