"""Tests that rejected drafts do not corrupt sliding windows or recurrent state."""

from argparse import Namespace

import jax
import numpy as np
import pytest
import torch

import jaxspec
from jaxspec.distributed.memory import Memory
from jaxspec.layers.recurrent import RecurrentState
from jaxspec.ops import recurrence
from tests.conftest import cases
from tests.oracles import gemma4
from tests.support import tiny

DEPTH = 4
PROMPT = tiny.prompt(21)


def cache_of(engine):
    return engine.core.runner.state.cache


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    qwen3 = tiny.model("qwen3", use_sliding_window=True, sliding_window=8, max_window_layers=0)
    return {
        "qwen3": tiny.save(qwen3, tmp_path_factory.mktemp("qwen3"), with_tokenizer=False),
        "gemma4": gemma4.save_gemma4(tmp_path_factory.mktemp("gemma4"), "e2b"),
    }


@pytest.mark.parametrize("right_for", [0, 2, None])
@pytest.mark.parametrize("depth", [4, 11])
@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
def test_a_sliding_window_matches_the_reference_at_any_acceptance_and_depth(windowed, family, depth, right_for):
    """With chunks of 3 tokens, the depth alone sets the spare room in the ring buffer, which wraps several times."""
    folder, prompt = windowed[family], tiny.prompt(5)
    script = prompt + jaxspec.generate(folder, prompt, draft=None, max_tokens=80).token_ids
    engine = tiny.scripted(folder, [script], right_for, depth=depth, chunk_tokens=3)
    out = engine.generate(prompt, max_tokens=80, logprobs=2)
    tiny.assert_matches_reference(folder, prompt, out)
    assert max(out.stats.tokens_by_step) == 1 + (depth if right_for is None else right_for)


def test_sliding_layers_hold_only_their_window_and_shared_layers_nothing(tmp_path):
    folder = gemma4.save_gemma4(tmp_path, "e2b", max_position_embeddings=4096)
    engine, prompt = jaxspec.Engine(folder, None, max_batch=2, cache_tokens=8192, chunk_tokens=24), tiny.prompt(300)
    tiny.assert_matches_reference(folder, prompt, engine.generate(prompt, max_tokens=5, logprobs=1))
    slots = 2 + 2  # Two slots are for requests, and two for snapshots.
    sliding, full = (1 + slots * (8 + 24) // 16, 2, 1, 16, 16), (1 + 8192 // 16, 2, 1, 16, 32)
    assert [kv_cache and kv_cache.pages.shape for kv_cache in cache_of(engine)] == [sliding, sliding, full, None, None]


@pytest.mark.parametrize(
    ("max_batch", "advice"), [(8, "of 8 requests .* Lower max_batch"), (None, "of one request .* Lower max_context")]
)
def test_the_error_for_windows_that_do_not_fit_says_what_to_lower(
    windowed, monkeypatch, assert_refused, max_batch, advice
):
    monkeypatch.setattr("jaxspec.engine.cache_planner.Memory", Namespace(of=lambda devices: Memory(*[50_000] * 3)))
    assert_refused(windowed["gemma4"], f"sliding windows .* {advice}", chunk_tokens=16, max_batch=max_batch)


@pytest.fixture(scope="module", params=["mtp", "mtp, nemotron"], ids=["gated delta", "mamba"])
def recurrent(request, pair):
    return pair(request.param).target


def recurrent_state(engine):
    return [np.array(part[0]) for layer in cache_of(engine) if isinstance(layer, RecurrentState) for part in layer]


@pytest.fixture(scope="module")
def plain(recurrent):
    return jaxspec.Engine(recurrent, None, chunk_tokens=16, max_batch=1)


def assert_state_matches_plain_decoding(engine, plain, prompt, **options):
    """Stops a run at the last token of each step, and compares the recurrent state with that of plain decoding."""
    full_run = engine.generate(prompt, max_tokens=24, **options)
    for count in 1 + np.cumsum(full_run.stats.tokens_by_step)[:-1]:
        # A stop token ends the run where possible, because max_tokens would also trim the last step's drafts.
        stop = {"stop_token_ids": [full_run.token_ids[count - 1]], "max_tokens": 24} | options
        if full_run.token_ids[count - 1] in full_run.token_ids[: count - 1]:
            stop = {"max_tokens": int(count)} | options
        tiny.assert_same(engine.generate(prompt, **stop), plain.generate(prompt, **stop))
        assert recurrent_state(plain)
        for actual, reference in zip(recurrent_state(engine), recurrent_state(plain), strict=True):
            np.testing.assert_allclose(actual, reference, atol=1e-4, equal_nan=False)
    return full_run


@pytest.mark.parametrize("right_for", range(DEPTH + 1))
def test_recurrent_state_matches_plain_decoding_after_each_step(recurrent, plain, right_for):
    script = PROMPT + plain.generate(PROMPT, max_tokens=30).token_ids
    engine = tiny.scripted(recurrent, [script], right_for, max_batch=1)
    out = assert_state_matches_plain_decoding(engine, plain, PROMPT)
    assert set(out.stats.tokens_by_step[:-1]) == {right_for + 1}


def test_recurrent_state_matches_through_an_ngram_hit_a_miss_and_a_hit(recurrent, plain):
    engine = jaxspec.Engine(recurrent, "ngram", max_batch=1, **tiny.USUAL)
    out = assert_state_matches_plain_decoding(engine, plain, [7, 8, 9] * 4, logit_bias={7: 7, 8: 7, 9: 7}, seed=3)
    hits = "".join("hit " if count > 1 else "miss " for count in out.stats.tokens_by_step)
    assert "miss hit" in hits.partition("hit")[2]


@pytest.mark.parametrize("kernels", cases(["auto", "xla"], ["auto"]))
def test_a_nan_does_not_spread_from_a_rejected_draft_or_to_another_request(tmp_path, recurrent, plain, kernels):
    """One token has a NaN embedding. It is first a rejected draft, then in a prompt whose slot is then reused."""
    expected, folder = plain.generate(PROMPT, max_tokens=12).token_ids, tiny.clone(recurrent, tmp_path)
    bad = max(set(range(tiny.VOCAB)) - {*PROMPT, *expected})
    tiny.edit_tensors(
        folder, lambda tensors: [t[bad].fill_(torch.nan) for name, t in tensors.items() if ".embed" in name]
    )
    engine = tiny.scripted(folder, [PROMPT + expected[:3] + [bad] * 30], None, max_batch=1, kernels=kernels)
    outs = engine.generate([PROMPT, [bad, *PROMPT], PROMPT], max_tokens=12)
    assert [out.token_ids for out in outs] == [expected, [], expected]
    assert [out.finish_reason for out in outs] == ["length", "error", "length"]


def delta_inputs(width, key_spread):
    rng = np.random.default_rng(width)
    queries, keys, values = (rng.normal(size=(1, 3, width, size)) for size in (8, 8, 5))
    keys = 1 + key_spread * keys
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    decays = -rng.random((1, 3, width, 1)) * np.array([1e-4, 0.5, 300])[:, None, None]
    return rng.normal(size=(1, 3, 8, 5)), queries, keys, values, decays, rng.uniform(0.9, 1, (1, 3, width, 1))


@pytest.mark.parametrize("key_spread", [5, 0], ids=["varied keys", "one key repeated"])
@pytest.mark.parametrize("width", [1, 5, 64, 150])
def test_the_delta_rule_in_blocks_equals_the_rule_token_by_token(width, key_spread):
    state, queries, keys, values, decays, strengths = inputs = delta_inputs(width, key_spread)
    outputs, updates = jax.jit(recurrence.run)(*inputs)
    final = jax.jit(recurrence.advance)(state, keys, updates, decays)
    for t in (slice(index, index + 1) for index in range(width)):
        state = state * np.exp(decays[:, :, t])
        state = state + keys[:, :, t].mT @ (strengths[:, :, t] * (values[:, :, t] - keys[:, :, t] @ state))
        np.testing.assert_allclose(outputs[:, :, t], queries[:, :, t] @ state, atol=1e-4)
    np.testing.assert_allclose(final, state, atol=1e-4)


def test_a_prompt_chunk_takes_one_sequential_step_per_block():
    equations = jax.make_jaxpr(recurrence.run)(*delta_inputs(512, 1)).eqns
    assert [one.params["length"] for one in equations if one.primitive.name in ("scan", "while")] == [8]
