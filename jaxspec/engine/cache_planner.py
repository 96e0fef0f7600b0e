"""Decides the sizes of an engine's KV cache, from its options and the device's memory. Bytes are for one device."""

import dataclasses
import math

import jax
from flax import nnx

from jaxspec.config import PAGE_SIZE, CacheConfig, EngineConfig, pages_for
from jaxspec.decoding import step
from jaxspec.distributed.devices import Devices
from jaxspec.distributed.memory import Memory
from jaxspec.scheduler.kv_cache_manager import SNAPSHOT_SLOTS, PrefixCacheConfig

# The default pool takes this share of the memory beside the weights. A CPU's memory also serves other programs.
CPU_POOL_SHARE, GPU_POOL_SHARE = 0.25, 0.5
LARGEST_SHARE = 0.75  # The default pool never takes more of the free memory, since activations need the rest.


def plan_cache(
    models: step.Models, config: EngineConfig, max_context: int, longest_write: int, devices: Devices, engines: int
) -> tuple[CacheConfig, PrefixCacheConfig | None]:
    """The default pool leaves room for this many `engines` with equal pools on the same weights."""
    memory, one_slot = Memory.of(devices), CacheConfig(0, 1, max_context, longest_write)
    prefix_cache = step.prefix_cache_config(models, one_slot) if config.reuse_prefixes else None
    spare_slots = SNAPSHOT_SLOTS if prefix_cache and prefix_cache.needs_snapshot else 0
    max_batch = config.max_batch or _default_max_batch(state_bytes(models, one_slot), spare_slots, memory)
    no_pages = dataclasses.replace(one_slot, slots=max_batch + spare_slots, spare_slots=spare_slots)
    pages = _page_count(models, no_pages, config.cache_tokens, memory, engines)
    return dataclasses.replace(no_pages, pages=pages, reuse_prefixes=config.reuse_prefixes), prefix_cache


def state_bytes(models: step.Models, cache_config: CacheConfig) -> int:
    shapes = jax.eval_shape(lambda: step.init_state(models, cache_config))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _default_max_batch(slot_bytes: int, spare_slots: int, memory: Memory) -> int:
    """Returns up to 8 for a CPU, and up to 32 for a GPU, where 32 rows with 4 drafts each cost little more than one.

    Sliding windows and recurrent states take memory for each slot, and must leave room for the pages.
    """
    large = [size for size in (32, 16) if memory.is_gpu and size * slot_bytes <= memory.free / 4]
    small = [size for size in (8, 4, 2) if (size + spare_slots) * slot_bytes <= memory.free / 2]
    return max(large + small, default=1)


def _page_count(models: step.Models, no_pages: CacheConfig, tokens: int | None, memory: Memory, engines: int) -> int:
    requests, fixed_bytes = no_pages.max_batch, state_bytes(models, no_pages)
    page_bytes = state_bytes(models, dataclasses.replace(no_pages, pages=1)) - fixed_bytes

    def pages_within(size: float) -> int:
        return _round_down((size - fixed_bytes) / max(page_bytes, 1))  # Pages cost nothing if every layer slides.

    if tokens is None:
        # The pool's size is part of every program. So it follows from the total memory where it can, and not from the
        # free memory, which changes all the time.
        share = GPU_POOL_SHARE if memory.is_gpu else CPU_POOL_SHARE
        usual = min(share * (memory.total - _loaded_bytes(models)), LARGEST_SHARE * memory.unreserved / engines)
        largest = LARGEST_SHARE * memory.free / (engines if memory.is_gpu else 1)
        one_context = min(no_pages.table_width, pages_within(largest))
        pages = max(1, one_context, min(requests * no_pages.table_width, pages_within(usual)))
    else:
        pages = pages_for(tokens)
    batch = f"{requests} requests" if requests > 1 else "one request"
    problem = f"The sliding windows and other state of {batch} take {fixed_bytes / 1e9:.2f} GB"
    options = "max_batch, or else max_context or chunk_tokens" if requests > 1 else "max_context or chunk_tokens"
    memory.require(fixed_bytes, problem, f"Lower {options}.")
    needed = fixed_bytes + pages * page_bytes
    problem = f"A cache of {pages * PAGE_SIZE} tokens for {batch} takes {needed / 1e9:.2f} GB"
    memory.require(needed, problem, "Lower cache_tokens or max_batch.")
    return pages


def _loaded_bytes(models: step.Models) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(nnx.state(models)) if isinstance(leaf, jax.Array))
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def _round_down(pages: float) -> int:
    """Rounds to 4, 5, 6 or 7 times a power of two, which loses less than a fifth."""
    whole = max(int(pages), 0)
    dropped_bits = max(whole.bit_length() - 3, 0)
    return whole >> dropped_bits << dropped_bits
