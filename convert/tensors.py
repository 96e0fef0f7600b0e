"""Reads weight files, single or sharded, one tensor at a time."""

import functools
import glob
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxspec.convert import torch_files
from jaxspec.convert.source import Source
from jaxspec.errors import CheckpointError

SINGLE_FILES = "model.safetensors", "pytorch_model.bin"  # In order of preference. Each may have an index instead.
FLOAT_TYPES: dict[str, np.dtype] = {
    "F32": jnp.dtype("float32"),
    "F16": jnp.dtype("float16"),
    "BF16": jnp.dtype("bfloat16"),
}


class Header(NamedTuple):
    read: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.


class Tensors:
    def __init__(self, source: Source):
        self.name = source.name
        self.headers: dict[str, Header] = {}
        files: dict[str, str] = {}
        for path in _weight_files(source):
            headers = (_torch_headers if path.suffix == ".bin" else _safetensors_headers)(path, self.name)
            if repeated := min(headers.keys() & files.keys(), default=None):
                raise CheckpointError(f"{self.name} stores {repeated} twice, in {files[repeated]} and in {path.name}.")
            self.headers |= headers
            files |= dict.fromkeys(headers, path.name)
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
        return self.headers[name].read()

    def read_integers(self, name: str) -> np.ndarray:
        if (stored := self.headers[name].dtype) not in ("I32", "I64"):
            raise CheckpointError(f"{name} of {self.name} is stored as {stored}. Token ids must be I32 or I64.")
        return self.headers[name].read()

    def are_equal(self, *names: str) -> bool:
        first, second = map(self.read, names)
        return first.dtype == second.dtype and np.array_equal(first.view(np.uint16), second.view(np.uint16))


def _safetensors_headers(path: Path, owner: str) -> dict[str, Header]:
    def read(name: str) -> np.ndarray:
        # Opened anew each time: the pages of a file that stays mapped would double the resident memory.
        with safe_open(path, framework="numpy") as file:
            return file.get_tensor(name)

    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                n: Header(functools.partial(read, n), tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()
            }
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{path.name} of {owner} is not a whole safetensors file ({error}). Download it again."
        ) from error


def _torch_headers(path: Path, owner: str) -> dict[str, Header]:
    return {
        name: Header(
            functools.partial(torch_files.to_numpy, tensor), tuple(tensor.shape), torch_files.type_name(tensor)
        )
        for name, tensor in torch_files.load(path, owner).items()
    }


def _weight_files(source: Source) -> list[Path]:
    """An index decides which files count; without one, the single file does."""
    for single in SINGLE_FILES:
        if source.has(index := f"{single}.index.json"):
            return _shards(source, index)
        source.fetch([single])
        if source.has(single):
            return [source.folder / single]
    raise CheckpointError(f"{source.name} has no {' or '.join(SINGLE_FILES)}, and no index of shards.")


def _shards(source: Source, index: str) -> list[Path]:
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f'{index} of {source.name} has no "weight_map" from tensors to files.')
    names = sorted(set(weight_map.values()))
    source.fetch([glob.escape(name) for name in names])
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{index} of {source.name} names {name}, which is outside its folder.")
        if not source.has(name):
            raise CheckpointError(f"{source.name} has no {name}. {index} lists it.")
    return [source.folder / name for name in names]
