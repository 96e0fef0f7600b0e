"""Joins experts that are stored one by one into the stacks that transformers holds, and that adapters refer to."""

import functools
import itertools

import numpy as np

from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.errors import CheckpointError


def stack_experts(tensors: Tensors, module: str) -> None:
    """Replaces the matrices of the experts in `module` with stacks [experts, outputs, inputs], if they are separate."""
    headers = tensors.headers
    count = next(expert for expert in itertools.count() if f"{module}.{expert}.down_proj.weight" not in headers)
    is_gated = f"{module}.0.gate_proj.weight" in headers
    stacks = {"gate_up_proj": ["gate_proj", "up_proj"]} if is_gated else {"up_proj": ["up_proj"]}
    for stack, projections in (stacks | {"down_proj": ["down_proj"]}).items() if count else ():
        names = [f"{module}.{expert}.{projection}.weight" for expert in range(count) for projection in projections]
        for name in names:
            if name not in headers or len(headers[name].shape) != 2 or headers[name].shape != headers[names[0]].shape:
                raise CheckpointError(f"In {tensors.name}, {name} is missing, or is not a matrix like {names[0]}.")
        dtypes, (rows, columns) = {tensors.dtype(name) for name in names}, headers[names[0]].shape
        parts, shape = [headers.pop(name) for name in names], (count, len(projections) * rows, columns)
        dtype = parts[0].dtype if len(dtypes) == 1 else "F32"
        headers[f"{module}.{stack}"] = Header(functools.partial(_stacked, parts, shape), shape, dtype)


def _stacked(parts: list[Header], shape: tuple[int, ...]) -> np.ndarray:
    stack = np.empty((len(parts), *parts[0].shape), np.float32)
    for index, part in enumerate(parts):
        stack[index] = part.read()
    return stack.reshape(shape)
