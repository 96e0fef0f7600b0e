"""What fits on a device: the weights, and then the page pool. All sizes are for one device."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from flax import nnx

from jaxspec import step
from jaxspec.cache import PAGE_SIZE, Layout, pages_for
from jaxspec.devices import Devices
from jaxspec.errors import OptionError
from jaxspec.layers.weights import Matrix, split_of

# Shares of free memory that the default pool may take. Several engines may share a process.
USUAL_SHARE, SHARE_FOR_ONE_CONTEXT = 0.25, 0.6
CONTAINER = Path("/sys/fs/cgroup")


def free_bytes(devices: Devices) -> int:
    """On the fullest of the devices."""
    stats = [device.memory_stats() or {} for device in devices.local]
    if all("bytes_limit" in one for one in stats):
        return devices.least(min(one["bytes_limit"] - one["bytes_in_use"] for one in stats))
    return devices.least(_free_host_bytes() // len(devices.local))


def _free_host_bytes() -> int:
    available, limit_file = psutil.virtual_memory().available, CONTAINER / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdecimal():
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def weight_bytes(module: Any, matrix_dtype: np.dtype) -> int:
    """Of a module that is not filled yet."""
    total = 0
    for _, weight in nnx.iter_graph(module):
        if isinstance(weight, nnx.Variable):
            shape = split.piece_shape(weight.shape) if (split := split_of(weight)) else weight.shape
            total += math.prod(shape) * (matrix_dtype.itemsize if isinstance(weight, Matrix) else 4)
    return total


def check_room(name: str, needed: int, devices: Devices) -> None:
    if needed > (free := free_bytes(devices)):
        where = f" on each of {len(devices.all)} devices" if len(devices.all) > 1 else ""
        raise OptionError(
            f"The weights of {name} take at least {needed / 1e9:.2f} GB{where}, but {free / 1e9:.2f} GB is free. "
            'Raise tensor_parallel, use dtype="bfloat16" in place of float32, or free some memory.'
        )


def state_bytes(models: step.Models, layout: Layout) -> int:
    shapes = jax.eval_shape(lambda: step.init_state(models, layout))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def plan_layout(models: step.Models, layout: Layout, cache_tokens: int | None, free: int) -> Layout:
    """Gives pages to a layout that has none."""
    slots, fixed_bytes = layout.max_batch, state_bytes(models, layout)
    page_bytes = state_bytes(models, dataclasses.replace(layout, pages=1)) - fixed_bytes
    if cache_tokens is None:
        affordable = (free - fixed_bytes) / max(page_bytes, 1)  # Pages cost nothing if every layer slides.
        usual = min(slots * layout.table_width, int(USUAL_SHARE * affordable))
        pages = max(1, usual, min(layout.table_width, int(SHARE_FOR_ONE_CONTEXT * affordable)))
    else:
        pages = pages_for(cache_tokens)
    if fixed_bytes > free:
        raise OptionError(
            f"The sliding windows and other state of {slots} requests take {fixed_bytes / 1e9:.2f} GB, but "
            f"{free / 1e9:.2f} GB is free. Lower max_batch, or else max_context or chunk_tokens."
        )
    if (needed := fixed_bytes + pages * page_bytes) > free:
        raise OptionError(
            f"A cache of {pages * PAGE_SIZE} tokens for {slots} requests takes {needed / 1e9:.2f} GB, but "
            f"{free / 1e9:.2f} GB is free. Lower cache_tokens or max_batch."
        )
    return dataclasses.replace(layout, pages=pages)
