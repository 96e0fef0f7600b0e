"""Tensor parallelism for the layers: how weights are sharded, and the collectives between shards.

A whole program runs under one `shard_map`, so a layer computes with its own shard's heads and calls the kernels as it
would on one device. The residual stream is replicated. With one shard, nothing here adds an operation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxspec.errors import OptionError

AXIS = "shard"


class IndivisibleError(OptionError):
    """The number of shards does not divide one of a layer's sizes."""


class Segment(NamedTuple):
    """A part of a weight's axis, such as Q in a fused QKV matrix. Its units, such as heads, are never split."""

    units: int
    size: int  # One unit has this many entries.
    each: int  # Each shard holds this many units. With fewer units than shards, neighbouring shards replicate a unit.


@dataclasses.dataclass(frozen=True)
class Split:
    """Says how a weight is sharded: along one axis, each shard gets its own units of every segment."""

    shards: int
    axis: int
    segments: tuple[Segment, ...]

    @property
    def has_copies(self) -> bool:
        """Returns whether some unit is replicated, because its segment has fewer units than there are shards."""
        return any(segment.units < self.shards for segment in self.segments)

    def take_shard(self, weight: np.ndarray, shard: int) -> np.ndarray:
        """Returns one shard of the weight. A segment that runs past the weight's end is padded with the last entry."""
        return weight.take(self.indices(shard), self.axis, mode="clip")

    def join_shards(self, shards: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """Undoes `take_shard`, given every shard and the shape of the whole weight."""
        _, places = np.unique(np.concatenate([self.indices(shard) for shard in range(self.shards)]), return_index=True)
        return np.concatenate(shards, self.axis).take(places[: shape[self.axis]], self.axis)

    def indices(self, shard: int) -> np.ndarray:
        """Returns the places along the weight's axis that one shard holds."""
        indices, offset = [], 0
        for units, size, each in self.segments:
            first = offset + shard * units // self.shards * size
            indices.append(np.arange(first, first + each * size))
            offset += units * size
        return np.concatenate(indices)

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = list(shape)
        sizes[self.axis] = sum(segment.each * segment.size for segment in self.segments)
        return tuple(sizes)


@dataclasses.dataclass(frozen=True)
class Shards:
    count: int = 1

    def segment(self, units: int, name: str, size: int = 1, *, may_replicate: bool = False) -> Segment:
        """Divides units between the shards, or raises `IndivisibleError`. The error calls the units `name`."""
        if units % self.count and not (may_replicate and self.count % units == 0):
            raise IndivisibleError(f"{self.count} devices cannot share {units} {name} equally")
        return Segment(units, size, max(units // self.count, 1))

    def split(self, axis: int, *segments: Segment) -> Split | None:
        return Split(self.count, axis, segments) if segments and self.count > 1 else None

    @property
    def index(self) -> jax.Array | int:
        return lax.axis_index(AXIS) if self.count > 1 else 0

    def gather(self, x: jax.Array) -> jax.Array:
        """Returns every shard's x, as [count, ...]."""
        return lax.all_gather(x, AXIS) if self.count > 1 else x[None]

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, AXIS) if self.count > 1 else x

    def max(self, x: jax.Array) -> jax.Array:
        """Returns the maximum over the shards. It uses an all-gather, because `lax.pmax` may drop a NaN."""
        return self.gather(x).max(axis=0) if self.count > 1 else x

    def first(self, arrays: Any) -> Any:
        """Broadcasts the first shard's arrays to all shards."""
        return jax.tree.map(lambda x: self.gather(x)[0], arrays) if self.count > 1 else arrays

    def best(self, ids: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the best of the shards' tokens and its score. Ties and NaN are handled as in `noisy_argmax`."""
        if self.count == 1:
            return ids, scores
        # The scores are bitcast to int32, so that one all-gather carries both arrays.
        pairs = self.gather(jnp.stack([ids, lax.bitcast_convert_type(scores, jnp.int32)]))
        ids, scores = pairs[:, 0], lax.bitcast_convert_type(pairs[:, 1], jnp.float32)
        best = jnp.where(jnp.isnan(scores).any(axis=0), jnp.nan, scores.max(axis=0))
        winners = jnp.where(scores == best, ids, jnp.iinfo(jnp.int32).max).min(axis=0)
        return jnp.where(best > -jnp.inf, winners, 0), best


UNSHARDED = Shards()
