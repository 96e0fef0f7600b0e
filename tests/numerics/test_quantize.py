"""Tests int8 weights and the trimmed LM head. The reference is transformers, on weights rounded to int8 in PyTorch."""

import numpy as np
import pytest
import torch

import jaxspec
from jaxspec import loader
from tests.conftest import cases
from tests.oracles import qwen
from tests.oracles.targets import target_logits
from tests.support import pairs, tiny, weights
from tests.support.gpu_emulation import bfloat16_activations
from tests.support.steering import check_draft_logits

BATCH_OF_ONE = tiny.USUAL | {"max_batch": 1}


def rounded_copy(folder, destination, scale_bits=24):
    """The integer kernels keep 16 significant bits of a scale."""

    def to_int8_and_back(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                scales = tensor.float().abs().amax(1, keepdim=True) / 127
                fractions, exponents = scales.double().frexp()
                kept = torch.ldexp((fractions * 2**scale_bits + 0.5).floor(), exponents - scale_bits).float()
                tensor = (tensor.float() / scales).round() * kept
            tensors[name] = tensor.float()

    tiny.edit_tensors(copy := tiny.clone(folder, destination), to_int8_and_back)
    return copy


def has_int8(engine):
    return 8 in weights.bits_by_path(engine.core.runner.models).values()


@pytest.fixture
def _exact_activations(monkeypatch):
    """The oracle rounds only weights. tests/ops/test_grouped_weights.py checks how one term rounds activations."""
    monkeypatch.setattr(loader, "FAST_TERMS", 3)


@pytest.fixture(scope="module")
def bf16_model(tmp_path_factory):
    return tiny.save(tiny.model().to(torch.bfloat16), tmp_path_factory.mktemp("half"))


BACKENDS = {"cpu": {}, "xla": {"kernels": "xla"}, "pallas": {"kernels": "pallas-interpret"}}
BACKENDS |= {"sharded": {"tensor_parallel": 2}}


@pytest.mark.parametrize("backend", cases(BACKENDS, ["cpu", "sharded"]))
def test_an_int8_target_matches_transformers_on_rounded_weights(target, tmp_path, backend):
    engine, prompt = jaxspec.Engine(target, quantize="int8", **BATCH_OF_ONE, **BACKENDS[backend]), tiny.prompt(20)
    out = engine.generate(prompt, max_tokens=20, logprobs=3)
    tiny.assert_matches_reference(rounded_copy(target, tmp_path), prompt, out)
    assert engine.generate(prompt, max_tokens=20).token_ids == out.token_ids


@pytest.mark.parametrize(
    "name",
    cases(["mtp, moe", "assistant", "dflash", "dspark, rnn", "dflash2", "eagle3", "mtp, nemotron", "speech"], []),
)
def test_int8_speculation_matches_plain_decoding_and_stays_close_to_unquantised(pair, name):
    options = {"max_tokens": 60, "seed": 0, "temperature": 3, "logprobs": 0, "prompt_logprobs": 0}
    out, plain, unquantised = (
        pair(name).engine(draft, quantize=quantize, **BATCH_OF_ONE).generate(tiny.prompt(40), **options)
        for draft, quantize in [(..., "int8"), (None, "int8"), (None, "none")]
    )
    tiny.assert_same(out, plain)
    int8_logprobs, exact_logprobs = (
        [next(iter(one.values())) for one in run.prompt_logprobs[1:] if one] for run in (out, unquantised)
    )
    assert 0 < np.median(np.abs(np.subtract(int8_logprobs, exact_logprobs))) < 0.1
    assert out.stats.accepted[0]


def test_only_a_16_bit_drafter_is_quantised_by_default(target, bf16_model):
    def is_quantised(draft, **options):
        return has_int8(jaxspec.Engine(bf16_model, draft, **options))

    assert is_quantised(bf16_model)
    assert is_quantised(target, dtype="bfloat16")
    assert not any(is_quantised(draft) for draft in (target, "ngram", None))
    assert not any(
        is_quantised(bf16_model, **one) for one in ({"quantize": "none"}, {"dtype": "float32"}, {"kernels": "xla"})
    )


@bfloat16_activations()
def test_a_gpu_quantises_and_trims_a_drafter_by_default(bf16_model, monkeypatch):
    monkeypatch.setattr(loader, "TRIMMED_SIZE", 32)
    engine = jaxspec.Engine(bf16_model, bf16_model, kernels="pallas-interpret")
    target_head, draft_head = engine.loaded.target.head, engine.loaded.drafter.model.head
    assert (target_head.weight.dtype.name, target_head.trimmed_size) == ("bfloat16", 0)
    assert (draft_head.weight.get_value().values.dtype.name, draft_head.trimmed_size) == ("int8", 32)
    assert not has_int8(jaxspec.Engine(bf16_model, bf16_model, kernels="pallas-interpret", quantize="none"))


@pytest.mark.usefixtures("_exact_activations")
def test_an_int8_draft_changes_no_output_and_drafts_as_the_rounded_model(bf16_model, tmp_path):
    options = {"max_tokens": 100, "seed": 1, "logprobs": 1}
    plain, out, expected = (
        jaxspec.Engine(bf16_model, draft, **BATCH_OF_ONE).generate([1], **options)
        for draft in (None, bf16_model, rounded_copy(bf16_model, tmp_path, scale_bits=16))
    )
    assert (out.token_ids, out.logprobs) == (plain.token_ids, plain.logprobs)
    assert out.stats.tokens_by_step == expected.stats.tokens_by_step
    assert 0.5 < out.stats.acceptance[-1] < 1


@pytest.mark.exhaustive
@pytest.mark.usefixtures("_exact_activations")
def test_a_draft_model_quantised_by_default_has_the_logits_of_its_rounded_weights(bf16_model, tmp_path):
    oracle = rounded_copy(bf16_model, tmp_path, scale_bits=16)
    pair = pairs.Pair(bf16_model, bf16_model, lambda tokens, drafts: target_logits(oracle, tokens + drafts)[-1])
    check_draft_logits(pair, quantize="auto")


@pytest.mark.exhaustive
def test_an_int8_mtp_head_has_the_logits_of_its_rounded_weights(tmp_path):
    """The weights are rounded to int8 beforehand, so quantising them again changes nothing."""
    folder = rounded_copy(qwen.save_mimo(tmp_path / "original"), tmp_path)
    pair = pairs.Pair(folder, "mtp", lambda tokens, drafts: qwen.mtp_logits(folder, tokens, drafts)[-1])
    check_draft_logits(pair, quantize="int8")


def test_an_mtp_head_gets_a_trimmed_int8_copy_of_the_targets_lm_head(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "TRIMMED_SIZE", 32)
    engine = jaxspec.Engine(folder := qwen.save_mimo(tmp_path), dtype="bfloat16", **BATCH_OF_ONE)
    target_head, draft_head = engine.loaded.target.head, engine.loaded.drafter.vocabulary.lm_head
    assert (target_head.weight.dtype.name, target_head.trimmed_size) == ("bfloat16", 0)
    assert (weights.bits_by_path(draft_head), draft_head.trimmed_size) == ({"weight": 8}, 32)
    options = {"max_tokens": 40, "seed": 1, "logprobs": 1}
    expected = jaxspec.generate(folder, [1], draft=None, dtype="bfloat16", **BATCH_OF_ONE, **options)
    tiny.assert_same(engine.generate([1], **options), expected)


@pytest.mark.parametrize("logprobs", [None, 0], ids=["fused", "full"])
def test_the_full_lm_head_replaces_the_trimmed_one_for_text_with_high_ids(tmp_path, monkeypatch, logprobs):
    monkeypatch.setattr(loader, "TRIMMED_SIZE", 128)
    folder = tiny.save(tiny.chain([1, 2, 3, 200, 4, 5, 6]).to(torch.bfloat16), tmp_path)
    engine = jaxspec.Engine(folder, folder, **BATCH_OF_ONE)
    low, high = (engine.generate([*[filler] * 30, 1], max_tokens=6, logprobs=logprobs) for filler in (9, 209))
    assert low.token_ids == high.token_ids == [2, 3, 200, 4, 5, 6]
    assert (low.stats.tokens_by_step, high.stats.tokens_by_step) == ([2, 3], [5])
