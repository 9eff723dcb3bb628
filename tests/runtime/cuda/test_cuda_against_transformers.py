"""Every family on the card, against an oracle that shares nothing with it."""

from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("gguf", reason="needs the test extra")

from edge_rag.runtime.backends import cuda
from edge_rag.runtime.checkpoint import open_checkpoint
from tests.runtime.test_against_transformers import FLOAT16_ROUNDING
from tests.runtime.test_families import ON_GPUS
from tests.support import family_models
from tests.support.mixture_models import MIXTURES, mixture_model
from tests.support.reference_models import RANDOM_MODELS, random_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda_extra")]

PASSES = (20, 1, 1)  # tiles, and then a pass that is captured and one that is replayed
# GGUF's forms of these rotate neighbours, and those of the others halves.
AS_GGUF = ("llama-3-rope", "smollm3", "granite-moe-shared")


@pytest.mark.parametrize("name", [*RANDOM_MODELS, *dict(MIXTURES)])
def test_logits(name, tmp_path):
    expected = (random_model if name in RANDOM_MODELS else mixture_model)(
        name, "gguf" if name in AS_GGUF else "safetensors"
    )
    with closing(cuda.load_engine(open_checkpoint(expected.path), tmp_path, context=32, quantize="none")) as engine:
        logits = np.vstack([engine.extend(expected.tokens[len(engine.tokens) :][:count], count) for count in PASSES])
    assert np.abs(logits - expected.logits[: sum(PASSES)]).max() < FLOAT16_ROUNDING * expected.logits.std()


@pytest.mark.parametrize("name", ON_GPUS)
def test_logits_of_todays_families(name, tmp_path):
    expected = family_models.family_model(name)
    with closing(cuda.load_engine(family_models.opened(name), tmp_path, context=32, quantize="none")) as engine:
        logits = np.vstack(
            [engine.extend(expected.tokens[len(engine.tokens) :][:count], count) for count in (30, 1, 1)]
        )
    assert np.abs(logits - expected.logits[:32]).max() < FLOAT16_ROUNDING * expected.logits.std()
