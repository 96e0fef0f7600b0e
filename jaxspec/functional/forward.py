"""The target's logits for whole sequences, as a differentiable function."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.decoding import programs
from jaxspec.errors import PromptError
from jaxspec.functional import arguments, gradients, meshes
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import Compute, Matrix, split_of
from jaxspec.models.base import Target, check_target
from jaxspec.ops import differentiable
from jaxspec.ops.kernels import Kernels
from jaxspec.ops.norm_rope_write import norm_rope_write
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_array_rules

# The layers run as they do in an engine, except that a layer's keys and values take the place of its pages.
WHOLE_SEQUENCES = Kernels(
    allocate=lambda shape, dtype: jnp.zeros(0),
    expert_matmul=differentiable.expert_matmul,  # type: ignore[arg-type]
    paged_attention=differentiable.attention,
    write_latents=differentiable.keep_latents,
    norm_rope_write=functools.partial(norm_rope_write, write_pages=differentiable.keep_entries),
)


def forward(target: Target, token_ids: Any, *, remat: bool = False) -> jax.Array:
    """Returns the float32 logits [batch, length, vocab] of what follows each of token_ids [batch, length].

    It is pure, so it runs inside `jax.jit`. Pad on the right, which changes no earlier position. It has a gradient
    unless the weights are quantised, or packed for the CPU kernels: on a CPU, load with `kernels="xla"`.

    Args:
        target: `models.target` from `jaxspec.load`.
        token_ids: An id outside the vocabulary is an error. If the ids are traced, it is clipped instead.
        remat: If true, a gradient keeps only each layer's input, and runs the layer again.
    """
    check_target(target)
    token_ids = arguments.integers("token_ids", token_ids, "[batch, length]")
    arguments.check_range("token_ids", token_ids, 0, target.vocab_size - 1)
    if (length := token_ids.shape[1]) > target.max_context:
        raise PromptError(
            f"token_ids has {length} tokens in a row, but the model's limit is {target.max_context}. With LongRoPE, "
            "load's max_context raises it."
        )
    structure, weights = programs.flatten(target)
    token_ids = token_ids.astype(np.int32)
    with default_array_rules():
        return _forward(weights, token_ids, structure, validation.boolean("remat", remat))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _forward(weights: list[jax.Array], token_ids: jax.Array, structure: programs.Structure, remat: bool) -> jax.Array:
    target = structure.merge(weights)
    kernels, shards, obstacle = WHOLE_SEQUENCES, target.head.shards, _obstacle_to_gradient(target)
    if obstacle:  # Only the target's own kernels can read its matrices.
        own = {name: getattr(target.head.compute.kernels, name) for name in ("matmul", "expert_matmul", "take_rows")}
        kernels = dataclasses.replace(kernels, **own)

    def run(weights: list[jax.Array], token_ids: jax.Array) -> jax.Array:
        return _logits(_adapted(structure.merge(weights), kernels, remat), token_ids)

    function = meshes.tensor_parallel(run, shards.count, structure.specs) if shards.count > 1 else run
    function = gradients.refused(function, obstacle) if obstacle else function
    return meshes.with_auto_axes(function, weights, token_ids, jax.typeof(token_ids).sharding.spec)


def _logits(target: Target, token_ids: jax.Array) -> jax.Array:
    batch, length = token_ids.shape
    cache = target.init_cache(CacheConfig(pages=1, slots=1, max_context=length, longest_write=length))
    zeros = jnp.zeros(batch, jnp.int32)  # A row that starts at position 0 reads nothing from its slot or its pages.
    features, _, _ = target(token_ids, cache, AttentionMetadata(zeros, zeros[:, None], zeros, zeros + length))
    logits, shards = target.head.local_logits(features.hidden, target.vocab_size), target.head.shards
    return shards.sum(jnp.where(jnp.isneginf(logits), 0, logits)) if shards.count > 1 else logits


def _adapted(target: Any, kernels: Kernels, remat: bool) -> Target:
    """Changes a copy of the caller's module, so that it runs these kernels and has the right gradient on each shard."""
    for _, node in list(nnx.iter_graph(target)):
        if isinstance(node, nnx.Module):
            for name, value in list(vars(node).items()):
                if isinstance(value, Kernels):
                    setattr(node, name, kernels)
                elif isinstance(value, Compute):
                    setattr(node, name, dataclasses.replace(value, kernels=kernels))
        elif (split := split_of(node)) and split.has_copies and isinstance(node.get_value(), jax.Array):
            node.set_value(gradients.summed_over_copies(node.get_value(), split))
    if remat:
        target.layers = nnx.List(map(gradients.Rematerialised, target.layers))
    return target


def _obstacle_to_gradient(target: Any) -> str | None:
    matrices = (node.get_value() for _, node in nnx.iter_graph(target) if isinstance(node, Matrix))
    if not all(isinstance(matrix, jax.Array) for matrix in matrices):
        return "its weights are quantised. Load an unquantised checkpoint, without quantize"
    if target.head.compute.kernels.are_native:
        return 'its weights are packed for the CPU kernels. Load it with kernels="xla"'
    return None
