"""Tests `quantize="int4"`. The reference is transformers, on the weights that the 4-bit codes stand for."""

import numpy as np
import pytest

import jaxspec
from jaxspec import loader
from tests.conftest import cases
from tests.oracles import qwen
from tests.support import tiny, weights
from tests.support.contract import FULL, PROMPTS, check_against_solo_plain

INT4 = tiny.USUAL | {"quantize": "int4", "max_batch": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On two devices, the boundary between the MLP's inputs falls inside a group of 64."""
    return tiny.save(tiny.model(hidden_size=64, intermediate_size=192), tmp_path_factory.mktemp("model"))


BACKENDS = {"cpu": {}, "xla": {"kernels": "xla"}, "pallas": {"kernels": "pallas-interpret"}}
BACKENDS |= {"sharded": {"tensor_parallel": 2}, "sharded, xla": {"tensor_parallel": 2, "kernels": "xla"}}


@pytest.mark.parametrize("backend", cases(BACKENDS, ["sharded"]))
def test_an_int4_target_matches_transformers_on_its_weights(model, tmp_path, monkeypatch, backend):
    monkeypatch.setattr(loader, "FAST_TERMS", 3)  # The oracle does not round activations.
    engine, prompt = jaxspec.Engine(model, None, **INT4, **BACKENDS[backend]), tiny.prompt(20)
    out = engine.generate(prompt, max_tokens=20, logprobs=3)
    tiny.assert_matches_reference(weights.int4_copy(model, tmp_path, engine.loaded.kernels), prompt, out)


def test_the_vocabulary_the_routers_and_the_last_mlp_keep_8_bits(pair):
    target = pair("mtp, moe").engine(None, **INT4).loaded.target
    bits, last_mlp = weights.bits_by_path(target), f"layers.{len(target.layers) - 1}.mlp."
    assert {bits.pop(path) for path in list(bits) if path.startswith(last_mlp)} == {8}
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


@pytest.mark.parametrize("recurrent", cases([False, True], []))
def test_speculation_on_two_devices_changes_no_result(model, tmp_path, recurrent):
    folder = qwen.save_qwen3_5(tmp_path, intermediate_size=192) if recurrent else model
    options = INT4 | {"tensor_parallel": 2}
    speculative = jaxspec.Engine(folder, folder, **options | {"max_batch": 4})
    speculative.core.buckets.min_batch = 4
    outs = check_against_solo_plain(speculative, jaxspec.Engine(folder, None, **options), PROMPTS, FULL, max_tokens=24)
    assert any(out.stats.accepted[0] for out in outs)
