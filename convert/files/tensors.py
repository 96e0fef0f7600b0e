"""Gives access to a checkpoint's tensors by name. Each tensor is read only when it is needed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxspec.errors import CheckpointError
from jaxspec.numerics.groups import Grouped

FLOAT_TYPES: dict[str, np.dtype] = {
    "F32": jnp.dtype("float32"),
    "F16": jnp.dtype("float16"),
    "BF16": jnp.dtype("bfloat16"),
}
INTEGER_TYPES: dict[str, np.dtype] = {"I32": jnp.dtype("int32"), "I64": jnp.dtype("int64")}
TYPES = FLOAT_TYPES | INTEGER_TYPES | {"U8": jnp.dtype("uint8")}
TYPE_NAMES = {dtype.name: name for name, dtype in TYPES.items()}


class Quantised(NamedTuple):
    """Reads a matrix of integers, or of MXFP4, without widening it."""

    read: Callable[[], Grouped]
    bits: int
    group: int
    may_have_order: bool = False
    # If this is true, the header is [experts, inputs, outputs], as the float tensor is. `read` never transposes.
    is_mxfp4: bool = False


class Header(NamedTuple):
    # A tensor that is computed from others may be returned in a wider type than `dtype`.
    read: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    dtype: str  # This is the safetensors name, such as "BF16".
    quantised: Quantised | None = None  # If this is set, `read` widens the matrix, and `dtype` is the model's.

    @classmethod
    def of(cls, array: np.ndarray) -> "Header":
        return cls(lambda: array, array.shape, TYPE_NAMES[array.dtype.name])

    @classmethod
    def of_quantised(cls, quantised: Quantised, shape: tuple[int, ...], dtype: str) -> "Header":
        def read() -> np.ndarray:
            return quantised.read().widen().mT if quantised.is_mxfp4 else quantised.read().widen()

        return cls(read, shape, dtype, quantised)

    @property
    def is_mxfp4(self) -> bool:
        return self.quantised is not None and self.quantised.is_mxfp4

    @property
    def integer_bits(self) -> int | None:
        """Returns the bits of a matrix of integers, and None for any other tensor."""
        return self.quantised.bits if self.quantised and not self.is_mxfp4 else None


class Tensors:
    """Holds a checkpoint's tensor headers. `dropped` maps each stored tensor that was left out to the reason."""

    def __init__(self, name: str, headers: dict[str, Header], *, headers_only: bool = False):
        if not headers:
            raise CheckpointError(f"The weight files of {name} hold no tensors.")
        self.name, self.headers, self.headers_only = name, headers, headers_only
        self.dropped: dict[str, str] = {}

    @property
    def main_dtype(self) -> np.dtype:
        """Returns the dtype of the largest tensor."""
        return self.dtype(max(self.headers, key=lambda name: math.prod(self.headers[name].shape)))

    @property
    def quantised_bits(self) -> int | None:
        """Returns the bits of the narrowest matrix of integers, or None if there is none."""
        return min((one.integer_bits for one in self.headers.values() if one.integer_bits), default=None)

    @property
    def has_mxfp4(self) -> bool:
        return any(one.is_mxfp4 for one in self.headers.values())

    def dtype(self, name: str) -> np.dtype:
        stored = self.headers[name].dtype
        if stored not in FLOAT_TYPES:
            raise CheckpointError(
                f"{name} of {self.name} is stored as {stored}. Use F32, F16 or BF16 weights, or a quantised "
                "checkpoint with its scales and its quantization_config."
            )
        return FLOAT_TYPES[stored]

    def integer_dtype(self, name: str) -> np.dtype:
        if (stored := self.headers[name].dtype) not in INTEGER_TYPES:
            raise CheckpointError(f"{name} of {self.name} is stored as {stored}. Token ids must be I32 or I64.")
        return INTEGER_TYPES[stored]

    def read(self, name: str, dtype: np.dtype | None = None) -> np.ndarray:
        """Reads a float tensor as `dtype`, or in its stored dtype if that is None."""
        stored = self.dtype(name)
        return self.headers[name].read().astype(dtype or stored, copy=False)

    def read_integers(self, name: str) -> np.ndarray:
        self.integer_dtype(name)
        return self.headers[name].read()

    def is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ stores zeros for a matrix with no bias. With `headers_only`, any quantised matrix's bias counts."""
        matrix = self.headers.get(name.removesuffix("bias") + "weight") if name.endswith(".bias") else None
        return matrix is not None and (matrix.quantised is not None if self.headers_only else not self.read(name).any())

    def are_equal(self, first: str, second: str) -> bool:
        """Returns whether two tensors are equal. With `headers_only`, an equal shape and dtype count as equal."""
        if self.headers[first][1:3] != self.headers[second][1:3]:
            return False
        return self.headers_only or self.read(first).tobytes() == self.read(second).tobytes()
