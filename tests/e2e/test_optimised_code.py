"""Whole engines, compiled with LLVM's optimiser on as users compile them. Most other tests leave it off."""

import pytest

import jaxspec
from tests.conftest import cases
from tests.support import tiny
from tests.support.contract import FULL

pytestmark = pytest.mark.optimised_code


@pytest.mark.parametrize("kernels", cases(["xla", "cpu", "pallas-interpret"], ["xla"]))
def test_a_model_with_experts_matches_transformers_and_accepts_its_own_drafts(tmp_path, kernels):
    folder = tiny.save(
        tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16), tmp_path
    )
    engine, prompt = jaxspec.Engine(folder, folder, kernels=kernels, max_batch=1, **tiny.USUAL), tiny.prompt(37)
    greedy, filtered = engine.generate([prompt] * 2, FULL[:2], max_tokens=21)
    tiny.assert_matches_reference(folder, prompt, greedy)
    ranks = (-tiny.reference_logits(folder, prompt + filtered.token_ids)[36:-1]).argsort().argsort()
    assert 0 < ranks[range(21), filtered.token_ids].max() < FULL[1].top_k
    assert greedy.stats.tokens_by_step == filtered.stats.tokens_by_step == [5] * 4
