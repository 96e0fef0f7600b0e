"""Functions that leave a value as it is, and change how its gradient is computed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.distributed.sharding import AXIS, Split
from jaxspec.errors import KernelError


class Rematerialised(nnx.Module):
    """A layer whose gradient keeps only its inputs, and runs it again."""

    def __init__(self, layer: Any):
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)

    def __call__(self, x: jax.Array, *args: Any) -> Any:
        return _run_layer(self.layer, x, args)


@jax.custom_vjp
def _run_layer(layer: Any, x: jax.Array, args: tuple) -> Any:
    return layer(x, *args)


def _run_layer_again(inputs: tuple[Any, jax.Array, tuple], gradients: Any) -> Any:
    layer, x, args = inputs
    # On a CPU, XLA schedules all of `jax.checkpoint`'s recomputation early, which saves no memory. Adding 0 times the
    # gradient is a false dependency, which delays this layer's until it is needed.
    return jax.vjp(_run_layer.fun, layer, x + 0 * gradients[0], args)[1](gradients)


_run_layer.defvjp(lambda *inputs: (_run_layer.fun(*inputs), inputs), _run_layer_again)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def summed_over_copies(shard: jax.Array, split: Split) -> jax.Array:
    """Returns the shard. Shards that hold copies of a KV head each get its whole gradient, so the copies stay equal."""
    return shard


def _sum_over_copies(split: Split, residuals: None, gradient: jax.Array) -> tuple[jax.Array]:
    ends = np.cumsum([segment.each * segment.size for segment in split.segments])[:-1]
    parts = jnp.split(gradient, ends, split.axis)
    for index, segment in enumerate(split.segments):
        if segment.units < split.shards:
            groups = np.arange(split.shards).reshape(segment.units, -1).tolist()
            parts[index] = lax.psum(parts[index], AXIS, axis_index_groups=groups)
    return (jnp.concatenate(parts, split.axis),)


summed_over_copies.defvjp(lambda shard, split: (shard, None), _sum_over_copies)


def refused(function: Callable[..., jax.Array], reason: str) -> Callable[..., jax.Array]:
    """Returns the function, with a derivative that raises."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise KernelError(f"This target has no gradient, because {reason}.")

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded
