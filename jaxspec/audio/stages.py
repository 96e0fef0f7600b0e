"""Runs the stages of an audio tower, such as single layers. Each is compiled separately, for a few padded lengths.

All the layers of a tower have the same structure, so they share one compiled program, and a new length takes about a
second to compile however many layers there are. A stage runs for milliseconds, so dispatch overhead is negligible.
"""

import functools
import time
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxspec.utils.progress import status_message

SMALL_BUCKETS = (64, 128)


class Stages:
    def __init__(self) -> None:
        self._flat: dict[int, tuple[nnx.Module, Any, list[jax.Array]]] = {}
        self._compiled: dict[Hashable, Any] = {}
        self.compile_seconds = 0.0

    def __call__(self, stage: nnx.Module, *args: Any) -> Any:
        """Runs `stage(*args)` as a compiled program. Flattening a module takes milliseconds, so it is done once."""
        if id(stage) not in self._flat:
            graph, variables = nnx.split(stage)
            weights, tree = jax.tree.flatten(variables)
            self._flat[id(stage)] = stage, _jitted(type(stage).__name__, graph, tree), weights
        _, program, weights = self._flat[id(stage)]
        key = program, *map(jax.typeof, jax.tree.leaves((weights, args)))
        if key not in self._compiled:
            # The encoder's clock stops during compilation, so finish earlier work first or it would go uncounted.
            jax.block_until_ready(args)
            start = time.perf_counter()
            with status_message("Compiling the audio encoder"):
                self._compiled[key] = program.lower(weights, *args).compile()
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[key](weights, *args)


@functools.lru_cache(maxsize=256)
def _jitted(name: str, graph: Any, tree: Hashable) -> Any:
    def run(weights: list[jax.Array], *args: Any) -> Any:
        return nnx.merge(graph, jax.tree.unflatten(tree, weights))(*args)

    run.__name__ = name
    return jax.jit(run)


def bucket(rows: int, max_rows: int) -> int:
    """Returns the smallest of 64, 128, 192, 256, 384, 512, 768 and so on that holds `rows`, capped at `max_rows`."""
    power = max(SMALL_BUCKETS[0], 1 << (rows - 1).bit_length())
    midpoint = 3 * power // 4
    return min(midpoint if power not in SMALL_BUCKETS and rows <= midpoint else power, max_rows)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """Returns the array padded with zeros to this many rows."""
    result = np.zeros((rows, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result
