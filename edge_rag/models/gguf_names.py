"""What the names of a repository's GGUF files say: which are models, their quantizations, and their parts."""

import re
from collections.abc import Collection

# Taken in this order where a repository has several and the user named none.
_PREFERRED = (
    *("Q4_K_M", "Q4_0", "Q4_K_S", "Q4_K_XL", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32"),
)
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_QUANTIZATION = re.compile(r"(?<![A-Z\d])((?:UD-)?(?:[IT]?Q\d\w*|(?:MX|NV)FP\d\w*|B?FP?(?:16|32)))(?=$|[-./])")
_PROJECTOR_OR_DRAFT = re.compile(r"mmproj|(^|/)mtp[-_./]|(?<![a-z\d])(eagle3|dflash|dspark)(?![a-z\d])")
# These mark a draft beside its model, but also a whole model that has a draft layer, in a repository of its own.
_PERHAPS_DRAFT = re.compile(r"(?<![a-z\d])(mtp|draft|assistant)(?![a-z\d])")


def models(names: Collection[str]) -> list[str]:
    """The first file of each whole model, without the vision projectors, drafts and importance matrices."""
    whole = [name for name in sorted(names, key=lambda name: (len(name), name)) if _starts_model(name, names)]
    return [name for name in whole if not _PERHAPS_DRAFT.search(name.lower())] or whole


def choose(names: Collection[str], tag: str) -> list[str]:
    """Every part of the model that `tag` names, by its quantization or its file. Nothing if `names` lacks one."""
    for name in names:
        if tag.upper() in (name.upper(), name.upper().rpartition("/")[2]) and _starts_model(parts(name)[0], names):
            return parts(name)
    offered = {name: label(name) for name in models(names)}
    for wanted in (tag.upper(),) if tag else _PREFERRED:
        for spelling in (wanted, f"UD-{wanted}"):
            for name, quantization in offered.items():
                if quantization == spelling:
                    return parts(name)
    # Any run of the name's words will do, if only one model has it.
    words = re.compile(rf"(^|[-./_]){re.escape(tag)}[-./]", re.IGNORECASE)
    matching = [name for name in offered if not tag or words.search(name)]
    return parts(matching[0]) if len(matching) == 1 else []


def label(name: str) -> str:
    """The last quantization in a file's path, as Q4_0 in gemma-4-E4B_q4_0-it.gguf. With none, the path itself."""
    found = _QUANTIZATION.findall(_SPLIT.sub(".gguf", name).upper())
    return re.sub(r"^(B?F)P", r"\1", found[-1]) if found else name.upper()


def parts(name: str) -> list[str]:
    """The file itself, or all the files of a split model of which it is one."""
    if (split := _SPLIT.search(name)) and int(split[1]):
        return [f"{name[: split.start()]}-{n:05}-of-{split[1]}.gguf" for n in range(1, int(split[1]) + 1)]
    return [name]


def _starts_model(name: str, names: Collection[str]) -> bool:
    lower = name.lower()
    # A model that was quantized with an importance matrix may say so in its name too.
    is_matrix = "imatrix" in lower and not re.match(r"(UD-)?I?Q[1-6]", label(name))
    if not lower.endswith(".gguf") or is_matrix or _PROJECTOR_OR_DRAFT.search(lower):
        return False
    return parts(name)[0] == name and all(part in names for part in parts(name))
