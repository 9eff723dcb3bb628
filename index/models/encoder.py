"""A tokenizer and an ONNX graph: what embedders and rerankers share."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from edge_rag.index.errors import IndexFault
from edge_rag.index.models.files import FAMILIES, SAFETENSORS, find_weights, read_settings
from edge_rag.index.models.tokenizing import load_tokenizer
from edge_rag.index.models.word_table import WordTable

# Raise it with any change to what the graphs built here compute.
_GRAPH_VERSION = 3
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_ENGLISH = "people would often walk through the quiet streets before their children woke early every morning"
_SMALLEST_MULTILINGUAL_VOCABULARY = 70_000


@contextmanager
def model_faults(folder: Path) -> Iterator[None]:
    """onnxruntime, tokenizers and safetensors raise plain `Exception`s for bad files."""
    try:
        yield
    except (IndexFault, OSError, MemoryError):
        raise
    except Exception as error:
        raise IndexFault(
            f"Cannot use the model in {folder} ({type(error).__name__}: {error}). Fetch it again, or name another."
        ) from error


@contextmanager
def _written_in(folder: Path) -> Iterator[None]:
    """A write that fails names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(folder)) from error


def prepare_graph(folder: Path, cache: Path, quantize: bool = True, first_only: bool = False) -> Path:
    """The graph of a model that has only safetensors, built on first use. Its name ends with its checksum."""
    weights = (folder / SAFETENSORS).resolve()
    facts = weights.stat()
    config = read_settings(folder / "config.json")
    key = ascii((_GRAPH_VERSION, str(weights), facts.st_size, facts.st_mtime_ns, config, quantize, first_only))
    stem = hashlib.sha256(key.encode()).hexdigest()[:24]
    for path in cache.glob(f"{stem}*.onnx"):
        if path.stem == f"{stem}-{_checksum(path)}":
            return path
        path.unlink(missing_ok=True)
    cache.mkdir(parents=True, exist_ok=True)
    with _written_in(cache), tempfile.TemporaryDirectory(dir=cache) as scratch:
        with open(draft := Path(scratch, stem), "wb") as file:
            _write_graph(config, weights, quantize, first_only, file)
        return draft.replace(cache / f"{stem}-{_checksum(draft)}.onnx")


def _write_graph(config: dict[str, Any], weights: Path, quantize: bool, first_only: bool, output: BinaryIO) -> None:
    from edge_rag.index.models import bert_graph, graph_builder, modernbert_graph  # onnx takes a second to import

    graph_builder.require("architecture", family := config.get("model_type"), FAMILIES)
    builder = modernbert_graph.ModernBertBuilder if family == "modernbert" else bert_graph.BertBuilder
    builder(config, weights, quantize, first_only, output).build()


def _checksum(graph: Path) -> str:
    with graph.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def open_session(graph: Path) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the module is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # the switch on Windows
    options = onnxruntime.SessionOptions()
    # One text a thread keeps every core busy, and leaves no pool to compete with the language model's.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # a pattern would be kept for each length of text
    options.log_severity_level = 4
    slower = ["SkipLayerNormFusion"]  # its kernel takes six times as long as the two that it replaces
    return onnxruntime.InferenceSession(str(graph), options, ["CPUExecutionProvider"], disabled_optimizers=slower)


class Encoder:
    """Runs one unpadded text at a time: int8 graphs scale by their whole input, so batch mates would change it.

    `first_only` promises that no state but the first token's will be read. `built` is as for `find_weights`.
    `output` names the graph's output to take, if it has one so called; otherwise it is the first.
    """

    def __init__(
        self, folder: Path, cache: Path, first_only: bool = False, built: bool = False, output: str = ""
    ) -> None:
        self.folder = folder
        graph = weights = find_weights(folder, built)
        config = read_settings(folder / "config.json")
        self.family = config.get("model_type")
        self.tokenizer = load_tokenizer(folder, self.family)
        if weights.suffix == ".safetensors":
            graph = prepare_graph(folder, cache, first_only=first_only)
        self._session = open_session(graph)
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        outputs = [entry.name for entry in self._session.get_outputs()]
        self.output = output if output in outputs else outputs[0]
        is_ours = graph != weights
        if unknown := [name for name in self._inputs if name not in _INPUTS and not is_ours]:
            raise IndexFault(
                f"The graph in {folder} needs the input {unknown[0]}, which is not supported. Choose another model."
            )
        self._words = WordTable(weights) if "inputs_embeds" in self._inputs else None

        positions = config.get("max_position_embeddings", 512)
        if positions % 8 == 2:  # RoBERTa and its kin count positions from 2
            positions -= 2
        self.positions: int = positions
        one_token_a_word = len(self.tokenizer.ids(_ENGLISH)) <= len(_ENGLISH.split()) + 1
        self.english_only: bool = one_token_a_word and config.get("vocab_size", 0) < _SMALLEST_MULTILINGUAL_VOCABULARY

    def run(self, first: list[int], second: list[int] | None = None) -> NDArray[np.float32]:
        """The graph's output for one text or a pair, once special tokens are added."""
        ids, types = self.tokenizer.framed(first, second)
        values = {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "token_type_ids": types,
            "position_ids": range(len(ids)),
        }
        with model_faults(self.folder):
            feed: dict[str, Any] = {name: np.array([values[name]], np.int64) for name in self._inputs & values.keys()}
            if self._words:
                feed["inputs_embeds"] = self._words.rows(ids)[None]
            return np.asarray(self._session.run([self.output], feed)[0][0], np.float32)
