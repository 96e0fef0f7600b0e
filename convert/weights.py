"""Loads a module's weights from a checkpoint, after checking that no tensor is missing or unexpected."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.config import check_dtype
from jaxspec.convert import matrices
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import Plan
from jaxspec.distributed.devices import Devices
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Constant, Matrix, TokenIds, Unrounded, held_type, split_of
from jaxspec.numerics.quantization import AS_STORED, Precision
from jaxspec.ops.kernels import Kernels


class LocatedWeight(NamedTuple):
    path: str
    variable: nnx.Variable
    sources: list[str]

    def rounding(self, bits: int) -> matrices.Rounding:
        return matrices.choose_rounding(self.variable, bits)


def parse_dtype(name: str) -> np.dtype | None:
    """Returns the dtype with this name, or None for "auto", which keeps the weights as they are stored."""
    return None if (name := check_dtype("dtype", name)) == "auto" else jnp.dtype(name)


def requested_dtype(variable: nnx.Variable, dtype: np.dtype | None) -> np.dtype | None:
    """Returns the dtype that the user's `dtype` option gives this weight, or None if it stays as stored."""
    return None if isinstance(variable, Constant | Unrounded) else dtype


def locate(plan: Plan, tensors: Tensors) -> list[LocatedWeight]:
    """Finds the stored tensors of each weight, without reading their data.

    It raises an error if a tensor is missing, has the wrong shape or is unexpected.
    """
    variables = {".".join(map(str, path)): v for path, v in nnx.iter_graph(plan.module) if isinstance(v, nnx.Variable)}
    found = [
        LocatedWeight(path, v, plan.names.tensors_for(path, v.shape, tensors.headers)) for path, v in variables.items()
    ]
    used, problems = {name for one in found for name in one.sources}, []
    if missing := sorted(used - tensors.headers.keys()):
        problems.append(f"lacks {list_names(missing)}, which its config.json calls for")
    unused = (name for name in tensors.headers.keys() - used if not plan.names.ignores(name))
    if unexpected := sorted(name for name in unused if not tensors.is_zero_bias(name)):
        problems.append(f"holds {list_names(unexpected)}, for which its config.json defines no weight")
    if problems:
        raise CheckpointError(f"{tensors.name} {', and '.join(problems)}.")
    for one in found:
        shape = one.variable.shape
        stored_shape = (*shape[:-2], *shape[:-3:-1]) if plan.names.is_transposed(one.sources[0]) else shape
        _check_shapes(tensors, one.sources, stored_shape)
    return found


def load_weights(
    plan: Plan,
    tensors: Tensors,
    kernels: Kernels,
    dtype: np.dtype | None,
    devices: Devices,
    *,
    precision: Precision = AS_STORED,
    part: nnx.Module | None = None,
) -> Any:
    """Loads the weights of the plan's module, or only of its submodule `part`, and returns the loaded module.

    Weights are cast to `dtype`, or stay as stored if it is None. `precision` may quantise the matrices. Each
    device receives only its own shard of a sharded weight.
    """
    module = plan.module if part is None else part
    node_ids = {id(node) for _, node in nnx.iter_graph(module)}
    located = [one for one in locate(plan, tensors) if id(one.variable) in node_ids]

    def priority(one: LocatedWeight) -> tuple[bool, int]:
        # Load token ids first, so that they are validated before a transform indexes with them. Then load the largest
        # matrices: packing needs a temporary copy, and the most memory is free at the start.
        return isinstance(one.variable, TokenIds), math.prod(one.variable.shape)

    for one in sorted(located, key=priority, reverse=True):
        variable = one.variable
        if isinstance(variable, Matrix):
            matrix = _read_matrix(one, plan, tensors, dtype, precision, kernels)
            variable.set_value(matrices.place_matrix(matrix, variable, precision, kernels, devices))
            continue
        value = _read(one, plan, tensors, dtype)
        if isinstance(variable, TokenIds):
            value = _checked_ids(value, variable.vocab_size, f"{one.sources[0]} of {tensors.name}")
        else:
            value = value.astype(held_type(variable))
        variable.set_value(matrices.place(value, split_of(variable), devices))
    return module


def is_stored_by_rows(located: LocatedWeight, plan: Plan) -> bool:
    """Returns whether a weight is a matrix whose rows are those of its stored tensors."""
    is_rearranged = plan.names.is_transposed(located.sources[0]) or located.path in plan.names.transforms
    return isinstance(located.variable, Matrix) and not is_rearranged


def _read_matrix(
    located: LocatedWeight, plan: Plan, tensors: Tensors, dtype: np.dtype | None, precision: Precision, kernels: Kernels
) -> matrices.HostMatrix:
    variable, headers = located.variable, [tensors.headers[name] for name in located.sources]
    rounding = located.rounding(precision.bits or 8)
    has_rows = is_stored_by_rows(located, plan) or headers[0].is_mxfp4  # Only MXFP4's widened form is transposed.
    if precision.keeps_integers and has_rows and matrices.can_keep(headers, rounding):
        joined = matrices.join_integers([one.quantised.read() for one in headers if one.quantised], variable)
        if joined is not None:
            return joined
    value = _read(located, plan, tensors, dtype).reshape(variable.shape)
    return matrices.round_matrix(value, rounding, kernels) if precision.bits else value


def _read(located: LocatedWeight, plan: Plan, tensors: Tensors, dtype: np.dtype | None) -> np.ndarray:
    path, variable, sources = located
    wanted = requested_dtype(variable, dtype)
    value = tensors.read_integers(*sources) if isinstance(variable, TokenIds) else _join(tensors, sources, wanted)
    if plan.names.is_transposed(sources[0]):
        value = value.mT
    return plan.names.transforms[path](value, tensors) if path in plan.names.transforms else value


def _join(tensors: Tensors, sources: Sequence[str], dtype: np.dtype | None) -> np.ndarray:
    parts = [tensors.read(name, dtype) for name in sources]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _checked_ids(ids: np.ndarray, vocab_size: int, name: str) -> np.ndarray:
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
        raise CheckpointError(f"{name} must give distinct token ids from 0 to {vocab_size - 1}.")
    return ids.astype(np.int32)


def _check_shapes(tensors: Tensors, sources: Sequence[str], expected: tuple[int, ...]) -> None:
    shapes = {name: tensors.headers[name].shape for name in sources}
    if len(expected) == 3 and (len(sources) > 1 or len(shapes[sources[0]]) == 2):
        # The stack of experts is stored as separate matrices, each with an equal share of the rows.
        shape_of_each = expected[0] * expected[1] // len(sources), expected[2]
        for name in sources:
            _check_shapes(tensors, [name], shape_of_each)
    elif (
        any(not s or s[1:] != expected[1:] for s in shapes.values())
        or sum(s[0] for s in shapes.values()) != expected[0]
    ):
        found = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
        together = " together" if len(sources) > 1 else ""
        raise CheckpointError(f"In {tensors.name}, {found}, but its config.json calls for {list(expected)}{together}.")


def list_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
