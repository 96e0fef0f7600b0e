"""The types that layers declare their weights with, and the settings that all layers of a model share."""

import dataclasses
from collections.abc import Callable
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
    vocab_size: int  # This is the target's vocabulary size. Any further rows of a head are padding and are never read.
    min_saving: float  # A head is trimmed only if that skips at least this many weights.


@dataclasses.dataclass(frozen=True)
class Compute:
    """Says how a model's layers run: with which kernels, activation dtype and tensor parallelism.

    A family from outside the package only passes it on to its layers. Its fields are not public.
    """

    kernels: Kernels
    dtype: jnp.dtype  # Activations and the KV cache have this dtype. Weights keep their own.
    shards: Shards = UNSHARDED
    trimming: Trimming | None = None


@dataclasses.dataclass(frozen=True)
class Function:
    """Holds a function in a module. A deep copy of a jitted one, such as `jax.nn.silu`, would not equal it."""

    call: Callable[..., jax.Array]

    def __deepcopy__(self, memo: Any) -> "Function":
        return self


SHAPES_ONLY = Compute(XLA, jnp.dtype("float32"))  # This is for a module that is inspected but never run.


class Matrix(nnx.Param):
    """A weight declared as [outputs, inputs], or a stack of those, and held in the layout of `Kernels.pack`.

    Its value may be quantised, and then only the kernels read it. With the metadata `is_sensitive`, it keeps 8 bits
    where other matrices get 4. With `largest_group`, at most that many of its 4-bit weights share a scale.
    """


class Unrounded(nnx.Param):
    """A weight that keeps its stored value under any `dtype`, because its rounding error would accumulate."""


class Constant(nnx.Variable):
    """A buffer: a stored value that is not trained. Like `Unrounded`, it keeps its value under any `dtype`."""


class TokenIds(nnx.Variable):
    """Distinct int32 token ids below `vocab_size`."""

    @classmethod
    def abstract_weight(cls, count: int, vocab_size: int) -> "TokenIds":
        return cls(jax.ShapeDtypeStruct((count,), jnp.int32), vocab_size=vocab_size)


def split_of(weight: Any) -> Split | None:
    """Returns how a weight is sharded, or None if it is replicated. A weight's declared shape is its unsharded one."""
    return weight.get_metadata().get("split") if isinstance(weight, nnx.Variable) else None


def held_type(weight: nnx.Variable) -> jnp.dtype:
    """Returns the type in which a weight that is not a `Matrix` is held. Most are small, and are used in float32."""
    return jnp.dtype(weight.get_metadata().get("held_as", jnp.float32))


def replace(module: Module, **attributes: Any) -> Module:
    """Returns a copy of a module with other attributes, as `dataclasses.replace` does. The two share their weights."""
    changed = nnx.clone(module, variables=False)
    for name, value in attributes.items():
        setattr(changed, name, value)
    return changed


def abstract_weight(*shape: int) -> Any:
    """Returns a placeholder for a weight until it is loaded. It takes no memory, so any size of model can be built."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)
