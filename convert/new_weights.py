"""Presents weights that are in memory as a checkpoint, so that they load as stored ones do."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxspec.convert import export, weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.files.tensors import FLOAT_TYPES, TYPE_NAMES, Header, Tensors
from jaxspec.distributed.devices import to_host
from jaxspec.errors import CheckpointError, OptionError, brief
from jaxspec.layers.weights import Matrix
from jaxspec.models.base import check_target


def as_checkpoint(given: Any, original: Checkpoint, dtype: np.dtype | None, *, copies: bool) -> Checkpoint:
    """Returns `original` with the weights of a target module, or of a mapping from published names to arrays.

    Args:
        dtype: The option that `original` was loaded with. If it is None, the weights get the types stored there.
        copies: Whether reading a tensor copies it. Its owner may change it later, and `device_put` need not copy.
    """
    name = f"The update of {original.name}"
    if isinstance(given, Mapping) and not isinstance(given, nnx.State):
        headers = {key: _header(key, array) for key, array in given.items()}
    elif isinstance(given, nnx.Module):
        headers = export.published_tensors(check_target(given), original)
    else:
        raise OptionError(
            f"The weights must be a target module, or a mapping from published tensor names to arrays, not a "
            f"{type(given).__name__}. For an nnx.State, pass nnx.merge(graphdef, state)."
        )
    if not headers:
        raise CheckpointError(f"{name} holds no tensors.")
    for key, header in headers.items():
        if (stored := original.tensors.headers.get(key)) and stored.shape != header.shape:
            raise CheckpointError(f"{name} has {key} of shape {list(header.shape)}, not {list(stored.shape)}.")
    tuned = original.with_tensors(tensors := Tensors(name, headers))
    _check_same_weights(tuned, original)

    # Vectors are held in float32, so they are rounded only as the `dtype` option would round them.
    is_other_type = tensors.main_dtype != original.tensors.main_dtype
    exact = {
        source
        for one in tuned.located
        if not isinstance(one.variable, Matrix)
        and not (is_other_type and weights.requested_dtype(one.variable, tensors.main_dtype))
        for source in one.sources
    }
    usual_type = TYPE_NAMES[original.tensors.main_dtype.name]
    for key, header in headers.items():
        stored_type = stored.dtype if (stored := original.tensors.headers.get(key)) else usual_type
        if header.dtype in FLOAT_TYPES and stored_type in FLOAT_TYPES:
            wanted = header.dtype if dtype or key in exact else stored_type
            headers[key] = Header(functools.partial(_cast, header, FLOAT_TYPES[wanted], copies), header.shape, wanted)
    return tuned


def _header(name: Any, array: Any) -> Header:
    if not isinstance(name, str) or not hasattr(array, "__dlpack__"):
        raise OptionError(
            f"The weights must map tensor names to arrays, but {brief(name)} is a {type(array).__name__}."
        )
    kind = str(array.dtype).removeprefix("torch.")
    return Header(functools.partial(_read, name, array), tuple(array.shape), TYPE_NAMES.get(kind, kind))


def _read(name: str, array: Any) -> np.ndarray:
    try:
        return to_host(array if isinstance(array, np.ndarray | jax.Array) else jax.numpy.from_dlpack(array))
    except (BufferError, RuntimeError) as error:  # The array may have been donated, or may require a gradient.
        raise CheckpointError(f"The new {name} cannot be read: {error}") from error


def _cast(header: Header, dtype: np.dtype, copies: bool) -> np.ndarray:
    return header.read().astype(dtype, copy=copies)


def _check_same_weights(tuned: Checkpoint, original: Checkpoint) -> None:
    """Loading lets the tensors decide about biases and a tied LM head, but an engine's programs are compiled."""
    if original.is_tied and not tuned.is_tied:
        raise CheckpointError(f"{tuned.name} has an lm_head.weight that differs from the embedding it is tied to.")
    old, new = ({one.path: one.sources for one in each.located} for each in (original, tuned))
    if missing := [name for path in old if path not in new for name in old[path]]:
        raise CheckpointError(f"{tuned.name} lacks {weights.list_names(missing)}.")
    if unknown := [name for path in new if path not in old for name in new[path]]:
        raise CheckpointError(f"{tuned.name} holds {weights.list_names(unknown)}, for which the model has no weight.")
