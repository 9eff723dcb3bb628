"""SmolLM2-135M on MLX. Its CPU build takes a sixth of a second a token, so the texts are short."""

import json
import re
from contextlib import closing

import numpy as np
import pytest

from edge_rag.runtime.backends import cpu, mlx
from edge_rag.runtime.checkpoint import open_checkpoint
from tests.support.reference_models import SMOLLM2, smollm2

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mx")]

TOKENS = 20


def divergence(device, folder, quantize):
    """The mean KL from transformers' float32 results."""
    expected = smollm2()
    with closing(device.load_engine(open_checkpoint(expected.path), folder, context=64, quantize=quantize)) as engine:
        tokens = expected.tokens[:TOKENS]
        logits = np.vstack([engine.extend(tokens[:-1], TOKENS - 1), engine.extend(tokens[-1:])])
    ours, theirs = (
        each - np.logaddexp.reduce(each, axis=1, keepdims=True)
        for each in (logits.astype(float), expected.logits[:TOKENS].astype(float))
    )
    return (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()


def test_unquantized_against_transformers(precision, tmp_path):
    assert divergence(mlx, tmp_path, "none") < (1e-5 if precision == "float32" else 1e-3)


def test_q4_is_as_near_to_transformers_as_on_the_cpu(tmp_path):
    assert divergence(mlx, tmp_path, "q4") < 1.2 * divergence(cpu, tmp_path, "q4")


def test_a_cited_answer_streamed_within_the_least_memory(run_command, tmp_path):
    (tmp_path / "lease.txt").write_text("The notice period for the lease is three months.\n")
    (tmp_path / "harbour.txt").write_text("The harbour closed for nineteen nights in 1987.\n")
    options = "--device", "mlx", "--model", SMOLLM2, "--docs", tmp_path, "--max-tokens", 24, "--temperature", 0

    def ask(memory):
        return run_command("ask", "How long is the notice period?", *options, "--json", "--memory", memory)

    least = int(re.search(r"--memory (\d+)MB", ask("100MB").stderr)[1])
    reply = json.loads(ask(f"{least}MB").stdout)
    assert "three months" in reply["answer"]
    assert reply["sources"][reply["citations"][0]["source"]]["path"].endswith("lease.txt")
    assert reply["stats"]["device"] == "mlx"
    assert reply["stats"]["peak_memory_bytes"] <= least * 10**6
