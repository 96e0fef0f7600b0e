"""Runs a function of a model's weights on the model's own shards, or within the caller's mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxspec.distributed.devices import Devices
from jaxspec.errors import OptionError

Function = Callable[[list[jax.Array], Any], Any]  # It takes the weights, and a pytree of arrays with a batch axis.


def callers_mesh(arrays: Any) -> AbstractMesh | None:
    """Returns the mesh that is set or that the arrays are on. In a `shard_map` the caller has split the work: None."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.manual_axes else mesh


def with_auto_axes(function: Function, weights: list[jax.Array], rows: Any, result_spec: jax.P) -> Any:
    """Lets XLA choose the shardings inside `function`, whose gathers and loops have no explicit ones."""
    if (mesh := callers_mesh((rows, weights))) is None or not mesh.explicit_axes:
        return function(weights, rows)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.NamedSharding(mesh, result_spec))(weights, rows)


def tensor_parallel(function: Function, count: int, specs: tuple[jax.P, ...]) -> Function:
    """Gives each device its shard of the weights, and every row."""
    mesh = Devices(count).mesh
    assert mesh is not None

    def run(weights: list[jax.Array], rows: Any) -> Any:
        if (outer := jax.sharding.get_abstract_mesh()).manual_axes or not (outer.empty or outer.size == count):
            raise OptionError(
                f"A model with tensor_parallel={count} runs on its own {count} devices, and not in a shard_map or in "
                "a mesh of another size. To shard its weights in your own way, load it with tensor_parallel=1."
            )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            options: dict[str, Any] = {"in_specs": ([*specs], jax.P()), "out_specs": jax.P()}
            return jax.shard_map(function, mesh=mesh, check_vma=False, **options)(weights, rows)

    return run


def data_parallel(function: Function) -> Function:
    """Gives each device of the caller's mesh, if there is one, all of the weights and a share of the rows.

    XLA cannot partition our kernels, and this way the devices need not communicate while they decode.
    """

    def run(weights: list[jax.Array], rows: Any) -> Any:
        if (mesh := callers_mesh((rows, weights))) is None:
            return function(weights, rows)
        batch, by_row = len(jax.tree.leaves(rows)[0]), jax.P(mesh.axis_names)
        padded = jax.tree.map(lambda x: jnp.pad(x, [(0, -batch % mesh.size)] + [(0, 0)] * (x.ndim - 1)), rows)
        options: dict[str, Any] = {"in_specs": (jax.P(), by_row), "out_specs": by_row}
        results = jax.shard_map(function, mesh=mesh, check_vma=False, **options)(weights, padded)
        return jax.tree.map(lambda x: x[:batch], results)

    return run
