"""Runs the stages of a tower, each compiled by itself, on a few padded lengths.

A tower's layers have one structure, so one compilation serves them all, and a new length costs about a second at any
depth. A stage takes milliseconds, beside which its dispatch is nothing.
"""

import functools
import time
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxspec.utils.progress import notice

SMALL_BUCKETS = (64, 128)


class Stages:
    def __init__(self) -> None:
        self._flat: dict[int, tuple[nnx.Module, Any, list[jax.Array]]] = {}
        self._compiled: dict[Hashable, Any] = {}
        self.compile_seconds = 0.0

    def __call__(self, stage: nnx.Module, *args: Any) -> Any:
        """`stage(*args)`, compiled. Walking a module takes milliseconds, so each is flattened once."""
        if id(stage) not in self._flat:
            graph, variables = nnx.split(stage)
            weights, tree = jax.tree.flatten(variables)
            self._flat[id(stage)] = stage, _jitted(type(stage).__name__, graph, tree), weights
        _, program, weights = self._flat[id(stage)]
        key = program, *map(jax.typeof, jax.tree.leaves((weights, args)))
        if key not in self._compiled:
            jax.block_until_ready(args)  # Work that ran during compilation would vanish from the clock.
            start = time.perf_counter()
            with notice("Compiling the audio encoder"):
                self._compiled[key] = program.lower(weights, *args).compile()
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[key](weights, *args)


@functools.lru_cache(maxsize=256)
def _jitted(name: str, graph: Any, tree: Hashable) -> Any:
    def run(weights: list[jax.Array], *args: Any) -> Any:
        return nnx.merge(graph, jax.tree.unflatten(tree, weights))(*args)

    run.__name__ = name
    return jax.jit(run)


def bucket(rows: int, most: int) -> int:
    """The least of 64, 128, 192, 256, 384, 512, 768 and so on that holds the rows, or `most` if that is less."""
    power = max(SMALL_BUCKETS[0], 1 << (rows - 1).bit_length())
    between = 3 * power // 4
    return min(between if power not in SMALL_BUCKETS and rows <= between else power, most)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """With zeros after it, up to this many rows."""
    result = np.zeros((rows, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result
