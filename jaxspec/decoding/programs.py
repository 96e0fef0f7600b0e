"""Wraps the functions of `step` as jitted programs over flat lists of arrays."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxspec.config import CacheConfig, EngineConfig
from jaxspec.decoding import step
from jaxspec.distributed.devices import shard_spec
from jaxspec.distributed.sharding import AXIS
from jaxspec.drafters.mixed import with_ngrams
from jaxspec.drafters.none import NoDrafter
from jaxspec.errors import OptionError
from jaxspec.layers.weights import split_of
from jaxspec.sampling import logits_processor

Program = Callable[..., tuple[step.State, Any]]


class Structure(NamedTuple):
    """The structure of the modules, without their arrays. It is hashable, so it can be part of a cache key."""

    graph: Any
    tree: Any
    specs: tuple[jax.P, ...]  # These are the partition specs, one for each array.

    def merge(self, weights: list[Any]) -> Any:
        return nnx.merge(self.graph, jax.tree.unflatten(self.tree, weights))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatState:
    """The state as a flat list of arrays, which is how the host keeps it between programs.

    Rebuilding an object for each layer would otherwise be much of the host's work in a step.
    """

    arrays: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, state: step.State) -> "FlatState":
        return cls(*jax.tree.flatten(state))

    def unflatten(self) -> step.State:
        return jax.tree.unflatten(self.tree, self.arrays)


def with_final_drafter(models: step.Models, deepest: int, *, adapts: bool) -> step.Models:
    """Returns the models as the programs run them. If the drafter `adapts`, it may stop early or use lookup."""
    target, drafter = models
    if adapts:
        drafter = with_ngrams(drafter.for_auto_depth(padding_is_free=target.head.compute.kernels.are_native))
    return step.Models(target, drafter if deepest else NoDrafter())


def sampling_settings(config: EngineConfig, vocab_size: int, max_context: int) -> dict[str, Any]:
    """Returns the fields of `Bucket` that an engine's options fix."""
    # Programs are cached by the processor's identity. A new object is traced anew, so it sees today's closure.
    if processor := config.logits_processor and functools.partial(config.logits_processor):
        logits_processor.check(processor, vocab_size, max_context)
    is_processed = config.logprobs_mode == "processed_logprobs"
    return {"processed_logprobs": is_processed, "logits_processor": processor}


def flatten(models: Any) -> tuple[Structure, list[Any]]:
    """Splits modules into their structure and their arrays. That takes milliseconds, so it is done only once."""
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
    """Returns `program` as a jitted function of (weights, state, ...) that donates the state.

    On a mesh, each device has its own shard of the state. The arguments after it and the results are replicated.
    """

    def run_shard(weights: list[jax.Array], flat: FlatState, args: tuple) -> tuple[FlatState, Any]:
        state, results = program(structure.merge(weights), flat.unflatten(), *args, **static)
        return FlatState.of(state), results

    def run(weights: list[jax.Array], state: FlatState, *args: Any) -> tuple[FlatState, Any]:
        if mesh is None:
            return run_shard(weights, state, args)
        sharded = jax.tree.map(shard_spec, state)
        specs: dict[str, Any] = {"in_specs": ([*structure.specs], sharded, jax.P()), "out_specs": (sharded, jax.P())}
        # Custom kernels do not declare how their results vary between devices, so `check_vma` must be off.
        return jax.shard_map(run_shard, mesh=mesh, check_vma=False, **specs)(weights, state, args)

    run.__name__ = program.__name__
    return jax.jit(run, donate_argnums=1)


def donatable_state(models: step.Models, cache_config: CacheConfig, weights: list[Any]) -> step.State:
    """Returns a new state in which every array has a buffer of its own.

    Donation frees a buffer, so an array that is also a weight, or that occurs twice in the state, is copied.
    """
    seen = set(map(id, weights))

    def copy_if_shared(array: jax.Array) -> jax.Array:
        shared = id(array) in seen
        seen.add(id(array))
        return array.copy() if shared else array

    return jax.tree.map(copy_if_shared, step.init_state(models, cache_config))
