"""Divides the work of Hopper's paged attention into tasks, and each task among its warpgroups."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.pallas_kernels.mosaic.backend import WARPGROUP, WGMMA_ROWS, Ref
from jaxspec.pallas_kernels.split_softmax import Mask

ROWS = BLOCK_SIZE = WGMMA_ROWS  # A tile has this many rows of queries, and a block this many keys.


class Tiling(NamedTuple):
    columns: int  # A warpgroup computes this many dimensions of the output.
    key_stages: int  # This many blocks of keys fit in shared memory at once.
    value_stages: int  # This is 0 if the values are read from the keys' buffer.
    programs: int = 264  # This is two for each of an H100's multiprocessors.
    warpgroups: int = 1

    @property
    def column_steps(self) -> list[slice]:
        """Cuts a warpgroup's columns into the steps that it works in. A wide output leaves few registers free."""
        step = self.columns if self.columns <= 128 else 64
        return [slice(first, first + step) for first in range(0, self.columns, step)]


def choose_tiling(dim: int, value_dim: int | None, in_parallel: bool) -> Tiling:
    """More columns would spill registers. At head size 128, these stages let two programs share a multiprocessor.

    Even with one stage, the next keys load during the product with the values, and the reverse.
    """
    if value_dim:
        return Tiling(value_dim // 2, key_stages=2, value_stages=0, programs=132, warpgroups=2)
    stages = (2, 2) if in_parallel else (2, 1)
    if dim == 512:
        stages = (2, 1) if in_parallel else (1, 1)
    return Tiling(math.gcd(dim, 128), *stages)


class Task(NamedTuple):
    sequence: Any
    tile: Any
    split: Any
    head_group: Any  # This is the KV head, except in latent attention, where all groups share one.
    column_tile: Any


class Plan(NamedTuple):
    """Holds what is known at compile time. Row r of a tile is its token r // group, and that token's head r % group."""

    tiling: Tiling
    tasks: tuple[int, ...]  # This is the number of values of each field of `Task`.
    tokens: int  # A tile has this many tokens.
    group: int
    splits: int
    in_parallel: bool
    scale: float
    capacity: int
    window: int | None
    causal: bool

    @property
    def programs(self) -> int:
        return min(math.prod(self.tasks), self.tiling.programs)

    @property
    def is_latent(self) -> bool:
        return self.tiling.value_stages == 0

    @property
    def warpgroup(self) -> Any:
        return lax.axis_index(WARPGROUP) if self.is_latent else 0

    def in_one_warpgroup(self, run: Callable[[], None]) -> None:
        pl.when(self.warpgroup == 0)(run)

    def with_buffers(self, run: Callable[..., Any], *buffers: Any) -> Any:
        """Runs a function with buffers in shared memory, which all warpgroups allocate together."""
        return pl.run_scoped(run, *buffers, collective_axes=(WARPGROUP,) * self.is_latent)

    def task(self, index: jax.Array) -> Task:
        strides = [math.prod(self.tasks[axis + 1 :]) for axis in range(len(self.tasks))]
        return Task(*(lax.rem(lax.div(index, stride), size) for stride, size in zip(strides, self.tasks, strict=True)))

    def mask(self, length_refs: tuple[Ref, Ref, Ref | None], sequence: jax.Array) -> Mask:
        start, count, anchor = jax.tree.map(lambda ref: ref[sequence], length_refs)
        return Mask(start, count, anchor, self.capacity, self.window, self.causal)

    def span(self, mask: Mask, task: Task) -> tuple[jax.Array, jax.Array]:
        return mask.span(task.tile * self.tokens, (task.tile + 1) * self.tokens - 1)

    def heads(self, task: Task) -> Any:
        return pl.ds(task.head_group * self.group, self.group)

    def columns(self, task: Task) -> Any:
        return pl.ds(
            (self.warpgroup if self.is_latent else task.column_tile) * self.tiling.columns, self.tiling.columns
        )


class Barriers(NamedTuple):
    """Each of the first three signals that a buffer's copies have arrived."""

    queries: Any
    keys: Any  # There is one for each stage.
    values: Any
    warpgroups: Any

    def synchronise(self) -> None:
        """Waits until the other warpgroup, if there is one, has come as far."""
        if self.warpgroups is not None:
            plgpu.barrier_arrive(self.warpgroups)
            plgpu.barrier_wait(self.warpgroups)
