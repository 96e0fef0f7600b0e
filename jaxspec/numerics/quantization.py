"""The types that a matrix may have, and int8 quantisation with a scale for each output channel."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.numerics.groups import Grouped

TARGET_BITS: dict[str | None, int] = {"int8": 8, "int4": 4}  # These values of `quantize` round the target.
BLOCK_ROWS = 32  # This many rows stay in the CPU's cache between finding their scales and rounding them.
EXACT_TERMS = 3  # This many int8 terms hold an activation about as exactly as float32 does.


class Int8(NamedTuple):
    values: Any  # int8 [..., outputs, inputs], or in the layout of `Kernels.pack`
    scales: Any  # float32 [..., outputs]


Weight = jax.Array | Int8 | Grouped


class Precision(NamedTuple):
    """Says how a model's matrices are rounded as they load, and how the CPU kernels multiply by them."""

    bits: int | None = None  # This is 4 or 8, or None to keep the matrices as they are stored.
    terms: int = EXACT_TERMS  # For an integer product, an activation is rounded to a sum of this many int8 terms.
    widens_int8: bool = False  # If this is true, an `Int8` is widened and multiplies unrounded activations.
    keeps_integers: bool = False  # If this is false, a checkpoint's matrices of integers are widened as they are read.


AS_STORED = Precision()


def values_and_scales(weight: Weight) -> tuple[jax.Array, jax.Array | None]:
    """Returns the values, and the scale of each output if there is one. Inside a program, XLA fuses the widening."""
    if isinstance(weight, Grouped):
        return weight.widen(), None
    return weight if isinstance(weight, Int8) else (weight, None)


def quantise(matrix: np.ndarray) -> Int8:
    """Scales each row so that its largest weight is 127 or -127. A non-finite weight gives a non-finite scale."""
    rows = matrix.reshape(-1, matrix.shape[-1])
    values, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    for first in range(0, len(rows), BLOCK_ROWS):
        block = rows[part := slice(first, first + BLOCK_ROWS)].astype(np.float32)
        scales[part] = np.abs(block).max(axis=1) / 127
        with np.errstate(invalid="ignore"):
            values[part] = np.rint(block / np.where(scales[part] == 0, 1, scales[part])[:, None])
    return Int8(values.reshape(matrix.shape), scales.reshape(matrix.shape[:-1]))
