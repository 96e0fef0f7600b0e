"""Owns the weights and the device state, and compiles and dispatches the programs of `jaxspec.step`."""

import dataclasses
import functools
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxspec.decoding import step
from jaxspec.distributed.devices import Devices, shard_spec
from jaxspec.distributed.sharding import AXIS
from jaxspec.engine.memory import Reservation, state_bytes
from jaxspec.errors import OptionError
from jaxspec.layers.kv_cache import CacheConfig
from jaxspec.layers.weights import split_of
from jaxspec.utils.progress import notice

Program = Callable[..., tuple[step.State, Any]]


class Structure(NamedTuple):
    """Everything about the modules but their arrays."""

    graph: Any
    tree: Any
    specs: tuple[jax.P, ...]  # Of each array.

    def merge(self, weights: list[Any]) -> step.Models:
        return nnx.merge(self.graph, jax.tree.unflatten(self.tree, weights))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatState:
    """The state between programs. Rebuilding an object for each layer would be much of the host's work in a step."""

    arrays: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, state: step.State) -> "FlatState":
        return cls(*jax.tree.flatten(state))

    def rebuilt(self) -> step.State:
        return jax.tree.unflatten(self.tree, self.arrays)


def flatten(models: step.Models) -> tuple[Structure, list[Any]]:
    """Walking a module tree takes milliseconds, so it is done once."""
    graph, variables = nnx.split(models)
    weights, tree = jax.tree.flatten(variables)
    try:
        hash(graph)
    except TypeError as error:
        raise OptionError(
            f"A Drafter's attributes must be arrays, modules or hashable ({error}). Use tuples."
        ) from None
    owners = jax.tree.leaves(variables, is_leaf=lambda node: isinstance(node, nnx.Variable))
    specs = tuple(jax.P(AXIS) if split_of(owner) else jax.P() for owner in owners for _ in jax.tree.leaves(owner))
    return Structure(graph, tree, specs), weights


@functools.lru_cache(maxsize=256)  # Engines with models of one structure share their compilations.
def jitted(program: Program, structure: Structure, mesh: jax.sharding.Mesh | None, **static: Hashable) -> Any:
    """`program` as a function of (weights, state, ...) that donates the state.

    On a mesh, each device has a state of its own. The other arguments and results are the same on all.
    """

    def run_shard(weights: list[jax.Array], flat: FlatState, args: tuple) -> tuple[FlatState, Any]:
        state, results = program(structure.merge(weights), flat.rebuilt(), *args, **static)
        return FlatState.of(state), results

    def run(weights: list[jax.Array], state: FlatState, *args: Any) -> tuple[FlatState, Any]:
        if mesh is None:
            return run_shard(weights, state, args)
        own = jax.tree.map(shard_spec, state)
        specs: dict[str, Any] = {"in_specs": ([*structure.specs], own, jax.P()), "out_specs": (own, jax.P())}
        # Kernel calls do not say how their results vary between devices, so that check cannot run.
        return jax.shard_map(run_shard, mesh=mesh, check_vma=False, **specs)(weights, state, args)

    run.__name__ = program.__name__
    return jax.jit(run, donate_argnums=1)


class ModelRunner:
    def __init__(self, models: step.Models, layout: CacheConfig, devices: Devices):
        self.layout, self.vocab_size, self._mesh = layout, models.target.vocab_size, devices.mesh
        self.drafter_rests, self.longest_compilation = models.drafter.rests, 0.0
        self._structure, weights = flatten(models)
        placed = zip(weights, self._structure.specs, strict=True)
        self._weights = [weight if spec else devices.replicate(weight) for weight, spec in placed]
        self._init_state = lambda: devices.shard(lambda shard: _unshared(step.init_state(models, layout), weights))
        self._state: FlatState | None = None
        self._reservation = Reservation(devices, state_bytes(models, layout))
        self._compiled: dict[Hashable, Any] = {}
        self._compile_seconds = 0.0

    def __call__(self, program: Program, *args: Any, **static: Hashable) -> Any:
        """Dispatches a program on the state, and returns its other results without waiting for them."""
        if jax.enable_x64.value:  # The kernels take 32-bit arrays, whatever the user's own code has switched on.
            with jax.enable_x64(False):
                return self(program, *args, **static)
        if self._state is None:
            self._state, self._reservation.is_allocated = FlatState.of(self._init_state()), True
        key = program, *static.values(), *[leaf.shape for leaf in jax.tree.leaves(args)]
        if (compiled := self._compiled.get(key)) is None:
            self.wait()  # Work that ran during compilation would vanish from the clock.
            start = time.perf_counter()
            with notice(f"Compiling {program.__name__}"):
                function = jitted(program, self._structure, self._mesh, **static)
                compiled = self._compiled[key] = function.lower(self._weights, self._state, *args).compile()
            self._compile_seconds += (seconds := time.perf_counter() - start)
            self.longest_compilation = max(self.longest_compilation, seconds)
        self._state, results = compiled(self._weights, self._state, *args)
        return results

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def models(self) -> step.Models:
        return self._structure.merge(self._weights)

    def reset(self) -> None:
        """Drops the state, which an interrupted call may have donated and lost."""
        state, self._state, self._reservation.is_allocated = self._state, None, False
        for array in jax.tree.leaves(state):
            array.delete()  # A traceback may still refer to it, and two pools need not fit.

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
