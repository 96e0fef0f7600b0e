"""Checks that the layers, and not the names of their weights, decide where a 4-bit model spends more bits."""

import pytest
from flax import nnx

from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.convert.matrices import choose_rounding
from jaxspec.layers.weights import SHAPES_ONLY, Matrix
from tests.oracles import nemotron_h
from tests.support import tiny


def roundings(folder):
    nodes = nnx.iter_graph(open_model(Source(folder, None, "model")).abstract_model(SHAPES_ONLY))
    return {".".join(map(str, path)): choose_rounding(node, 4) for path, node in nodes if isinstance(node, Matrix)}


def test_a_llama_has_smaller_groups_in_attention_and_8_bits_in_its_last_mlp(tmp_path):
    assert roundings(tiny.save(tiny.model(hidden_size=64, intermediate_size=128), tmp_path)) == {
        "embed_tokens.weight": (8, 64),
        "layers.0.mixer.qkv_proj.weight": (4, 32),
        "layers.0.mixer.o_proj.weight": (4, 64),
        "layers.0.mlp.gate_up_proj.weight": (4, 64),
        "layers.0.mlp.down_proj.weight": (4, 64),
        "layers.1.mixer.qkv_proj.weight": (4, 32),
        "layers.1.mixer.o_proj.weight": (4, 64),
        "layers.1.mlp.gate_up_proj.weight": (8, 64),
        "layers.1.mlp.down_proj.weight": (8, 128),
        "lm_head.weight": (8, 64),
    }


@pytest.mark.parametrize(("kinds", "bits"), [(["mamba", "moe"], 8), (["moe", "mamba"], 4)])
def test_the_last_layer_of_a_nemotron_keeps_8_bits_if_it_is_an_mlp(tmp_path, kinds, bits):
    chosen = roundings(nemotron_h.save_nemotron_h(tmp_path, layers_block_type=kinds))
    assert {rounding.bits for path, rounding in chosen.items() if path.startswith("layers.1.")} == {bits}
