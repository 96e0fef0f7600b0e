"""The promise, for every drafter: the tokens and logprobs of plain decoding."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec
from jaxspec import SamplingParams
from tests import tiny

DRAFTERS = ["ngram", "model"]
LOOP = [5, 6, 7] * 7
PROMPTS = [tiny.prompt(1), tiny.prompt(37, seed=1), LOOP, tiny.prompt(16, seed=2)]
FUSED = [SamplingParams(temperature=0), *(SamplingParams(temperature=t, seed=7) for t in (1, 0.3, 0.7))]
FULL = [
    SamplingParams(temperature=0, logprobs=5, prompt_logprobs=2),
    SamplingParams(temperature=0.8, seed=1, top_k=20, top_p=0.9, min_p=0.02, logprobs=0),
    SamplingParams(temperature=0.2, seed=2, repetition_penalty=1.3, presence_penalty=-1, frequency_penalty=0.2),
    SamplingParams(temperature=1, seed=3, logit_bias={9: 4}, stop_token_ids=[9], min_tokens=6, logprobs=2),
]


def check_against_solo_plain(speculative, plain, prompts, params, **options):
    outs = speculative.generate(prompts, params, **options)
    for out, prompt, one in zip(outs, prompts, params, strict=True):
        tiny.assert_same(out, plain.generate(prompt, one, **options))
    tiny.assert_no_page_is_held(speculative)
    return outs


@pytest.mark.parametrize("params", [FUSED, FULL], ids=["fused", "full"])
@pytest.mark.parametrize("depth", [1, 2, 4, 7])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_drafter_and_depth_gives_plain_decoding(engine, drafter, depth, params):
    outs = check_against_solo_plain(engine(drafter, depth=depth, max_batch=4), engine(), PROMPTS, params, max_tokens=60)
    assert sum(out.stats.drafted[0] for out in outs) > 0


@pytest.mark.parametrize("params", [FUSED, FULL], ids=["fused", "full"])
@pytest.mark.parametrize("kernels", ["xla", "pallas-interpret"])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_set_of_kernels_gives_plain_decoding(engine, drafter, kernels, params):
    speculative = engine(drafter, depth=3, kernels=kernels, max_batch=2, cache_tokens=256)
    assert speculative.kernels["paged_attention"] == speculative.kernels["local_argmax"] == kernels
    check_against_solo_plain(speculative, engine(), PROMPTS, params, max_tokens=20)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_one_word_repeated(engine, drafter):
    prompt = "a" * 48
    tiny.assert_same(engine(drafter).generate(prompt, max_tokens=40), engine().generate(prompt, max_tokens=40))


def test_both_routes_choose_alike(engine):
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


@pytest.mark.parametrize("right_for", [0, 2, None])
@pytest.mark.parametrize("depth", [4, 11])
def test_sliding_window(tmp_path, depth, right_for):
    model = tiny.model("qwen3", use_sliding_window=True, sliding_window=8, max_window_layers=0)
    folder, prompt = tiny.save(model, tmp_path, with_tokenizer=False), tiny.prompt(5)
    script = prompt + jaxspec.generate(folder, prompt, draft=None, max_tokens=40).token_ids
    out = tiny.scripted(folder, [script], right_for, depth=depth).generate(prompt, max_tokens=40, logprobs=2)
    tiny.assert_matches_reference(folder, prompt, out)


@pytest.mark.parametrize("drafter", [None, *DRAFTERS])
def test_four_requests_in_a_pool_that_fits_two(engine, drafter):
    prompts = [tiny.prompt(10, seed) for seed in range(4)]
    check_against_solo_plain(engine(drafter, cache_tokens=96, max_batch=4), engine(), prompts, FULL, max_tokens=38)


def test_a_request_may_fill_the_pool_exactly(engine):
    out = engine("model", cache_tokens=96, max_batch=4).generate(LOOP, max_tokens=96 - len(LOOP))
    tiny.assert_same(out, engine().generate(LOOP, max_tokens=96 - len(LOOP)))


def test_padding_rows_touch_no_live_request(engine):
    """Five requests fill a bucket of eight. Its padding reads the last slot, where an earlier request left junk."""
    speculative = engine("model")
    speculative.generate([tiny.prompt(40, seed) for seed in range(8)], max_tokens=3)
    check_against_solo_plain(speculative, engine(), [*PROMPTS, LOOP], [*FULL, FUSED[1]], max_tokens=30)


TOKENS = st.integers(0, 11)
PARAMS = st.builds(
    SamplingParams,
    max_tokens=st.integers(4, 45),
    min_tokens=st.sampled_from([0, 0, 4]),
    temperature=st.sampled_from([0, 0.1, 1]),
    top_k=st.sampled_from([0, 0, 3]),
    top_p=st.sampled_from([1, 1, 0.8]),
    min_p=st.sampled_from([0, 0, 0.1]),
    seed=st.integers(0, 2**64 - 1),
    stop=st.sampled_from([None, "e", ["x", "#"]]),
    stop_token_ids=st.lists(st.integers(0, tiny.VOCAB - 1), max_size=6),
    repetition_penalty=st.sampled_from([1, 0.5, 1.5]),
    presence_penalty=st.sampled_from([0, -2, 1]),
    frequency_penalty=st.sampled_from([0, -1, 0.5]),
    logit_bias=st.dictionaries(TOKENS, st.sampled_from([-np.inf, 3]), max_size=2),
    logprobs=st.sampled_from([None, 0, 3]),
    prompt_logprobs=st.sampled_from([None, 1]),
)


@settings(max_examples=60)
@given(
    st.sampled_from([None, *DRAFTERS]),
    st.lists(st.tuples(st.lists(TOKENS, min_size=1, max_size=50), PARAMS), min_size=1, max_size=7),
)
def test_any_batch_in_a_tight_pool_equals_solo_plain_runs(engine, drafter, requests):
    prompts, params = map(list, zip(*requests, strict=True))
    check_against_solo_plain(engine(drafter, cache_tokens=96, max_batch=4), engine(), prompts, params)
