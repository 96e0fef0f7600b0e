"""How layers declare their weights, and what they compute with."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import UNSHARDED, Shards, Split
from jaxspec.ops.kernels import XLA, Kernels


@dataclasses.dataclass(frozen=True)
class Compute:
    kernels: Kernels
    dtype: jnp.dtype  # Of activations and the cache. Weights keep their own.
    shards: Shards = UNSHARDED


SHAPES_ONLY = Compute(XLA, jnp.dtype("float32"))  # For a module that is built to be checked, not run.


class Matrix(nnx.Param):
    """A weight declared as [outputs, inputs], or a stack of those, and held in the layout of `Kernels.pack`.

    Its value may be an `Int8`, which only the kernels read.
    """


class Unrounded(nnx.Param):
    """A weight that keeps its stored value under any `dtype`, because rounding it would compound."""


class Constant(nnx.Variable):
    """A stored value that was not trained. It is not rounded either."""


class TokenIds(nnx.Variable):
    """Distinct int32 token ids below `vocab_size`."""

    @classmethod
    def abstract_weight(cls, count: int, vocab_size: int) -> "TokenIds":
        return cls(jax.ShapeDtypeStruct((count,), jnp.int32), vocab_size=vocab_size)


def split_of(weight: Any) -> Split | None:
    """A variable is declared with its whole shape, and with `split=` if each shard holds only a piece of it."""
    return weight.get_metadata().get("split") if isinstance(weight, nnx.Variable) else None


def abstract_weight(*shape: int) -> Any:
    """A weight's shape, until loading gives it a value. It takes no memory, so any model builds at full size."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)
