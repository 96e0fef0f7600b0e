"""Compares the sampler with independent implementations of each sampling option."""

import collections
import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import jaxspec
from jaxspec import SamplingParams, cli
from jaxspec.decoding import step
from jaxspec.numerics import noise
from tests.support import tiny

PROMPT = [5, 6, 7] * 7


def filtered(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Returns the probabilities after transformers' own filters, applied in vLLM's order."""
    scores = logits[None] / temperature
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    return transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1).numpy()


@pytest.fixture(scope="module")
def six_tokens(tmp_path_factory):
    model = tiny.model(vocab_size=6)
    model.lm_head.weight.data *= 0.4
    return [tiny.save(one, tmp_path_factory.mktemp("six"), False) for one in (model, tiny.disturbed(model, 0.05))]


def chi_square_p_value(six_tokens, logit_bias=None, **options):
    """Samples three tokens with each of 6,000 seeds, and returns the p-value of their fit to the target.

    Prefill samples the first token, so the second is the first that a draft can supply.
    """
    target, draft = six_tokens
    engine = jaxspec.Engine(target, draft, depth=2, max_batch=32, chunk_tokens=4)
    engine.core.buckets.min_batch = 32
    params = [SamplingParams(seed=seed, max_tokens=3, logit_bias=logit_bias, **options) for seed in range(6000)]
    outs = engine.generate([[1, 2]] * len(params), params)
    assert 0.2 < np.mean([out.stats.accepted[0] for out in outs]) < 0.95
    counts = collections.Counter(tuple(out.token_ids) for out in outs)
    observed, expected = [], []
    for tokens in itertools.product(range(6), repeat=3):
        logits = tiny.reference_logits(target, [1, 2, *tokens])[1:-1]
        expected.append(
            len(outs) * np.prod([filtered(row, **options)[t] for row, t in zip(logits, tokens, strict=True)])
        )
        observed.append(counts[tokens])
    observed, expected = np.array(observed), np.array(expected)
    if observed[expected == 0].any():
        return 0.0
    rare = expected <= max(5, expected[expected > 0].min())  # The chi-square test needs rare outcomes to be pooled.
    return stats.chisquare(*([*column[~rare], column[rare].sum()] for column in (observed, expected))).pvalue


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7, "top_k": 3}, {"temperature": 1.0}],
    ids=["top-k", "fused"],
)
def test_sampled_sequences_follow_the_targets_distribution(six_tokens, options):
    assert chi_square_p_value(six_tokens, **options) > 0.01


@pytest.mark.exhaustive
def test_the_chi_square_test_detects_a_small_bias(six_tokens):
    assert chi_square_p_value(six_tokens, logit_bias={0: 0.3}, temperature=1.0) < 1e-4


def test_noise_is_gumbel_and_independent_along_every_axis():
    request_keys = np.stack([noise.request_key(seed, sample) for seed in range(8) for sample in range(4)])
    keys = noise.position_keys(jnp.asarray(request_keys), jnp.tile(jnp.arange(64), (32, 1)))
    draws = np.asarray(noise.gumbel(keys[..., :1], keys[..., 1:], jnp.arange(512))).reshape(8, 4, 64, 512)
    assert stats.kstest(draws.ravel(), stats.gumbel_r.cdf).pvalue > 0.01
    for axis in range(4):
        assert stats.pearsonr(np.delete(draws, 0, axis).ravel(), np.delete(draws, -1, axis).ravel()).pvalue > 0.001


def reference_generation(folder, prompt, count, options):
    """Generates one token at a time from transformers' logits, with vLLM's meaning of each option."""
    tokens, key = list(prompt), noise.request_key(11, 0)[None]
    for _ in range(count):
        logits = tiny.reference_logits(folder, tokens)[-1]
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        if allowed := options.get("allowed_token_ids"):
            logits[[token not in allowed for token in range(len(logits))]] = -torch.inf
        repetition = transformers.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))
        logits = repetition(torch.tensor([tokens]), logits[None])[0]
        for token, times in collections.Counter(tokens[len(prompt) :]).items():
            logits[token] -= options.get("presence_penalty", 0) + times * options.get("frequency_penalty", 0)
        if options["temperature"]:
            filters = {name: options[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in options}
            gumbel = noise.gumbel(*noise.position_keys(key, jnp.array([[len(tokens)]]))[0, 0], jnp.arange(len(logits)))
            logits = torch.tensor(filtered(logits, **filters)).log() + torch.tensor(np.array(gumbel))
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 1.5, "top_p": 0.5},
        {"temperature": 1.5, "min_p": 0.3},
        {"temperature": 2.0, "min_p": 0.4, "top_k": 6, "top_p": 0.7},
        {"temperature": 0, "allowed_token_ids": [3, 40, 269]},
        {"temperature": 1.5, "allowed_token_ids": range(0, 270, 9), "top_k": 4, "frequency_penalty": 1},
        {"temperature": 0, "repetition_penalty": 0.5},
        {"temperature": 0, "repetition_penalty": 1.8, "logit_bias": {5: 4, 6: 4, 7: 4}},
        {"temperature": 0, "presence_penalty": 2, "logit_bias": {5: 4, 6: 4, 7: 4}},
        {"temperature": 0, "frequency_penalty": 0.7, "logit_bias": {5: 6, 6: 6}},
        {"temperature": 0.5, "frequency_penalty": 1, "presence_penalty": -2, "repetition_penalty": 0.9, "top_k": 5},
    ],
    ids=str,
)
def test_each_option_matches_the_reference_whatever_is_drafted(engine, target, options):
    expected = reference_generation(target, PROMPT, 30, options)
    for right_for in (0, 2, None):
        out = tiny.scripted(target, [PROMPT + expected], right_for).generate(PROMPT, seed=11, max_tokens=30, **options)
        assert out.token_ids == expected
    assert engine().generate(PROMPT, seed=11, max_tokens=30, **options).token_ids == expected
    for name in options.keys() - {"temperature"}:  # The output must change without any one option.
        assert engine().generate(PROMPT, seed=11, max_tokens=30, **options | {name: None}).token_ids != expected


@pytest.mark.parametrize("options", [{}, {"top_p": 0.8, "frequency_penalty": 2, "repetition_penalty": 0.7}], ids=str)
def test_the_target_as_its_own_draft_is_always_accepted(engine, target, options):
    out = engine(target).generate(PROMPT, temperature=1, seed=0, max_tokens=63, **options)
    assert out.stats.acceptance == [1, 1, 1, 1]
    assert out.stats.tokens_by_step == [5] * 12 + [2]


def test_allowed_token_ids_restrict_only_their_own_request_and_do_not_change_logprobs(engine, target):
    params = [SamplingParams(allowed_token_ids=[8]), SamplingParams()]
    restricted, unrestricted = engine("model").generate([PROMPT] * 2, params, max_tokens=9, logprobs=0)
    assert (restricted.token_ids, restricted.stats.tokens_by_step) == ([8] * 9, [5, 3])  # The drafter obeys it too.
    np.testing.assert_allclose(
        restricted.logprobs, tiny.reference_logprobs(target, PROMPT + [8] * 8)[-9:, 8], atol=1e-4
    )
    tiny.assert_same(unrestricted, engine().generate(PROMPT, max_tokens=9, logprobs=0))


@pytest.mark.parametrize(("ids", "message"), [([], "at least one"), ([270], "from 0 to 269"), (5, "a list")])
def test_bad_allowed_token_ids_are_refused(engine, ids, message):
    with pytest.raises(jaxspec.JaxspecError, match=f"allowed_token_ids must .*{message}"):
        engine().generate(PROMPT, allowed_token_ids=ids)


def test_the_command_line_has_a_flag_for_allowed_token_ids(target, capsys):
    flags = "--allowed-token-ids 8 --max-tokens 3 --draft none --chunk-tokens 16 --json"
    assert cli.main(["generate", str(target), "hi", *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == [8, 8, 8]


def test_a_banned_token_never_appears_though_it_is_drafted(engine, target):
    unbanned = engine().generate(PROMPT, max_tokens=20).token_ids
    options = {"max_tokens": 20, "logit_bias": {unbanned[3]: -np.inf}}
    out = tiny.scripted(target, [PROMPT + unbanned], None).generate(PROMPT, **options)
    assert unbanned[3] not in out.token_ids
    tiny.assert_same(out, engine().generate(PROMPT, **options))


@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-50}, {"min_p": 1}], ids=str)
def test_extreme_options_are_greedy(engine, options):
    out = engine("model").generate(PROMPT, **{"temperature": 50, "max_tokens": 12, **options})
    assert out.token_ids == engine().generate(PROMPT, max_tokens=12).token_ids


def test_logprobs_are_computed_only_while_a_running_request_wants_them(engine, monkeypatch):
    outputs, runner = [], type(engine().core.runner)
    run = runner.run

    def record(self, program, *args, **static):
        results = run(self, program, *args, **static)
        outputs.extend([results] * (program is step.decode))
        return results

    monkeypatch.setattr(runner, "run", record)
    engine().generate([1], max_tokens=3, temperature=0.6, top_k=20, top_p=0.95)
    assert [output.logprobs for output in outputs] == [None, None]
    outputs.clear()
    engine().generate([[1], [2]], [SamplingParams(max_tokens=3, logprobs=1), SamplingParams(max_tokens=5, top_p=0.9)])
    assert [bool(np.any(output.logprobs.top_values)) for output in outputs] == [True, True, False, False]


def test_samples_differ_by_index_and_seed_and_repeat_with_the_seed(engine):
    first, again, other = (engine("model").generate(PROMPT, n=3, seed=seed, max_tokens=12) for seed in (1, 1, 2))
    assert [out.token_ids for out in first] == [out.token_ids for out in again]
    assert len({tuple(out.token_ids) for out in first + other}) == 6
    assert first[0].token_ids == engine().generate(PROMPT, seed=1, max_tokens=12).token_ids
    assert len({tuple(engine().generate(PROMPT, temperature=1, max_tokens=12).token_ids) for _ in range(3)}) == 3
