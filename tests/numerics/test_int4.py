"""Tests `quantize="int4"`. The reference is transformers, on the weights that the 4-bit codes stand for."""

import numpy as np
import pytest
import torch

import jaxspec
from jaxspec import loader
from jaxspec.numerics.groups import quantise_int4
from jaxspec.numerics.quantization import quantise
from tests.conftest import cases
from tests.support import tiny, weights
from tests.support.contract import FULL, PROMPTS, check_against_solo_plain

INT4 = tiny.USUAL | {"quantize": "int4", "max_batch": 1}


def rounded_copy(folder, destination, kernels):
    def round_matrices(tensors):
        for name, tensor in tensors.items():
            if "_proj.weight" in name:
                tensors[name] = torch.from_numpy(quantise_int4(tensor.numpy(), kernels.search_groups).widen())
            elif tensor.ndim == 2:
                values, scales = quantise(tensor.numpy())
                tensors[name] = torch.from_numpy(values * scales[:, None])

    tiny.edit_tensors(copy := tiny.clone(folder, destination), round_matrices)
    return copy


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On two devices, the boundary between the MLP's inputs falls inside a group of 64."""
    return tiny.save(tiny.model(intermediate_size=192), tmp_path_factory.mktemp("model"))


BACKENDS = {"cpu": {}, "xla": {"kernels": "xla"}, "pallas": {"kernels": "pallas-interpret"}}
BACKENDS |= {"sharded": {"tensor_parallel": 2}, "sharded, xla": {"tensor_parallel": 2, "kernels": "xla"}}


@pytest.mark.parametrize("backend", cases(BACKENDS, ["sharded"]))
def test_an_int4_target_matches_transformers_on_its_weights(model, tmp_path, monkeypatch, backend):
    monkeypatch.setattr(loader, "FAST_TERMS", 3)  # The oracle does not round activations.
    engine, prompt = jaxspec.Engine(model, None, **INT4, **BACKENDS[backend]), tiny.prompt(20)
    out = engine.generate(prompt, max_tokens=20, logprobs=3)
    tiny.assert_matches_reference(rounded_copy(model, tmp_path, engine.loaded.kernels), prompt, out)


def test_the_vocabulary_and_the_routers_keep_8_bits(pair):
    bits = weights.bits_by_path(pair("mtp, moe").engine(None, **INT4).loaded.target)
    wider = {path.split(".")[-2] for path in bits if bits[path] == 8}
    assert wider == {"embed_tokens", "lm_head", "gate", "shared_expert_gate"}
    assert set(bits.values()) == {4, 8}


def test_a_matrix_whose_inputs_fill_no_group_gets_8_bits(tmp_path):
    bits = weights.bits_by_path(
        jaxspec.Engine(tiny.save(tiny.model(intermediate_size=70), tmp_path), **INT4).loaded.target
    )
    assert (bits["layers.0.mlp.gate_up_proj.weight"], bits["layers.0.mlp.down_proj.weight"]) == (4, 8)


def test_shards_that_would_split_a_word_of_codes_are_refused(target, assert_refused):
    assert_refused(target, r"shape \[48, 72\].*Lower tensor_parallel", quantize="int4", tensor_parallel=2)


FAMILIES = ["model", "mtp, moe", "mtp, nemotron", "assistant, 26b, untied", "eagle3"]


@pytest.mark.parametrize("name", cases(FAMILIES, ["mtp, moe"]))
def test_speculation_and_batching_change_no_result(pair, name):
    speculative = pair(name).engine(**INT4 | {"max_batch": 4, "chunk_tokens": 32})
    speculative.core.buckets.min_batch = 4
    outs = check_against_solo_plain(speculative, pair(name).engine(None, **INT4), PROMPTS, FULL, max_tokens=24)
    assert all(np.isfinite(out.logprobs).all() for out in outs if out.logprobs)
