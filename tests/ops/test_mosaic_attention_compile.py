"""Compiles the Mosaic GPU kernels of an attention layer for an H100. Nothing is executed, and PyTorch is not needed."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest

from benchmarks import shapes
from benchmarks.gpu import audit
from benchmarks.gpu.compiler import build
from jaxspec.config import PAGE_SIZE
from jaxspec.ops import pallas_backends
from tests.conftest import cases
from tests.ops.test_attention import FAMILIES

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.optimised_code,
    pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin exists only for Linux"),
    pytest.mark.skipif("mosaic" not in pallas_backends.installed(), reason="This JAX is too old for these kernels"),
]
HEADS = {64: (9, 3), 128: (32, 8), 256: (24, 4), 512: (8, 1)}  # Each head size has a real model's heads and KV heads.


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def kernel_names(built):
    return sorted(name.rpartition("_")[0] for name in built.spilled_bytes)


def build_attention(dump, queries, pages, sinks=None, **options):
    """A bidirectional block has anchors, as DFlash's has."""
    per_row = array("int32", len(queries))
    args = queries, pages, array("int32", len(queries), 40960 // PAGE_SIZE), per_row, per_row
    kernel = pallas_backends.load("mosaic", "paged_attention", interpret=False)
    assert kernel.serves(*args, scale=0.1, sinks=sinks, **options)

    def attend(sinks, *args):
        return kernel.run(*args, scale=0.1, anchors=args[-2] if "causal" in options else None, sinks=sinks, **options)

    return build("NVIDIA H100", jax.jit(attend), (sinks, *args), dump)


@pytest.mark.parametrize("dim", HEADS)
@pytest.mark.parametrize(
    ("batch", "width", "options", "has_partials"),
    [
        pytest.param(32, 5, {}, True, id="verify"),
        pytest.param(1, 512, {}, False, id="prompt"),
        pytest.param(1, 1, {}, True, id="decode", marks=pytest.mark.exhaustive),
        pytest.param(2, 16, {"causal": False, "window": 1024}, True, id="block", marks=pytest.mark.exhaustive),
        pytest.param(32, 16, {"window": 1024}, False, id="packed prompts", marks=pytest.mark.exhaustive),
    ],
)
def test_attention_compiles_without_spills_and_a_prompt_chunk_stores_no_partials(
    tmp_path, dim, batch, width, options, has_partials
):
    heads, kv_heads = HEADS[dim]
    queries, pages = array("bfloat16", batch, width, heads, dim), array("bfloat16", 999, 2, kv_heads, PAGE_SIZE, dim)
    built = build_attention(tmp_path, queries, pages, **options)
    assert kernel_names(built) == ["merge_splits"] * has_partials + ["paged_attention"]
    assert set(built.spilled_bytes.values()) == {0}
    assert (built.compiled.memory_analysis().temp_size_in_bytes > 2 * queries.size) == has_partials


@pytest.mark.parametrize("window", cases([128, None], [128]))
@pytest.mark.parametrize(
    ("batch", "width"), [pytest.param(32, 5, marks=pytest.mark.exhaustive), (1, 512)], ids=["verify", "prompt"]
)
def test_the_attention_of_gpt_oss_compiles_without_spills(tmp_path, batch, width, window):
    queries, pages = array("bfloat16", batch, width, 64, 64), array("bfloat16", 999, 2, 8, PAGE_SIZE, 64)
    built = build_attention(tmp_path, queries, pages, array("float32", 64), window=window)
    assert set(built.spilled_bytes.values()) == {0}


@pytest.mark.parametrize("heads", cases([8, 16, 20, 64, 128], [20]))
@pytest.mark.parametrize(
    ("batch", "width", "has_partials"),
    [
        pytest.param(1, 5, True, id="one request"),
        pytest.param(1, 512, False, id="prompt"),
        pytest.param(32, 5, True, id="verify", marks=pytest.mark.exhaustive),
        pytest.param(1, 1, True, id="decode", marks=pytest.mark.exhaustive),
        pytest.param(32, 16, False, id="packed prompts", marks=pytest.mark.exhaustive),
    ],
)
def test_latent_attention_compiles_without_spills(tmp_path, heads, batch, width, has_partials):
    queries, pages = array("bfloat16", batch, width, heads, 576), array("bfloat16", 9999, 1, 1, PAGE_SIZE, 576)
    built = build_attention(tmp_path, queries, pages, value_dim=512)
    assert kernel_names(built) == ["merge_splits"] * has_partials + ["paged_attention"]
    assert set(built.spilled_bytes.values()) == {0}
    if not has_partials:  # Each of the 132 programs has only its own tile of merged values.
        assert built.compiled.memory_analysis().temp_size_in_bytes < 133 * 64 * 512 * 4


@pytest.mark.parametrize(("dim", "value_dim"), [(30, 22), (128, 64), (544, 512), (640, 512)])
def test_latent_attention_declines_what_it_cannot_compile(dim, value_dim):
    serves = pallas_backends.load("mosaic", "paged_attention", interpret=False).serves
    queries, pages = array("bfloat16", 1, 5, 8, dim), array("bfloat16", 9, 1, 1, PAGE_SIZE, dim)
    assert not serves(queries, pages, None, None, None, scale=1, value_dim=value_dim)


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 128), ("bfloat16", 96), ("bfloat16", 1024)])
def test_attention_declines_what_it_cannot_compile(dtype, dim):
    serves = pallas_backends.load("mosaic", "paged_attention", interpret=False).serves
    assert not serves(array(dtype, 1, 5, 8, dim), array(dtype, 9, 2, 2, PAGE_SIZE, dim), None, None, None, scale=1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "terms"), [("float32", 4), ("bfloat16", 1)], ids=["a step", "a prompt chunk"])
def test_norm_rope_write_compiles_without_spills_and_writes_in_place(tmp_path, family, dtype, terms):
    layout, dim, pairs, has_norms, normalise_values = FAMILIES[family]
    pages = array("bfloat16", 999, 2, len(layout.keys), PAGE_SIZE, dim)
    per_token, angles, gain = array("int32", 2, 5), array("float32", 2, 5, 1, pairs), array("float32", dim)
    args = array(dtype, terms, 2, 5, layout.values.stop, dim), pages, (per_token, per_token), (angles, angles)
    args += ((gain, gain) if has_norms else (None, None),)
    kernel = pallas_backends.load("mosaic", "norm_rope_write", interpret=False)
    options = {"layout": layout, "dtype": pages.dtype, "epsilon": 1e-6, "normalise_values": normalise_values}
    assert kernel.serves(*args, **options)

    built = build("NVIDIA H100", jax.jit(functools.partial(kernel.run, **options), donate_argnums=1), args, tmp_path)
    assert list(built.spilled_bytes.values()) == [0]
    memory = built.compiled.memory_analysis()
    assert memory.temp_size_in_bytes < pages.size < memory.alias_size_in_bytes


@pytest.mark.parametrize("size", [128, 2688, 4096, 8192])
def test_the_norm_compiles_without_spills(tmp_path, size):
    kernel = pallas_backends.load("mosaic", "normalise", interpret=False)
    x, gain = array("bfloat16", 1, 5, size), array("float32", size)
    assert kernel.serves(x, 1e-6, gain)
    built = build("NVIDIA H100", jax.jit(lambda x, gain: kernel.run(x, 1e-6, gain)), (x, gain), tmp_path)
    assert list(built.spilled_bytes.values()) == [0]


@pytest.mark.parametrize("drafter", [None, pytest.param("EAGLE-3", marks=pytest.mark.exhaustive)])
def test_a_layer_of_qwen3_8b_takes_at_most_12_launches_and_moves_little_but_its_weights(drafter):
    models = (shapes.TARGETS["Qwen3-8B"] | {"num_hidden_layers": layers} for layers in (1, 2))
    one, two = (audit.audit(audit.abstract_models(model, drafter), audit.OPTIONS["greedy"]) for model in models)
    assert 0 < two["launches"] - one["launches"] <= 12
    assert (two["command_buffers"], two["outside_them"], two["spilled_bytes"]) == (1, 0, 0)
    weights, cache = 2 * 4096 * (6144 + 4096 + 3 * 12288), 2 * 2 * 1024 * audit.CONTEXT
    assert 1 < 1e9 * (two["gigabytes_moved"] - one["gigabytes_moved"]) / (weights + cache) <= 1.05
