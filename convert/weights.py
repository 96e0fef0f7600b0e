"""Fills a model's weights from a checkpoint's tensors, after accounting for every one of them."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxspec.convert.names import NameTable
from jaxspec.convert.tensors import Tensors
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Matrix
from jaxspec.ops.kernels import Kernels


def has_own_head(tensors: Tensors, names: NameTable) -> bool:
    """Whether the checkpoint stores an LM head that is more than a copy of its embedding."""
    if names.head not in tensors.headers or names.embedding not in tensors.headers:
        return False
    head, embedding = tensors.read(names.head), tensors.read(names.embedding)
    return head.dtype != embedding.dtype or not np.array_equal(head.view(np.uint16), embedding.view(np.uint16))


def fill(model: Any, tensors: Tensors, names: NameTable, kernels: Kernels, dtype: np.dtype | None) -> None:
    """Gives each parameter its value, as `dtype` or as stored."""
    plan = [
        (variable, names.tensors_for(".".join(map(str, path))))
        for path, variable in nnx.iter_graph(model)
        if isinstance(variable, nnx.Param)
    ]
    only_head = names.head in tensors.headers and names.embedding not in tensors.headers
    if only_head and not any(names.head in sources for _, sources in plan):
        # Some writers keep a tied matrix under the head's name alone.
        plan = [(variable, [names.head] if sources == [names.embedding] else sources) for variable, sources in plan]
    used = {name for _, sources in plan for name in sources}
    if missing := sorted(used - tensors.headers.keys()):
        raise CheckpointError(f"{tensors.name} lacks {_some(missing)}, which its config.json calls for.")
    unused = tensors.headers.keys() - used - {names.head}  # A head that goes unused is the embedding's copy.
    if unexplained := sorted(name for name in unused if not re.fullmatch(names.derived, name)):
        raise CheckpointError(f"{tensors.name} holds {_some(unexplained)}, for which its config.json has no place.")
    for variable, sources in plan:
        _check_shapes(tensors, sources, variable.shape)

    for variable, sources in plan:
        parts = [tensors.read(name) for name in sources]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        value = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if isinstance(variable, Matrix):
            value = kernels.pack(value.astype(dtype or value.dtype, copy=False))
        else:
            value = value.astype(dtype or value.dtype).astype(np.float32)  # Vectors are small, and used in float32.
        variable.set_value(jax.device_put(value))


def _check_shapes(tensors: Tensors, sources: Sequence[str], expected: tuple[int, ...]) -> None:
    shapes = [tensors.headers[name].shape for name in sources]
    if any(not shape or shape[1:] != expected[1:] for shape in shapes) or sum(s[0] for s in shapes) != expected[0]:
        found = ", ".join(f"{name} is {list(shape)}" for name, shape in zip(sources, shapes, strict=True))
        together = " together" if len(sources) > 1 else ""
        raise CheckpointError(f"In {tensors.name}, {found}, but its config.json calls for {list(expected)}{together}.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
