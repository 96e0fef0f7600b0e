"""Finds the tensors that go with a quantised matrix, and checks their shapes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.convert.files.quantised.schemes import Block
from jaxspec.convert.files.tensors import FLOAT_TYPES, Header, Tensors
from jaxspec.errors import CheckpointError

SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0", "F8_E4M3")


class Scales(NamedTuple):
    header: Header
    block: tuple[int, int]  # These rows and columns share a scale.
    counts: tuple[int, ...]  # This is [..., blocks of rows, blocks of columns].

    def read(self) -> np.ndarray:
        return self.header.read().astype(np.float32).reshape(self.counts)


def take(tensors: Tensors, name: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None) -> Header:
    """Removes a tensor's header and returns it. A side of `shape` that is None may have any size."""
    if name not in tensors.headers:
        raise CheckpointError(f"{tensors.name} lacks {name}, which its quantisation settings call for.")
    header = tensors.headers.pop(name)
    fits = shape is None or (
        len(shape) == len(header.shape)
        and all(size > 0 and wanted in (None, size) for wanted, size in zip(shape, header.shape, strict=True))
    )
    if not fits or header.dtype not in dtypes:
        wanted_shape = f" [{', '.join(str(size or 'any') for size in shape)}]" if shape else ""
        raise CheckpointError(
            f"In {tensors.name}, {name} is {header.dtype} {list(header.shape)}, but its quantisation settings call for "
            f"{' or '.join(dtypes)}{wanted_shape}."
        )
    return header


def take_scales(
    tensors: Tensors, name: str, shape: tuple[int, ...], blocks: Sequence[Block], *, transposed: bool = False
) -> Scales:
    """Takes the scales of a matrix [..., outputs, inputs]. Their shape says which of `blocks` the matrix has."""
    stored = take(tensors, name, SCALE_TYPES)
    header = Header(lambda: stored.read().T, stored.shape[::-1], stored.dtype) if transposed else stored
    expected = "its tensor is no matrix, or its quantisation settings describe no weights"
    for rows, columns in blocks if len(shape) > 1 and all(shape) else ():
        block = rows or shape[-2], columns or shape[-1]
        counts = (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))
        # A scale for each row or for the whole matrix is often stored without the axes of size 1.
        if header.shape == counts or (columns is None and _without_ones(header.shape) == _without_ones(counts)):
            return Scales(header, block, counts)
        expected = f"blocks of {list(block)} call for {list(counts[::-1] if transposed else counts)} floats"
    raise CheckpointError(f"In {tensors.name}, {name} is {stored.dtype} {list(stored.shape)}, but {expected}.")


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
