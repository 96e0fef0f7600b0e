"""Results and options that release 0.1.0 pickled still load."""

import pickle

import jaxspec
from tests.released.common import ENGINE_OPTIONS, FIXTURES, MODEL


def test_pickled_options_and_results_load():
    params, out, checked, training = pickle.loads((FIXTURES / "results-v1.pickle").read_bytes())
    assert params == jaxspec.SamplingParams(max_tokens=8, seed=1, top_k=5)
    again = jaxspec.generate(MODEL, "hi", params, max_batch=2, **ENGINE_OPTIONS)
    assert (out.token_ids, out.spans, out.stats.accepted) == (again.token_ids, again.spans, again.stats.accepted)
    assert (checked.agreement.holds, checked.drafter) == (True, "DraftModel")
    assert "DraftModel" in str(checked)
    assert training.acceptance == training.curve[-1].acceptance
