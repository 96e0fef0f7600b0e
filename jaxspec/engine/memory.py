"""Measures a device's memory, and decides what fits in it: the weights, and then the page pool.

All sizes are for one device.
"""

import dataclasses
import math
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from flax import nnx

from jaxspec.decoding import step
from jaxspec.distributed.devices import Devices
from jaxspec.errors import OptionError
from jaxspec.layers.kv_cache import PAGE_SIZE, CacheConfig, pages_for
from jaxspec.layers.weights import Matrix, split_of

# The default pool takes this share of the memory beside the weights. A CPU's memory also serves other programs.
CPU_POOL_SHARE, GPU_POOL_SHARE = 0.25, 0.5
LARGEST_SHARE = 0.75  # The default pool never takes more of the free memory, since activations need the rest.
JAX_FRACTION, LARGEST_FRACTION = 0.75, 0.97  # JAX takes the first of a GPU by default. CUDA itself needs the last 3%.
CONTAINER = Path("/sys/fs/cgroup")

_reservations: weakref.WeakSet["Reservation"] = weakref.WeakSet()


class Reservation:
    """Counts an engine's pool as used for as long as this object lives, although a pool is allocated on first use."""

    def __init__(self, devices: Devices, size: int):
        self.devices, self.size, self.is_allocated = devices.local, size, False
        _reservations.add(self)


class Memory(NamedTuple):
    """The bytes of the fullest device."""

    total: int
    free: int  # Anything larger is refused.
    unreserved: int  # A CPU commits a pool's pages only as they are written, so there this is less than `free`.
    reserved: int = 0  # The pools of this process's engines take this much.
    is_gpu: bool = False

    @classmethod
    def of(cls, devices: Devices) -> "Memory":
        each = [cls._of_one(device, len(devices.local)) for device in devices.local]
        fullest = min(each, key=lambda memory: memory.unreserved)
        total, free, unreserved = map(devices.least, fullest[:3])
        return cls(total, free, unreserved, fullest.reserved, fullest.is_gpu)

    @classmethod
    def _of_one(cls, device: Any, count: int) -> "Memory":
        pools = [reservation for reservation in _reservations if device in reservation.devices]
        reserved, stats = sum(pool.size for pool in pools), device.memory_stats() or {}
        if "bytes_limit" not in stats:
            total, free = (size // count for size in _host_memory())
            return cls(total, free, max(free - reserved, 0), reserved)
        planned = sum(pool.size for pool in pools if not pool.is_allocated)
        free = max(stats["bytes_limit"] - stats["bytes_in_use"] - planned, 0)
        return cls(stats["bytes_limit"], free, free, reserved, is_gpu=True)

    def require(self, needed: int, problem: str, advice: str) -> None:
        """Raises unless `needed` bytes are free. The message names each way to make room."""
        if needed <= self.free:
            return
        message = f"{problem}, but {self.free / 1e9:.2f} GB is free."
        if self.is_gpu:
            # JAX refuses to start if both of these variables are set, so the advice names the one in use.
            variable = "XLA_CLIENT_MEM_FRACTION"
            variable = variable if os.environ.get(variable) else "XLA_PYTHON_CLIENT_MEM_FRACTION"
            fraction = float(os.environ.get(variable) or JAX_FRACTION)
            if needed <= self.free + self.total * (LARGEST_FRACTION / fraction - 1):
                message += (
                    f" It would fit on the card, of which JAX takes only {fraction:.0%}: set "
                    f"{variable}={LARGEST_FRACTION} in the environment before JAX starts."
                )
            if self.reserved:
                message += f" Other engines hold {self.reserved / 1e9:.2f} GB for their caches until they are deleted."
        raise OptionError(f"{message} {advice}")


def _host_memory() -> tuple[int, int]:
    """Returns the total and the free bytes, within a container's limit."""
    host, limit_file = psutil.virtual_memory(), CONTAINER / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdecimal():
        return min(host.total, int(limit)), min(host.available, int(limit) - psutil.Process().memory_info().rss)
    return host.total, host.available


def weight_bytes(module: Any, matrix_dtype: np.dtype) -> int:
    """Returns what a module's weights will take once they are loaded."""
    total = 0
    for _, weight in nnx.iter_graph(module):
        if isinstance(weight, nnx.Variable):
            shape = split.shard_shape(weight.shape) if (split := split_of(weight)) else weight.shape
            total += math.prod(shape) * (matrix_dtype.itemsize if isinstance(weight, Matrix) else 4)
    return total


def check_room(name: str, needed: int, devices: Devices) -> None:
    where = f" on each of {len(devices.all)} devices" if len(devices.all) > 1 else ""
    Memory.of(devices).require(
        needed,
        f"The weights of {name} take at least {needed / 1e9:.2f} GB{where}",
        'To need less, raise tensor_parallel, or use dtype="bfloat16" in place of float32.',
    )


def state_bytes(models: step.Models, layout: CacheConfig) -> int:
    shapes = jax.eval_shape(lambda: step.init_state(models, layout))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def default_max_batch(models: step.Models, layout: CacheConfig, memory: Memory) -> int:
    """Returns 8 for a CPU, and up to 32 for a GPU, where 32 rows with 4 drafts each cost little more than one row."""
    if not memory.is_gpu:
        return 8
    # Sliding windows and recurrent states take memory for each slot, and must leave room for the pages.
    slot_bytes = state_bytes(models, dataclasses.replace(layout, slots=1))
    return next((size for size in (32, 16) if size * slot_bytes <= memory.free / 4), 8)


def plan_layout(
    models: step.Models, layout: CacheConfig, cache_tokens: int | None, memory: Memory, engines: int = 1
) -> CacheConfig:
    """Gives pages to a layout that has none.

    The default pool leaves room for this many `engines` with equal pools on the same weights.
    """
    slots, fixed_bytes = layout.max_batch, state_bytes(models, layout)
    page_bytes = state_bytes(models, dataclasses.replace(layout, pages=1)) - fixed_bytes

    def pages_within(size: float) -> int:
        return _round_down((size - fixed_bytes) / max(page_bytes, 1))  # Pages cost nothing if every layer slides.

    if cache_tokens is None:
        # The pool's size is part of every program. So it follows from the total memory where it can, and not from the
        # free memory, which changes all the time.
        share = GPU_POOL_SHARE if memory.is_gpu else CPU_POOL_SHARE
        usual = min(share * (memory.total - _loaded_bytes(models)), LARGEST_SHARE * memory.unreserved / engines)
        largest = LARGEST_SHARE * memory.free / (engines if memory.is_gpu else 1)
        one_context = min(layout.table_width, pages_within(largest))
        pages = max(1, one_context, min(slots * layout.table_width, pages_within(usual)))
    else:
        pages = pages_for(cache_tokens)
    memory.require(
        fixed_bytes,
        f"The sliding windows and other state of {slots} requests take {fixed_bytes / 1e9:.2f} GB",
        "Lower max_batch, or else max_context or chunk_tokens.",
    )
    needed = fixed_bytes + pages * page_bytes
    problem = f"A cache of {pages * PAGE_SIZE} tokens for {slots} requests takes {needed / 1e9:.2f} GB"
    memory.require(needed, problem, "Lower cache_tokens or max_batch.")
    return dataclasses.replace(layout, pages=pages)


def _loaded_bytes(models: step.Models) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(nnx.state(models)) if isinstance(leaf, jax.Array))
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def _round_down(pages: float) -> int:
    """Rounds to 4, 5, 6 or 7 times a power of two, which loses less than a fifth."""
    whole = max(int(pages), 0)
    dropped_bits = max(whole.bit_length() - 3, 0)
    return whole >> dropped_bits << dropped_bits
