"""Weight matrices as 8-bit integers, with a scale for each output. Activations and sums are never quantised."""

from typing import Any, NamedTuple

import jax
import numpy as np

ROWS_AT_ONCE = 32  # They stay in the processor's cache between the passes.


class Int8(NamedTuple):
    values: Any  # int8 [..., outputs, inputs], or as `Kernels.pack` lays that out
    scales: Any  # float32 [..., outputs]


Weight = jax.Array | Int8


def parts(weight: Weight) -> tuple[jax.Array, jax.Array | None]:
    return weight if isinstance(weight, Int8) else (weight, None)


def quantise(matrix: np.ndarray) -> Int8:
    """Each output's largest weight becomes 127 or -127. One that is not finite makes the scale so."""
    rows = matrix.reshape(-1, matrix.shape[-1])
    values, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        wide = rows[part := slice(first, first + ROWS_AT_ONCE)].astype(np.float32)
        scales[part] = np.abs(wide).max(axis=1) / 127
        with np.errstate(invalid="ignore"):
            values[part] = np.rint(wide / np.where(scales[part] == 0, 1, scales[part])[:, None])
    return Int8(values.reshape(matrix.shape), scales.reshape(matrix.shape[:-1]))
