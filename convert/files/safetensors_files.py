"""Reads safetensors files."""

import functools
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Header
from jaxspec.errors import CheckpointError

# The NumPy interface of safetensors cannot read these dtypes.
FP8_TYPES = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu}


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
    return {
        name: Header(functools.partial(_read, path, name, *shape_and_dtype), *shape_and_dtype)
        for name, shape_and_dtype in described.items()
    }


def _read(path: Path, name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if dtype in FP8_TYPES:
        with path.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data = np.fromfile(stream, np.uint8, math.prod(shape), offset=header[name]["data_offsets"][0])
        return data.view(FP8_TYPES[dtype]).reshape(shape)
    # Reopen the file for each tensor: the pages of a file that stayed mapped would double the resident memory.
    with safe_open(path, framework="numpy") as file:
        return file.get_tensor(name)
