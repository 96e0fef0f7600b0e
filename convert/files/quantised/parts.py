"""Stores a quantised matrix in a converted folder as the arrays of a `Grouped`, and reads it back."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from jaxspec.convert.files.quantised import mxfp4
from jaxspec.convert.files.quantised.scales import take
from jaxspec.convert.files.tensors import Header, Quantised, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.numerics.groups import Grouped


def split_headers(headers: Mapping[str, Header]) -> dict[str, Header]:
    """Returns the headers to write. A matrix of integers becomes NAME.codes, NAME.scales, NAME.zeros and NAME.order."""
    read_once, split = functools.lru_cache(1)(lambda quantised: quantised.read()), {}
    for name, header in headers.items():
        if not (quantised := header.quantised):
            split[name] = header
            continue
        if quantised.is_mxfp4:
            split |= mxfp4.published_headers(name, header.shape, functools.partial(read_once, quantised))
            continue
        for part, shape_and_dtype in _layout(header.shape, quantised.bits, quantised.group).items():
            if part != "order" or quantised.may_have_order:
                read = functools.partial(_part, functools.partial(read_once, quantised), part)
                split[f"{name}.{part}"] = Header(read, *shape_and_dtype)
    return split


def join_headers(tensors: Tensors, matrices: Mapping[str, tuple[int, str]]) -> None:
    """Undoes `split_headers`. `matrices` gives each quantised matrix's bits, and its dtype if it must be widened."""
    for name, (bits, dtype) in matrices.items():
        codes, scales = (tensors.headers.get(f"{name}.{part}") for part in ("codes", "scales"))
        if not (codes and scales and codes.shape and scales.shape):
            raise CheckpointError(f"{tensors.name} lacks the codes or the scales of {name}. Convert its source again.")
        shape = (*codes.shape[:-1], codes.shape[-1] * 8 // bits)
        group = max(shape[-1] // scales.shape[-1], 1)
        parts = {
            part: take(tensors, f"{name}.{part}", [part_dtype], part_shape)
            for part, (part_shape, part_dtype) in _layout(shape, bits, group).items()
            if part != "order" or f"{name}.order" in tensors.headers
        }
        quantised = Quantised(functools.partial(_read, name, parts, bits), bits, group, "order" in parts)
        tensors.headers[name] = Header.of_quantised(quantised, shape, dtype)


def _layout(shape: tuple[int, ...], bits: int, group: int) -> dict[str, tuple[tuple[int, ...], str]]:
    *rows, inputs = shape
    return {
        "codes": ((*rows, inputs * bits // 8), "U8"),
        "scales": ((*rows, inputs // group), "F32"),
        "zeros": ((*rows, inputs // group), "U8"),
        "order": ((inputs,), "I32"),
    }


def _part(read: Callable[[], Grouped], part: str) -> np.ndarray:
    weight = read()
    return np.arange(weight.shape[-1], dtype=np.int32) if getattr(weight, part) is None else getattr(weight, part)


def _read(name: str, parts: Mapping[str, Header], bits: int) -> Grouped:
    codes, scales, zeros, *orders = (header.read() for header in parts.values())
    if orders and not np.array_equal(np.sort(orders[0]), np.arange(len(orders[0]))):
        raise CheckpointError(f"{name}.order is damaged. Copy or convert its folder again.")
    return Grouped(codes, scales, zeros, bits, orders[0] if orders and (np.diff(orders[0]) < 0).any() else None)
