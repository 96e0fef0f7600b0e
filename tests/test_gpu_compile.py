"""The Pallas kernels, and the whole step at a real model's size, compile for real cards. Nothing here runs."""

import functools
import math
import re
import sys

import jax
import jax.numpy as jnp
import pytest
import transformers
from flax import nnx

from jaxspec import runner, step
from jaxspec.cache import PAGE_SIZE, Layout
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.layers.weights import Compute, Matrix
from jaxspec.ops.kernels import pallas_kernels
from jaxspec.pallas_kernels import local_argmax
from jaxspec.targets import qwen3
from tests.gpu_compiler import CARDS, build

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin exists only for Linux"),
    pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning"),
]
KERNELS = pallas_kernels(interpret=False)
QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_06B = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dim", [64, 96, 128, 256, 512])
@pytest.mark.parametrize(
    ("width", "options"),
    [(5, {}), (16, {"causal": False, "window": 1024}), (512, {})],
    ids=["verify", "block", "prompt"],
)
def test_attention_compiles_without_spills(tmp_path, card, dtype, dim, width, options):
    per_row = array("int32", 2)
    args = (
        array(dtype, 2, width, 16, dim),
        array(dtype, 999, 2, 4, PAGE_SIZE, dim),
        array("int32", 2, 512),
        per_row,
        per_row,
    )
    attend = jax.jit(functools.partial(KERNELS.paged_attention, scale=0.1, **options))
    assert list(build(card, attend, args, tmp_path).spilled_bytes.values()) == [0]


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("rows", "hidden", "reduced"), [(1, 576, False), (5, 4096, True), (160, 4096, False)])
def test_local_argmax_compiles_without_spills_or_logits(tmp_path, card, dtype, rows, hidden, reduced):
    outputs = 32000 if reduced else 151936

    def choose(*args):
        return KERNELS.local_argmax(*args[:4], vocab_size=151669, soft_cap=30.0 if reduced else None, token_ids=args[4])

    args = array(dtype, rows, hidden), array(dtype, outputs, hidden), array("float32", rows), array("uint32", rows, 2)
    built = build(card, jax.jit(choose), (*args, array("int32", outputs) if reduced else None), tmp_path)
    assert list(built.spilled_bytes.values()) == [0]
    assert built.compiled.memory_analysis().temp_size_in_bytes < 4 * rows * outputs


def test_oversized_tiles_show_up_as_spills(tmp_path, monkeypatch):
    monkeypatch.setattr(local_argmax, "choose_tiling", lambda *args: local_argmax.Tiling(128, 256, 16))
    args = array("bfloat16", 256, 64), array("bfloat16", 512, 64), array("float32", 256), array("uint32", 256, 2)
    choose = jax.jit(functools.partial(KERNELS.local_argmax, vocab_size=512))
    (spilled,) = build("NVIDIA H100", choose, args, tmp_path).spilled_bytes.values()
    assert spilled > 0


def abstract_qwen3(**shape):
    model = qwen3.build(transformers.Qwen3Config(**QWEN3, **shape), Compute(KERNELS, jnp.dtype("bfloat16")))
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, Matrix):
            variable.set_value(array("bfloat16", *variable.shape))
    return model


@pytest.mark.parametrize(
    ("program", "rows", "bucket"),
    [
        (step.decode, 1, step.Bucket(5, None)),
        (step.decode, 8, step.Bucket(5, 32)),
        (step.prefill, 1, step.Bucket(512, None)),
    ],
    ids=["decode", "decode with full logits", "prefill"],
)
def test_the_step_of_qwen3_8b_compiles_for_an_h100_and_updates_its_cache_in_place(tmp_path, program, rows, bucket):
    target = abstract_qwen3(**QWEN3_8B)
    assert sum(math.prod(weight.shape) for weight in jax.tree.leaves(nnx.state(target))) == 8_190_735_360
    models = step.Models(target, DraftModel(abstract_qwen3(**QWEN3_06B, tie_word_embeddings=True)))
    layout = Layout(pages=8192, slots=8, max_context=40960)
    structure, weights = runner.flatten(models)
    state = jax.eval_shape(lambda: step.init_state(models, layout))
    args = [weights, state, step.Batch(array("int32", rows), array("int32", rows, layout.table_width))]
    args += [array("int32", rows)] if program is step.prefill else []
    compiled, spilled_bytes = build("NVIDIA H100", runner.jitted(program, structure, bucket=bucket), args, tmp_path)

    assert set(spilled_bytes.values()) == {0}
    assert any("paged_attention" in name for name in spilled_bytes)
    assert any("local_argmax" in name for name in spilled_bytes) == (bucket.top_logprobs is None)
    memory, layer_bytes = compiled.memory_analysis(), 2 * state.cache[0].size
    assert memory.alias_size_in_bytes >= (36 + 28) * layer_bytes
    assert memory.temp_size_in_bytes < layer_bytes / 2
    pool_shapes = f"{layout.pages + 1},2,8,16,128|{state.cache[0].size // 128},128"
    assert not re.search(rf"bf16\[({pool_shapes})\]\S* (copy|transpose)\(", compiled.as_text())
