"""Sizing the page pool."""

import dataclasses
from pathlib import Path

import jax
import psutil

from jaxspec import step
from jaxspec.cache import PAGE_SIZE, Layout, pages_for
from jaxspec.errors import OptionError

# Shares of free memory that the default pool may take. Several engines may share a process.
USUAL_SHARE, SHARE_FOR_ONE_CONTEXT = 0.25, 0.6
CONTAINER = Path("/sys/fs/cgroup")


def free_bytes(device: jax.Device) -> int:
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    available, limit_file = psutil.virtual_memory().available, CONTAINER / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdecimal():
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def state_bytes(models: step.Models, layout: Layout) -> int:
    shapes = jax.eval_shape(lambda: step.init_state(models, layout))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def plan_layout(models: step.Models, layout: Layout, cache_tokens: int | None, free: int) -> Layout:
    """Gives pages to a layout that has none."""
    slots, fixed_bytes = layout.slots, state_bytes(models, layout)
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
