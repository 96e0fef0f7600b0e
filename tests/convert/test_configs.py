"""Checks that no field of a target's config is ignored or overruled without a word."""

import contextlib

import numpy as np
import pytest
import transformers

import jaxspec
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.errors import JaxspecWarning
from jaxspec.layers.weights import SHAPES_ONLY
from tests.oracles import gemma4, qwen
from tests.oracles.targets import text_config
from tests.support import tiny

BASE = {"rope_type": "default", "rope_theta": 1e6}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
SCALED = {"rope_parameters": BASE | YARN | {"rope_type": "yarn"}}


def attention(folder, layer=0):
    return open_model(Source(folder, None, "model")).abstract_model(SHAPES_ONLY).layers[layer].mixer.config


def assert_rotates_like(rotary, fields):
    """Compares with the rotary embedding that transformers builds from these config fields."""
    expected = transformers.AutoModel.from_config(text_config(fields)).rotary_emb
    np.testing.assert_allclose(rotary.frequencies, expected.inv_freq, rtol=1e-5)
    assert rotary.gain == pytest.approx(expected.attention_scaling)


# Each case has the config's fields, the fields that say the same without ambiguity (None if transformers reads the
# config as it is meant), and the warning.
ROPE_CASES = {
    "a flat base that agrees": ({"rope_parameters": BASE, "rope_theta": 1e6}, None, None),
    "a flat base that disagrees": (
        {"rope_parameters": BASE, "rope_theta": 1e4},
        None,
        "sets rope_theta to 10000.0, but rope_parameters.rope_theta = 1000000.0 is used",
    ),
    "yarn by hand": ({"rope_parameters": BASE, "rope_scaling": YARN | {"rope_type": "yarn"}}, SCALED, None),
    "yarn by hand, with the older key": (
        {"rope_parameters": BASE, "rope_scaling": YARN | {"type": "yarn"}},
        SCALED,
        None,
    ),
    "two scalings": (
        {"rope_parameters": BASE | {"rope_type": "linear", "factor": 4.0}, "rope_scaling": YARN | {"type": "yarn"}},
        SCALED,
        "rope_parameters.rope_type to 'linear', but rope_scaling.rope_type = 'yarn' is used",
    ),
    "two keys for the type": ({"rope_parameters": BASE | {"type": "yarn"}}, None, "'yarn', but rope_type = 'default'"),
    "a flat original context": (
        SCALED | {"original_max_position_embeddings": 128},
        None,
        "original_max_position_embeddings = 128 is used",
    ),
}


@pytest.mark.parametrize("case", ROPE_CASES)
def test_rope_settings_in_several_places_are_combined_or_reported(target, tmp_path, case):
    (fields, meant, message), folder = ROPE_CASES[case], tiny.clone(target, tmp_path)
    tiny.edit_json(folder / "config.json", **fields)
    with pytest.warns(JaxspecWarning, match=message) if message else contextlib.nullcontext():
        converted = jaxspec.convert_checkpoint(folder, tmp_path / "out").out
        for one in folder, converted:
            assert_rotates_like(attention(one).rotary, tiny.read_json(target / "config.json") | (meant or fields))


def test_yarn_by_hand_in_a_text_config_keeps_the_base_and_the_rotated_share(tmp_path):
    path = qwen.save_qwen3_5(tmp_path, steps=0) / "config.json"
    text, scaling = tiny.read_json(path)["text_config"], YARN | {"rope_type": "yarn"}
    text["rope_parameters"]["partial_rotary_factor"] = 0.5
    tiny.edit_json(path, text_config=text | {"rope_scaling": scaling})
    assert_rotates_like(attention(tmp_path, 2).rotary, text | {"rope_parameters": text["rope_parameters"] | scaling})
    tiny.edit_json(path, text_config=text, rope_scaling=scaling)
    with pytest.warns(JaxspecWarning, match="rope_scaling outside text_config"):
        assert_rotates_like(attention(tmp_path, 2).rotary, text)


def test_flat_rope_settings_beside_those_of_each_layer_type_are_reported(tmp_path, assert_refused):
    path = gemma4.save_gemma4(tmp_path, "31b", multimodal=False) / "config.json"
    tiny.edit_json(path, rope_theta=7.0, rope_scaling=None)
    with pytest.warns(JaxspecWarning, match="sets rope_theta, but each layer type's own"):
        assert attention(tmp_path).rotary.base == 100
    tiny.edit_json(path, rope_theta=..., rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert_refused(tmp_path, "rope_scaling names no layer type")


@pytest.mark.parametrize(
    ("family", "fields"),
    [("llama", {"sliding_window": 8}), ("qwen3", {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2})],
)
def test_a_sliding_window_that_has_no_effect_is_reported(tmp_path, family, fields):
    tiny.edit_json(tiny.save(tiny.model(family), tmp_path) / "config.json", **fields)
    with pytest.warns(JaxspecWarning, match="sliding_window"):
        assert attention(tmp_path).window is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}, "sliding_window": 16}, "sliding_window"),
    ],
)
def test_a_field_that_changes_what_transformers_computes_is_refused(target, tmp_path, assert_refused, fields, message):
    tiny.edit_json((folder := tiny.clone(target, tmp_path)) / "config.json", **fields)
    assert_refused(folder, message)
