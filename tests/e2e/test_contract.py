"""The promise, for every drafter: the tokens and logprobs of plain decoding."""

import dataclasses
import functools
import gc
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from jaxspec import SamplingParams
from jaxspec.decoding import programs
from jaxspec.engine.model_runner import ModelRunner
from tests.conftest import cases
from tests.support import tiny
from tests.support.contract import FULL, FUSED, LOOP, PROMPTS, TOP_K, check_against_solo_plain
from tests.support.gpu_emulation import pools_full_of_nan
from tests.support.traffic import PARAMS, TOKENS, Traffic

# For each drafter: the tokens that it can reuse of a prompt that shares exactly two pages, and of a chat's second turn.
# A head reads the token after a page, so it loses the second page. Sliding and recurrent layers need a snapshot, which
# is taken inside the prompt, and which is then lost with that page.
DRAFTERS = {
    "ngram": (32, 80),
    "self": (32, 80),
    "model": (32, 80),
    "mtp": (0, 32),
    "assistant": (32, 32),
    "dflash": (32, 80),
    "dspark": (32, 80),
    "dflash2": (32, 80),
    "eagle3": (16, 80),
    "speech": (0, 32),
    "mtp, mimo, three steps": (16, 80),
    "mtp, deepseek": (16, 80),
    "recurrent model": (32, 32),
    "trained head": (16, 80),
}


@pytest.fixture(scope="module", autouse=True)
def _dirty_pools():
    with pools_full_of_nan():
        yield


@pytest.fixture(scope="module")
def engine(engine):
    """These engines are not shared with other modules, whose pools may have started as zeros."""
    return functools.cache(engine.__wrapped__)


class DrafterEngines:
    """A drafter with its tiny target. Its engines are shared between the tests that follow one another."""

    def __init__(self, name, pair):
        self.name, self.pair, self.engine = name, pair, functools.cache(self._build)
        self.plain = pair.engine(None, chunk_tokens=16, reuse_prefixes=False)

    def _build(self, max_batch=4, **options):
        """A small cache gets the device arrays of a full one, so that the two engines share their programs."""

        def full_size_runner(models, cache_config, *args):
            return ModelRunner(models, dataclasses.replace(cache_config, pages=32), *args)

        with mock.patch("jaxspec.engine.core.ModelRunner", full_size_runner):
            engine = self.pair.engine(chunk_tokens=16, max_batch=max_batch, **options)
        if self.name != "model":  # One drafter runs every batch size, and the others need only one program.
            engine.core.buckets.min_batch = max_batch
        return engine


@pytest.fixture(scope="module", params=cases(DRAFTERS, DRAFTERS.keys() - {"dspark", "dflash2", "mtp, deepseek"}))
def drafter(request, pair):
    yield DrafterEngines(request.param, pair(request.param))
    # Together, the drafters' programs hold more memory mappings than Linux allows a process.
    programs.jitted.cache_clear()
    gc.collect()


SAMPLER_MODES = pytest.mark.parametrize("params", [FUSED, FULL], ids=["fused", "full"])


def test_the_pools_of_these_tests_start_as_nan(engine):
    speculative = engine("model")
    speculative.generate([1], max_tokens=2)
    state = speculative.core.runner.state
    assert all(np.isnan(pool.pages[0]).all() for pool in [*state.cache, *state.draft.cache])


@pytest.mark.parametrize(
    ("depth", "params"),
    [
        pytest.param(depth, params, id=f"{depth}-{mode}", marks=[pytest.mark.exhaustive] * (depth != 4))
        for depth in (1, 2, 4, 7)
        for mode, params in {"fused": FUSED, "full": FULL, **({"top-k": TOP_K} if depth == 4 else {})}.items()
    ],
)
def test_every_drafter_and_depth_gives_plain_decoding(drafter, depth, params):
    speculative = drafter.engine(depth=depth)
    outs = check_against_solo_plain(speculative, drafter.plain, PROMPTS, params, max_tokens=60)
    assert sum(out.stats.drafted[0] for out in outs) > sum(out.stats.accepted[0] for out in outs) > 0


@pytest.mark.exhaustive
@SAMPLER_MODES
@pytest.mark.parametrize("kernels", ["xla", "pallas-interpret"])
def test_every_set_of_kernels_gives_plain_decoding(drafter, kernels, params):
    speculative = drafter.engine(depth=3, kernels=kernels, max_batch=2, cache_tokens=256)
    assert {name for operation, name in speculative.kernels.items() if operation != "matmul"} == {kernels}
    check_against_solo_plain(speculative, drafter.plain, PROMPTS, params, max_tokens=20)


def test_a_prompt_of_one_repeated_token_gives_plain_decoding(drafter):
    check_against_solo_plain(drafter.engine(depth=4), drafter.plain, ["a" * 48], FUSED[:1], max_tokens=40)


def test_output_runs_to_the_context_limit_beside_another_request(drafter):
    prompts = [tiny.prompt(tiny.CONTEXT - room, seed=room) for room in (1, 2, 5)]
    outs = check_against_solo_plain(drafter.engine(depth=4), drafter.plain, [*prompts, LOOP], FUSED)
    assert [len(out.token_ids) for out in outs] == [1, 2, 5, tiny.CONTEXT - len(LOOP)]


def test_preemption_changes_no_output(drafter):
    prompts, speculative = [tiny.prompt(10, seed) for seed in range(4)], drafter.engine(cache_tokens=96)
    check_against_solo_plain(speculative, drafter.plain, prompts, FULL, max_tokens=38)


def check_warm_equals_cold(drafter, earlier, prompt):
    """Returns how many of the prompt's tokens were reused."""
    engine, options = drafter.engine(depth=4), {"max_tokens": 30, "seed": 1, "logprobs": 2}
    engine.core.reset()
    cold = engine.generate(prompt, **options)
    engine.core.reset()
    engine.generate(earlier, **options)
    warm = engine.generate(prompt, **options)
    tiny.assert_same(warm, cold)
    tiny.assert_same(warm, drafter.plain.generate(prompt, **options))
    if drafter.name != "ngram":  # Lookup learns from the earlier request, so its drafts may differ.
        assert (warm.stats.tokens_by_step, warm.stats.accepted) == (cold.stats.tokens_by_step, cold.stats.accepted)
    assert cold.stats.reused_tokens == 0
    return warm.stats.reused_tokens


def test_a_prompt_reuses_the_two_pages_that_it_shares_where_the_drafter_allows(drafter):
    earlier = tiny.prompt(50)
    reused = check_warm_equals_cold(drafter, earlier, [*earlier[:32], earlier[32] ^ 1, *tiny.prompt(9, seed=1)])
    assert reused == DRAFTERS[drafter.name][0]


def test_a_second_turn_reuses_the_first_and_its_answer(drafter):
    earlier = tiny.prompt(55)
    answer = drafter.plain.generate(earlier, max_tokens=30, seed=1).token_ids
    assert check_warm_equals_cold(drafter, earlier, [*earlier, *answer, 1, 2]) == DRAFTERS[drafter.name][1]


def test_nan_in_the_drafter_changes_nothing(drafter):
    healthy, options = drafter.engine(depth=4), {"max_tokens": 12, "temperature": 0}
    graph, weights = nnx.split(healthy.loaded.drafter)
    weights = jax.tree.map(lambda weight: weight * np.nan if weight.dtype == np.float32 else weight, weights)
    assert drafter.name == "ngram" or any(np.isnan(weight).all() for weight in jax.tree.leaves(weights))
    broken = healthy.with_depth(4, nnx.merge(graph, weights))
    broken.core.buckets.min_batch = healthy.core.buckets.min_batch
    prompt, clips = drafter.pair.with_clips(drafter.pair.spoken(LOOP))
    tiny.assert_same(broken.generate(prompt, audio=clips, **options), drafter.plain.generate(LOOP, **options))


def test_the_fused_and_full_samplers_choose_the_same_tokens(engine):
    for seed in range(5):
        fused, full = (engine().generate(LOOP, seed=seed, max_tokens=40, logprobs=k) for k in (None, 0))
        assert fused.token_ids == full.token_ids


@pytest.mark.parametrize("right_for", range(5))
def test_logprobs_of_accepted_corrected_and_bonus_tokens(engine, target, right_for):
    prompt = tiny.prompt(11)
    script = prompt + engine().generate(prompt, max_tokens=31).token_ids
    out = tiny.scripted(target, [script], right_for).generate(prompt, max_tokens=31, logprobs=5)
    tiny.assert_matches_reference(target, prompt, out)
    assert [len(top) for top in out.top_logprobs] == [5] * 31
    assert set(out.stats.tokens_by_step[:-1]) == {right_for + 1}
    assert out.stats.acceptance == [1] * right_for + [0] * (4 - right_for)


def test_logprobs_are_taken_before_any_edit(engine, target):
    options = {"temperature": 3, "top_k": 5, "repetition_penalty": 2, "logit_bias": {3: 2}, "logprobs": 40}
    out = engine("model").generate(LOOP, seed=0, max_tokens=10, **options)
    expected = tiny.reference_logprobs(target, LOOP + out.token_ids)[len(LOOP) - 1 : -1]
    np.testing.assert_allclose(out.logprobs, expected[np.arange(10), out.token_ids], atol=1e-4)
    np.testing.assert_allclose([list(top.values()) for top in out.top_logprobs], -np.sort(-expected)[:, :40], atol=1e-4)


@pytest.mark.parametrize("length", [1, 16, 17, 45])
def test_prompt_logprobs_across_chunks_for_one_row_of_a_batch(engine, target, length):
    prompt = tiny.prompt(length)
    asking, other = engine("model").generate(
        [prompt, LOOP], [SamplingParams(prompt_logprobs=3), SamplingParams()], max_tokens=5
    )
    assert asking.prompt_logprobs[0] is None
    expected = tiny.reference_logprobs(target, prompt)[:-1]
    for entry, token, row in zip(asking.prompt_logprobs[1:], prompt[1:], expected, strict=True):
        assert set(entry) == {token, *np.argsort(-row)[:3]}
        np.testing.assert_allclose(list(entry.values()), row[list(entry)], atol=1e-4)
    assert other.prompt_logprobs is None
    tiny.assert_same(other, engine().generate(LOOP, max_tokens=5))


def test_a_request_may_fill_the_pool_exactly(engine):
    out = engine("model", cache_tokens=96, max_batch=4).generate(LOOP, max_tokens=96 - len(LOOP))
    tiny.assert_same(out, engine().generate(LOOP, max_tokens=96 - len(LOOP)))


def test_padding_rows_touch_no_live_request(engine):
    """Five requests fill a bucket of eight. Its padding reads the last slot, where an earlier request left junk."""
    speculative = engine("model")
    speculative.generate([tiny.prompt(40, seed) for seed in range(8)], max_tokens=3)
    check_against_solo_plain(speculative, engine(), [*PROMPTS, LOOP], [*FULL, FUSED[1]], max_tokens=30)


REQUESTS = st.lists(st.tuples(st.lists(TOKENS, min_size=1, max_size=50), PARAMS), min_size=1, max_size=7)
TWO_IN_CI = pytest.mark.parametrize("drafter", cases(DRAFTERS, ["model", "mtp"]), indirect=True, scope="module")


@TWO_IN_CI
@settings(max_examples=20)
@given(REQUESTS)
def test_any_batch_in_a_tight_pool_equals_solo_plain_runs(drafter, requests):
    prompts, params = map(list, zip(*requests, strict=True))
    check_against_solo_plain(drafter.engine(cache_tokens=96), drafter.plain, prompts, params)


@TWO_IN_CI
def test_random_traffic_in_a_tight_pool_equals_solo_plain_runs(drafter):
    engine, budget = drafter.engine(cache_tokens=96), settings(max_examples=5, stateful_step_count=20)
    run_state_machine_as_test(lambda: Traffic(engine, drafter.plain), settings=budget)


@pytest.mark.exhaustive
def test_random_traffic_without_a_drafter_equals_solo_runs(engine):
    tight, budget = engine(cache_tokens=96, max_batch=4), settings(max_examples=15, stateful_step_count=20)
    run_state_machine_as_test(lambda: Traffic(tight, engine(reuse_prefixes=False)), settings=budget)


@settings(max_examples=20)
@given(REQUESTS)
@example([(tiny.prompt(10, seed), dataclasses.replace(one, max_tokens=38)) for seed, one in enumerate(FULL)])
def test_any_batch_without_a_drafter_equals_solo_runs(engine, requests):
    prompts, params = map(list, zip(*requests, strict=True))
    check_against_solo_plain(engine(cache_tokens=96, max_batch=4), engine(), prompts, params)
