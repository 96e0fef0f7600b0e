"""A checkpoint's tensors by name. Each is read only when it is asked for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxspec.errors import CheckpointError

FLOAT_TYPES: dict[str, np.dtype] = {
    "F32": jnp.dtype("float32"),
    "F16": jnp.dtype("float16"),
    "BF16": jnp.dtype("bfloat16"),
}
INTEGER_TYPES: dict[str, np.dtype] = {"I32": jnp.dtype("int32"), "I64": jnp.dtype("int64")}
TYPES = FLOAT_TYPES | INTEGER_TYPES
TYPE_NAMES = {dtype.name: name for name, dtype in TYPES.items()}


class Header(NamedTuple):
    read: Callable[[], np.ndarray]  # A tensor that is computed from others may come wider than `dtype`.
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.

    @classmethod
    def of(cls, array: np.ndarray) -> "Header":
        return cls(lambda: array, array.shape, TYPE_NAMES[array.dtype.name])


class Tensors:
    """`dropped` gives the reason for each stored tensor that was left out on reading."""

    def __init__(self, name: str, headers: dict[str, Header], *, headers_only: bool = False):
        if not headers:
            raise CheckpointError(f"The weight files of {name} hold no tensors.")
        self.name, self.headers, self._headers_only = name, headers, headers_only
        self.dropped: dict[str, str] = {}

    @property
    def main_dtype(self) -> np.dtype:
        """The type of the largest tensor."""
        return self.dtype(max(self.headers, key=lambda name: math.prod(self.headers[name].shape)))

    def dtype(self, name: str) -> np.dtype:
        stored = self.headers[name].dtype
        if stored not in FLOAT_TYPES:
            raise CheckpointError(
                f"{name} of {self.name} is stored as {stored}. Use F32, F16 or BF16 weights, or FP8 with block scales."
            )
        return FLOAT_TYPES[stored]

    def integer_dtype(self, name: str) -> np.dtype:
        if (stored := self.headers[name].dtype) not in INTEGER_TYPES:
            raise CheckpointError(f"{name} of {self.name} is stored as {stored}. Token ids must be I32 or I64.")
        return INTEGER_TYPES[stored]

    def read(self, name: str, dtype: np.dtype | None = None) -> np.ndarray:
        """As `dtype`, or as stored."""
        stored = self.dtype(name)
        return self.headers[name].read().astype(dtype or stored, copy=False)

    def read_integers(self, name: str) -> np.ndarray:
        self.integer_dtype(name)
        return self.headers[name].read()

    def are_equal(self, first: str, second: str) -> bool:
        """From headers alone, two tensors of one shape and type are taken to be."""
        if self.headers[first][1:] != self.headers[second][1:]:
            return False
        return self._headers_only or self.read(first).tobytes() == self.read(second).tobytes()
