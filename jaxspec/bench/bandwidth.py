"""Measures a device's memory bandwidth and counts the bytes that a step reads. Together they bound plain decoding."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.cpu_kernels import calls, library
from jaxspec.layers.experts import Experts
from jaxspec.layers.kv_cache import PagedKVCache
from jaxspec.layers.vocab_embedding import VocabEmbedding

PROBE_BYTES = 2**30  # This is larger than any processor's caches.


class BandwidthProbe:
    """Measures memory bandwidth by reading a large block. With `native`, the CPU kernels' library does the reading."""

    def __init__(self, device: Any, *, native: bool = False):
        self._reads: list[Callable[[], Any]]
        # A GPU reads the block in a third of a millisecond, so several reads are queued to hide the dispatch.
        self._passes = 1 if device.platform == "cpu" else 32
        if native:
            self._block = np.frombuffer(calls.map_memory(PROBE_BYTES), np.uint8)
            self._block[:] = 1  # Pages that were never written all map to one page of zeros, which would stay in cache.
            read, start = library.load(library.usable_instruction_sets()[-1]).read_memory, self._block.ctypes.data
            self._reads = [functools.partial(read, start, PROBE_BYTES, streams) for streams in (1, 2, 4, 8)]
        else:
            block, total = jnp.ones(PROBE_BYTES // 4, device=device), jax.jit(jnp.sum)
            self._reads = [lambda: jax.block_until_ready([total(block) for _ in range(self._passes)])]

    def bytes_per_second(self) -> float:
        """Returns the bandwidth of the fastest way to read the block, taking the median of three runs of each."""
        seconds = min(float(np.median([_seconds(read) for _ in range(3)])) for read in self._reads)
        return self._passes * PROBE_BYTES / seconds


def plain_step_bytes(target: Any, cache_config: CacheConfig, context: float) -> float:
    """Returns the bytes that a plain decode step reads on one device, for one request with `context` tokens.

    It counts the weights and the KV cache, but not an untied embedding table or the experts that are not routed to.
    """
    read_fractions: dict[int, float] = {}
    for _, module in nnx.iter_graph(target):
        if isinstance(module, VocabEmbedding) and module is not target.head:
            read_fractions[id(module.weight)] = 0
        elif isinstance(module, Experts):
            read_fractions |= dict.fromkeys(
                map(id, (module.up_proj, module.down_proj)), module.per_token / module.count
            )
    total = sum(
        read_fractions.get(id(weight), 1) * array.addressable_shards[0].data.nbytes
        for _, weight in nnx.iter_graph(target)
        if isinstance(weight, nnx.Variable)
        for array in jax.tree.leaves(weight.get_value())
    )
    cache = jax.eval_shape(lambda: target.init_cache(cache_config))
    for part in jax.tree.leaves(cache, is_leaf=lambda node: isinstance(node, PagedKVCache)):
        if isinstance(part, PagedKVCache):
            pages = context / PAGE_SIZE if part.shared else min(context / PAGE_SIZE, part.per_slot)
            total += pages * part.pages.size * part.pages.dtype.itemsize / part.pages.shape[0]
        else:
            total += part.size * part.dtype.itemsize / cache_config.slots
    return total


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
