"""Reads safetensors files, single or sharded, one tensor at a time."""

import glob
import math
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxspec.convert.source import Source
from jaxspec.errors import CheckpointError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES: dict[str, np.dtype] = {
    "F32": jnp.dtype("float32"),
    "F16": jnp.dtype("float16"),
    "BF16": jnp.dtype("bfloat16"),
}


class Header(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.


class Tensors:
    def __init__(self, source: Source):
        self.name = source.name
        self.headers: dict[str, Header] = {}
        for path in _weight_files(source):
            try:
                with safe_open(path, framework="numpy") as file:
                    slices = {name: file.get_slice(name) for name in file.offset_keys()}
                    headers = {name: Header(path, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
            except (OSError, SafetensorError) as error:
                raise CheckpointError(
                    f"{path.name} of {self.name} is not a whole safetensors file ({error}). Download it again."
                ) from error
            if repeated := sorted(headers.keys() & self.headers.keys()):
                other = self.headers[repeated[0]].path.name
                raise CheckpointError(f"{self.name} stores {repeated[0]} twice, in {other} and in {path.name}.")
            self.headers |= headers
        if not self.headers:
            raise CheckpointError(f"The weight files of {self.name} hold no tensors.")

    @property
    def main_dtype(self) -> np.dtype:
        """The type of the largest tensor."""
        return self.dtype(max(self.headers, key=lambda name: math.prod(self.headers[name].shape)))

    def dtype(self, name: str) -> np.dtype:
        stored = self.headers[name].dtype
        if stored not in FLOAT_TYPES:
            raise CheckpointError(f"{name} of {self.name} is stored as {stored}. Use F32, F16 or BF16 weights.")
        return FLOAT_TYPES[stored]

    def read(self, name: str) -> np.ndarray:
        self.dtype(name)
        return self._read(name)

    def read_integers(self, name: str) -> np.ndarray:
        if (stored := self.headers[name].dtype) not in ("I32", "I64"):
            raise CheckpointError(f"{name} of {self.name} is stored as {stored}. Token ids must be I32 or I64.")
        return self._read(name)

    def are_equal(self, *names: str) -> bool:
        first, second = map(self.read, names)
        return first.dtype == second.dtype and np.array_equal(first.view(np.uint16), second.view(np.uint16))

    def _read(self, name: str) -> np.ndarray:
        # Opened anew each time: the pages of a file that stays mapped would double the resident memory.
        with safe_open(self.headers[name].path, framework="numpy") as file:
            return file.get_tensor(name)


def _weight_files(source: Source) -> list[Path]:
    """An index decides which files count; without one, the single file does."""
    names = [SINGLE]
    if source.has(INDEX):
        weight_map = source.read_json(INDEX).get("weight_map")
        if (
            not isinstance(weight_map, dict)
            or not weight_map
            or not all(isinstance(v, str) for v in weight_map.values())
        ):
            raise CheckpointError(f'{INDEX} of {source.name} has no "weight_map" from tensors to files.')
        names = sorted(set(weight_map.values()))
    source.fetch([glob.escape(name) for name in names])
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{INDEX} of {source.name} names {name}, which is outside its folder.")
        if not source.has(name):
            mend = f"{INDEX} lists it." if source.has(INDEX) else "Only safetensors weights can be read."
            raise CheckpointError(f"{source.name} has no {name}. {mend}")
    return [source.folder / name for name in names]
