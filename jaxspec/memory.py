"""Sizing the page pool."""

import dataclasses

import jax
import psutil

from jaxspec import step
from jaxspec.cache import PAGE_SIZE, Layout, pages_for
from jaxspec.errors import OptionError

DEFAULT_SHARE = 0.25  # Of free memory. Several engines may share a process.


def free_bytes(device: jax.Device) -> int:
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def state_bytes(models: step.Models, layout: Layout) -> int:
    shapes = jax.eval_shape(lambda: step.init_state(models, layout))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def plan_layout(models: step.Models, slots: int, max_context: int, cache_tokens: int | None, free: int) -> Layout:
    layout = Layout(0, slots, max_context)
    fixed_bytes = state_bytes(models, layout)
    page_bytes = state_bytes(models, dataclasses.replace(layout, pages=1)) - fixed_bytes
    if cache_tokens is None:
        pages = max(1, min(slots * layout.table_width, int(DEFAULT_SHARE * free / page_bytes)))
    else:
        pages = pages_for(cache_tokens)
    if (needed := fixed_bytes + pages * page_bytes) > free:
        raise OptionError(
            f"A cache of {pages * PAGE_SIZE} tokens for {slots} requests takes {needed / 1e9:.2f} GB, but "
            f"{free / 1e9:.2f} GB is free. Lower cache_tokens or max_batch."
        )
    return dataclasses.replace(layout, pages=pages)
