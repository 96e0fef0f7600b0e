"""Weight-only int8 quantisation, with a scale for each output channel. Activations and sums are never quantised."""

from typing import Any, NamedTuple

import jax
import numpy as np

BLOCK_ROWS = 32  # This many rows stay in the CPU's cache between finding their scales and rounding them.


class Int8(NamedTuple):
    values: Any  # int8 [..., outputs, inputs], or in the layout of `Kernels.pack`
    scales: Any  # float32 [..., outputs]


Weight = jax.Array | Int8


def values_and_scales(weight: Weight) -> tuple[jax.Array, jax.Array | None]:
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
