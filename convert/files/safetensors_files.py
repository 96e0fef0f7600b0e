"""Reads safetensors files."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import TYPES, Header
from jaxspec.errors import CheckpointError

# A file may hold more types than a converted folder does, such as the codes and scales of a quantised checkpoint.
STORED_TYPES: dict[str, DTypeLike] = {
    **TYPES,
    **{"I8": np.int8, "I16": np.int16, "U16": np.uint16, "U32": np.uint32, "U64": np.uint64},
    **{"F64": np.float64, "BOOL": np.bool_},
    **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu},
}


def read_headers(source: Source, filename: str) -> dict[str, Header]:
    if source.headers_only and not source.has(filename):
        described = source.remote_tensors(filename)
    else:
        try:
            with safe_open(source.path(filename), framework="numpy") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                described = {name: (tuple(one.get_shape()), one.get_dtype()) for name, one in slices.items()}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"{filename} of {source.name} is not a complete safetensors file ({error}). Download it again."
            ) from error
    path = source.folder / filename
    offsets = functools.cache(functools.partial(_read_offsets, path))
    return {
        name: Header(functools.partial(_read, path, name, offsets, *shape_and_dtype), *shape_and_dtype)
        for name, shape_and_dtype in described.items()
    }


def _read_offsets(path: Path) -> dict[str, int]:
    """Returns where each tensor starts in a file whose header `safe_open` has validated."""
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        return {name: stream.tell() + one["data_offsets"][0] for name, one in header.items() if name != "__metadata__"}


def _read(
    path: Path, name: str, offsets: Callable[[], dict[str, int]], shape: tuple[int, ...], dtype: str
) -> np.ndarray:
    """NumPy reads into huge pages, three times as fast as `safe_open`, which also cannot give FP8 arrays."""
    if dtype not in STORED_TYPES:
        raise CheckpointError(f"{name} of {path.name} is stored as {dtype}, which jaxspec cannot read.")
    return np.fromfile(path, STORED_TYPES[dtype], math.prod(shape), offset=offsets()[name]).reshape(shape)
