"""Run by the Python that has airllm: MODEL_FOLDER SHARD_FOLDER PROMPT TOKENS. Prints times and the peak as JSON."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from time import perf_counter


def main(folder: str, shards: str, prompt: str, tokens: str) -> None:
    torch = import_module("torch")
    model = import_module("airllm").AutoModel.from_pretrained(folder, device="cpu", layer_shards_saving_path=shards)
    seconds: list[float] = []
    start = perf_counter()

    def after_token(*_: object, **__: object) -> bool:
        """Every other token finds its weights in the page cache, as it would with the memory to spare."""
        nonlocal start
        seconds.append(perf_counter() - start)
        if len(seconds) % 2:
            for path in Path(shards).rglob("*.safetensors"):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = perf_counter()
        return False

    with torch.inference_mode():
        prompt_ids = model.tokenizer(prompt, return_tensors="pt").input_ids
        ids = model.generate(prompt_ids, max_new_tokens=int(tokens), do_sample=False, stopping_criteria=[after_token])
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    result = {"cold": seconds[1::2], "cached": seconds[2::2], "peak": peak, "text": model.tokenizer.decode(ids[0])}
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
