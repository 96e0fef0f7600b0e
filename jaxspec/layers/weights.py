"""How layers declare their weights, and what they compute with."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import UNSHARDED, Shards, Split
from jaxspec.ops.kernels import XLA, Kernels

Module = TypeVar("Module")


class Trimming(NamedTuple):
    """Lets a drafter's LM head score only the lowest token ids, where that saves enough memory traffic."""

    size: int  # A trimmed head scores this many ids.
    vocab_size: int  # This is the target's. A head's further rows are padding, which is never read.
    least_saving: float  # A head is trimmed only if that skips at least this many weights.


@dataclasses.dataclass(frozen=True)
class Compute:
    kernels: Kernels
    dtype: jnp.dtype  # Of activations and the cache. Weights keep their own.
    shards: Shards = UNSHARDED
    trimming: Trimming | None = None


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


def replace(module: Module, **attributes: Any) -> Module:
    """Returns a copy of a module with other attributes, as `dataclasses.replace` does. The two share their weights."""
    changed = nnx.clone(module, variables=False)
    for name, value in attributes.items():
        setattr(changed, name, value)
    return changed


def abstract_weight(*shape: int) -> Any:
    """A weight's shape, until loading gives it a value. It takes no memory, so any model builds at full size."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)
