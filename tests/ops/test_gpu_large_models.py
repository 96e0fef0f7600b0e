"""Compiles the step of the largest published models for the GPUs that can hold them. Nothing is executed."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from benchmarks import shapes
from benchmarks.gpu.compiler import CARDS, abstract, abstract_devices, build
from jaxspec.config import CacheConfig
from jaxspec.decoding import programs, step
from jaxspec.distributed.sharding import AXIS, Shards
from jaxspec.drafters.ngram import NGram
from jaxspec.layers.experts import Experts
from jaxspec.layers.weights import Compute
from jaxspec.numerics.groups import MXFP4_GROUP, Grouped
from jaxspec.ops.kernels import pallas_kernels
from tests.ops import test_gpu_compile
from tests.ops.test_gpu_compile import FUSED, array, total_bytes

pytestmark = [*test_gpu_compile.pytestmark, pytest.mark.exhaustive]
# Each model has its drafter, its card, the number of cards, and the gigabytes of weights on each.
MODELS = {
    "DeepSeek-V3": ("mtp", "NVIDIA H200", 16, 87.5),
    "GLM-4.7-Flash": ("mtp", "NVIDIA H100", 1, 61.2),
    "gpt-oss-20b": (None, "NVIDIA H100", 1, 13.8),
}
CACHE_CONFIG = CacheConfig(pages=8192, slots=8, max_context=40960, longest_write=512)


def with_mxfp4_experts(target):
    for experts in [node for _, node in nnx.iter_graph(target) if isinstance(node, Experts)]:
        for stack in (experts.up_proj, experts.down_proj):
            *rows, inputs = stack.shape
            stack.set_value(Grouped(*(array("uint8", *rows, inputs // each) for each in (2, MXFP4_GROUP)), None))
    return target


@pytest.mark.parametrize("program", ["decode", "prefill"])
@pytest.mark.parametrize("name", MODELS)
def test_the_step_compiles_and_fits_in_memory(tmp_path, name, program):
    """The decode step has every layer. A prompt chunk has one of each kind, since further ones repeat their code."""
    (draft, card, count, gigabytes), fields = MODELS[name], shapes.TARGETS[name]
    if program == "prefill":
        fields = fields | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    target, head = shapes.plans(fields, draft, Compute(pallas_kernels(False), jnp.dtype("bfloat16"), Shards(count)))
    target = abstract(target)
    models = step.Models(target, abstract(head)) if head else step.Models(with_mxfp4_experts(target), NGram())
    mesh = jax.sharding.Mesh(abstract_devices(card, count), (AXIS,)) if count > 1 else None

    def on_mesh(shard, spec):
        if not mesh:
            return shard
        shape = (count * shard.shape[0], *shard.shape[1:]) if spec else shard.shape
        return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=jax.NamedSharding(mesh, spec))

    structure, weights = programs.flatten(models)
    state = jax.eval_shape(lambda: step.init_state(models, CACHE_CONFIG))
    args = [
        [*map(on_mesh, weights, structure.specs)],
        jax.tree.map(lambda part: on_mesh(part, jax.P(AXIS)), programs.FlatState.of(state)),
        step.Batch(array("int32", 1), array("int32", 1, CACHE_CONFIG.table_width)),
        *[array("int32", 1)] * (program == "prefill"),
    ]
    bucket = step.Bucket(512 if program == "prefill" else 4, FUSED, 32)
    jitted = programs.jitted(getattr(step, program), structure, mesh, bucket=bucket)
    compiled, spilled_bytes, _ = build(card, jitted, args, tmp_path, mesh)

    assert set(spilled_bytes.values()) == {0}
    assert any("paged_attention" in kernel for kernel in spilled_bytes)
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= total_bytes(state)
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 0.95 * CARDS[card].memory
    for pages in {leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim == 5}:
        cache_shapes = f"{','.join(map(str, pages))}|{math.prod(pages[:-1])},{pages[-1]}"
        assert not re.search(rf"bf16\[({cache_shapes})\]\S* (copy|transpose)\(", compiled.as_text())
    if program == "decode":
        assert total_bytes(weights) / 1e9 == pytest.approx(gigabytes, abs=0.1)
