"""Widens FP8 and NVFP4 matrices as they are read."""

import functools

import numpy as np

from jaxspec.convert.files.quantised.scales import Scales, take, take_scales
from jaxspec.convert.files.quantised.schemes import NVFP4_BLOCK, WHOLE_MATRIX, Scheme
from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.numerics.groups import fp4_values, unpack_nibbles

FP4_VALUES = fp4_values(np.arange(16))


def replace_headers(tensors: Tensors, scheme: Scheme) -> None:
    """Replaces the headers of each matrix and its scales with one that widens the matrix when it is read."""
    headers = tensors.headers
    # NVFP4 goes first, because its scales are FP8 tensors that have no scales of their own.
    for name in [name for name in headers if name.endswith((".weight_scale_2", ".weight_global_scale"))]:
        owner, _, ending = name.rpartition(".")
        is_modelopt = ending == "weight_scale_2"
        codes = take(tensors, f"{owner}.weight" if is_modelopt else f"{owner}.weight_packed", ["U8"], (None, None))
        shape = codes.shape[0], 2 * codes.shape[1]
        scales = take_scales(tensors, f"{owner}.weight_scale", shape, [NVFP4_BLOCK])
        overall = take_scales(tensors, name, shape, [WHOLE_MATRIX])
        read = functools.partial(_widen_fp4, codes, scales, overall, np.multiply if is_modelopt else np.divide)
        headers[f"{owner}.weight"] = Header(read, shape, scheme.dtype)
    for name in [name for name, header in headers.items() if header.dtype in ("F8_E4M3", "F8_E5M2")]:
        if name.endswith(("_scale", "_scale_inv")):
            continue
        # Despite its name, `_scale_inv` is a multiplier too.
        is_inverse = f"{name}_scale_inv" in headers or (scheme.method == "fp8" and f"{name}_scale" not in headers)
        values = headers[name]
        scales = take_scales(tensors, name + ("_scale_inv" if is_inverse else "_scale"), values.shape, scheme.blocks)
        headers[name] = Header(functools.partial(_widen_fp8, values, scales), values.shape, scheme.dtype)


def _widen_fp8(values: Header, scales: Scales) -> np.ndarray:
    wide, (rows, columns), (height, width) = values.read().astype(np.float32), values.shape[-2:], scales.block
    factors, block_of_column = scales.read(), np.arange(columns) // width
    for index, first in enumerate(range(0, rows, height)):
        wide[..., first : first + height, :] *= factors[..., index : index + 1, block_of_column]
    return wide


def _widen_fp4(codes: Header, scales: Scales, overall: Scales, apply_overall: np.ufunc) -> np.ndarray:
    wide = FP4_VALUES[unpack_nibbles(codes.read())]
    wide *= apply_overall(scales.read(), overall.read()).repeat(scales.block[1], axis=1)[:, : wide.shape[1]]
    return wide
