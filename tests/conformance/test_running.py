"""What `Engine` promises."""

import numpy as np
import pytest

from edge_rag import ContextError, EdgeRagError
from edge_rag.runtime.errors import ContextOverflow, ModelFault
from tests.conformance.models import DENSE, MIXTURES
from tests.conformance.oracle import EIGHT_BITS, assert_close
from tests.conformance.targets import every_engine, every_model


class Stop(Exception):
    pass


@every_engine
@pytest.mark.parametrize("kind", DENSE + MIXTURES)
def test_logits_are_the_references(target, start, case_of, kind):
    case = case_of(kind)
    engine = start(case)
    target.assert_close(engine.extend(case.tokens[:37], 35), case.logits[2:37])
    target.assert_close(engine.extend(case.tokens[37:38]), case.logits[37:38])
    assert list(engine.tokens) == case.tokens[:38]


@every_model
def test_an_8_bit_cache_gives_nearly_the_same(start, case):
    engine, exact = start(case, kv_type="q8"), start(case)
    assert_close(found := engine.extend(case.tokens[:20], 4), case.logits[16:20], EIGHT_BITS)
    assert not np.array_equal(found, exact.extend(case.tokens[:20], 4))
    assert_close(engine.extend(case.tokens[20:21]), case.logits[20:21], EIGHT_BITS)


@every_engine
def test_a_batch_gives_what_its_tokens_give_one_by_one(target, start, case):
    engine, rest = start(case), case.tokens[16:20]
    assert engine.extend(case.tokens[:16], 0).shape == (0, case.logits.shape[1])
    together = engine.extend(rest, len(rest))
    engine.truncate(16)
    apart = np.vstack([engine.extend([token]) for token in rest])
    target.assert_close(apart, case.logits[16:20])
    assert_close(together, apart, 0 if target.exact_cuts else target.error)


@every_engine
def test_truncated_tokens_leave_no_trace(target, start, case):
    engine = start(case)
    engine.extend(case.tokens[:9], 0)
    first = engine.extend(case.tokens[9:12], 3)
    engine.truncate(9)
    engine.extend(case.tokens[30:40], 0)
    engine.truncate(100)
    assert len(engine.tokens) == 19
    engine.truncate(9)
    assert list(engine.tokens) == case.tokens[:9]
    np.testing.assert_array_equal(engine.extend(case.tokens[9:12], 3), first)
    engine.truncate(0)
    target.assert_close(engine.extend(case.tokens[:2], 2), case.logits[:2])


@every_engine
def test_an_abandoned_pass_leaves_the_earlier_tokens_usable(target, start, case):
    def watch(share):
        assert 0 <= share <= 1
        if share > 0:
            raise Stop

    engine = start(case)
    engine.extend(case.tokens[:9], 0)
    with pytest.raises(Stop):
        engine.extend(case.tokens[30:40], 1, watch)
    assert list(engine.tokens) == case.tokens[:9]
    target.assert_close(engine.extend(case.tokens[9:12], 3), case.logits[9:12])


@every_engine
def test_the_context_holds_its_last_token_and_no_more(target, start, case):
    engine = start(case, context=16)
    engine.extend(case.tokens[:15], 0)
    with pytest.raises(ContextOverflow, match="17 tokens"):
        engine.extend(case.tokens[15:17])
    with pytest.raises(ModelFault, match="token that the weights lack"):
        engine.extend([case.logits.shape[1]])
    target.assert_close(engine.extend(case.tokens[15:16]), case.logits[15:16])


@every_engine
def test_a_closed_engine_says_so(start, case):
    engine = start(case)
    engine.close()
    engine.close()
    with pytest.raises(ModelFault, match="closed"):
        engine.extend([1])


@every_model
def test_a_model_streams_is_cancelled_and_says_what_ran(target, load, case):
    model = load(case, max_tokens=3)
    stream = model.stream("Rent is due", raw=True)
    text, whole = "".join(stream), stream.result()
    assert text == whole.text and whole.stats.generated_tokens == 3
    assert (whole.stats.engine, whole.stats.device, model.device) == (target.engine, target.device, target.device)

    stream = model.stream("Rent is due", raw=True, max_tokens=50)
    stream.cancel()
    assert stream.result().stop_reason == "cancelled"
    with pytest.raises(ContextError, match="too long"):
        model.generate("rent " * 200)
    model.close()
    with pytest.raises(EdgeRagError, match="closed"):
        model.generate("Rent")
