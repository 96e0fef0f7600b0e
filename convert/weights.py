"""Fills a module's weights from a checkpoint's tensors, after accounting for every one of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.config import DTYPES
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import Plan
from jaxspec.distributed.devices import Devices
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Constant, Matrix, TokenIds, Unrounded, split_of
from jaxspec.numerics.quantization import Int8, quantise
from jaxspec.ops.kernels import Kernels
from jaxspec.utils import validation


class Located(NamedTuple):
    path: str
    variable: nnx.Variable
    sources: list[str]


def parse_dtype(name: str) -> np.dtype | None:
    """None for weights as they are stored."""
    return None if validation.one_of("dtype", name, DTYPES) == "auto" else jnp.dtype(name)


def rounding(variable: nnx.Variable, dtype: np.dtype | None) -> np.dtype | None:
    """The type that a user's `dtype` gives this weight."""
    return None if isinstance(variable, Constant | Unrounded) else dtype


def locate(plan: Plan, tensors: Tensors) -> list[Located]:
    """Each weight's tensors. It reads no data, and raises for a tensor that is missing, misshapen or unexplained."""
    variables = {".".join(map(str, path)): v for path, v in nnx.iter_graph(plan.module) if isinstance(v, nnx.Variable)}
    found = [Located(path, v, plan.names.tensors_for(path, v.shape, tensors.headers)) for path, v in variables.items()]
    used, faults = {name for one in found for name in one.sources}, []
    if missing := sorted(used - tensors.headers.keys()):
        faults.append(f"lacks {_some(missing)}, which its config.json calls for")
    if unexplained := sorted(name for name in tensors.headers.keys() - used if not plan.names.ignores(name)):
        faults.append(f"holds {_some(unexplained)}, for which its config.json has no place")
    if faults:
        raise CheckpointError(f"{tensors.name} {', and '.join(faults)}.")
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
    int8: bool = False,
    part: nnx.Module | None = None,
) -> Any:
    """The plan's module or a `part` of it, with each weight as `dtype` or as stored, or with its matrices as `int8`.

    No device is sent more than its own piece.
    """
    module = plan.module if part is None else part
    own = {id(node) for _, node in nnx.iter_graph(module)}
    located = [one for one in locate(plan, tensors) if id(one.variable) in own]

    def urgency(one: Located) -> tuple[bool, int]:
        # Ids are checked before a transform uses them. A large matrix is copied while there is still room.
        return isinstance(one.variable, TokenIds), math.prod(one.variable.shape)

    for path, variable, sources in sorted(located, key=urgency, reverse=True):
        wanted = rounding(variable, dtype)
        value = tensors.read_integers(*sources) if isinstance(variable, TokenIds) else _join(tensors, sources, wanted)
        if plan.names.is_transposed(sources[0]):
            value = value.mT
        if path in plan.names.transforms:
            value = plan.names.transforms[path](value, tensors)
        if isinstance(variable, TokenIds):
            value = _checked_ids(value, variable.vocab_size, f"{sources[0]} of {tensors.name}")
        elif isinstance(variable, Matrix):
            value = value.reshape(variable.shape)
        else:
            value = value.astype(np.float32)  # Vectors are small, and used in float32.
        place = _place_quantised if int8 and isinstance(variable, Matrix) else _place
        variable.set_value(place(value, variable, kernels, devices))
    return module


def _place(value: np.ndarray, variable: nnx.Variable, kernels: Kernels, devices: Devices) -> jax.Array:
    lay_out = kernels.pack if isinstance(variable, Matrix) else np.asarray
    if split := split_of(variable):
        return devices.shard(lambda shard: lay_out(split.take_shard(value, shard)))
    return devices.replicate(lay_out(value))


def _place_quantised(value: np.ndarray, variable: nnx.Variable, kernels: Kernels, devices: Devices) -> Int8:
    """It is quantised whole, so the result does not depend on the number of devices."""
    values, scales = quantise(value)
    if split := split_of(variable):
        placed = devices.shard(lambda shard: split.take_shard(scales, shard) if split.axis < scales.ndim else scales)
    else:
        placed = devices.replicate(scales)
    return Int8(_place(values, variable, kernels, devices), placed)


def _join(tensors: Tensors, sources: Sequence[str], dtype: np.dtype | None) -> np.ndarray:
    parts = [tensors.read(name, dtype) for name in sources]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _checked_ids(ids: np.ndarray, vocab_size: int, name: str) -> np.ndarray:
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
        raise CheckpointError(f"{name} must lead to distinct token ids from 0 to {vocab_size - 1}.")
    return ids.astype(np.int32)


def _check_shapes(tensors: Tensors, sources: Sequence[str], expected: tuple[int, ...]) -> None:
    shapes = {name: tensors.headers[name].shape for name in sources}
    if len(expected) == 3 and (len(sources) > 1 or len(shapes[sources[0]]) == 2):
        # A stack that is stored as matrices, each with an equal share of the rows.
        share = expected[0] * expected[1] // len(sources), expected[2]
        for name in sources:
            _check_shapes(tensors, [name], share)
    elif (
        any(not s or s[1:] != expected[1:] for s in shapes.values())
        or sum(s[0] for s in shapes.values()) != expected[0]
    ):
        found = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
        together = " together" if len(sources) > 1 else ""
        raise CheckpointError(f"In {tensors.name}, {found}, but its config.json calls for {list(expected)}{together}.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
