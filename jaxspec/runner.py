"""Owns the weights and the device state, and compiles and dispatches the programs of `jaxspec.step`."""

import functools
import logging
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
from flax import nnx

from jaxspec import step
from jaxspec.cache import Layout
from jaxspec.errors import OptionError

logger = logging.getLogger("jaxspec")
Program = Callable[..., tuple[step.State, Any]]


def flatten(models: step.Models) -> tuple[Hashable, list[Any]]:
    """The modules' structure and their arrays. Walking a module tree takes milliseconds, so it is done once."""
    graph, variables = nnx.split(models)
    weights, tree = jax.tree.flatten(variables)
    try:
        hash(graph)
    except TypeError as error:
        raise OptionError(
            f"A Drafter's attributes must be arrays, modules or hashable ({error}). Use tuples."
        ) from None
    return (graph, tree), weights


@functools.lru_cache(maxsize=256)  # Engines with models of one structure share their compilations.
def jitted(program: Program, structure: Any, **static: Hashable) -> Any:
    """`program` as a function of (weights, state, ...) that donates the state."""
    graph, tree = structure

    def run(weights: list[jax.Array], state: step.State, *args: Any) -> tuple[step.State, Any]:
        return program(nnx.merge(graph, jax.tree.unflatten(tree, weights)), state, *args, **static)

    run.__name__ = program.__name__
    return jax.jit(run, donate_argnums=1)


class Runner:
    def __init__(self, models: step.Models, layout: Layout):
        self.layout, self.vocab_size = layout, models.target.vocab_size
        self._structure, weights = flatten(models)
        self._weights = jax.device_put(weights)
        self._init_state = lambda: _unshared(step.init_state(models, layout), weights)
        self._state: step.State | None = None
        self._compiled: dict[Hashable, Any] = {}
        self._compile_seconds = 0.0

    @jax.enable_x64(False)  # The kernels take 32-bit arrays, whatever the user's own code has switched on.
    def __call__(self, program: Program, *args: Any, **static: Hashable) -> Any:
        """Dispatches a program on the state, and returns its other results without waiting for them."""
        if self._state is None:
            self._state = self._init_state()
        key = program, *static.values(), *(leaf.shape for leaf in jax.tree.leaves(args))
        if key not in self._compiled:
            jax.block_until_ready(self._state)  # Work that ran during compilation would vanish from the clock.
            start = time.perf_counter()
            logger.info("Compiling %s", program.__name__)
            lowered = jitted(program, self._structure, **static).lower(self._weights, self._state, *args)
            self._compiled[key] = lowered.compile()
            self._compile_seconds += time.perf_counter() - start
        self._state, results = self._compiled[key](self._weights, self._state, *args)
        return results

    def reset(self) -> None:
        """Drops the state, which an interrupted call may have donated and lost."""
        self._state = None

    def clock(self) -> float:
        """Seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self._compile_seconds


def _unshared(state: step.State, weights: list[Any]) -> step.State:
    """Donation consumes a buffer, so an array that is also a weight, or is in the state twice, is copied."""
    seen = set(map(id, weights))

    def own(array: jax.Array) -> jax.Array:
        shared = id(array) in seen
        seen.add(id(array))
        return array.copy() if shared else array

    return jax.tree.map(own, state)
