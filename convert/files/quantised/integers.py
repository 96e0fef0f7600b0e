"""Reads the integer matrices of AWQ, GPTQ and compressed-tensors as `Grouped` weights, with their values unchanged."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxspec.convert.files.quantised.scales import Scales, take, take_scales
from jaxspec.convert.files.quantised.schemes import Scheme
from jaxspec.convert.files.tensors import INTEGER_TYPES, Header, Quantised, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.numerics.groups import Grouped, pack_nibbles, unpack_nibbles

Reader = Callable[[], np.ndarray]
WORDS, ANY_MATRIX = ["I32"], (None, None)
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Output k of a word's eight is in nibble AWQ_NIBBLES[k].


def replace_headers(tensors: Tensors, scheme: Scheme) -> None:
    """Replaces the headers of each matrix, its scales and its zero points with one, named as the float matrix was."""
    for name, header in list(tensors.headers.items()) if scheme.integer_bits else ():
        owner, _, ending = name.rpartition(".")
        if scheme.method == "compressed-tensors":
            is_quantised = ending == "weight_packed" or (ending == "weight" and header.dtype == "I8")
        else:
            is_quantised = ending == "qweight"
        if is_quantised:
            matrix = READERS[scheme.method](tensors, owner, scheme)
            if tensors.headers.setdefault(f"{owner}.weight", matrix) is not matrix:
                raise CheckpointError(f"{tensors.name} stores {owner} twice, as {ending} and as weight.")


def _awq(tensors: Tensors, owner: str, scheme: Scheme) -> Header:
    """AWQ packs the codes [inputs, outputs] and the zero points [groups, outputs] along the outputs."""
    words = take(tensors, f"{owner}.qweight", WORDS, ANY_MATRIX)
    shape = 8 * words.shape[1], words.shape[0]
    scales = take_scales(tensors, f"{owner}.scales", shape, scheme.blocks, transposed=True)
    zeros = take(tensors, f"{owner}.qzeros", WORDS, (scales.counts[1], words.shape[1]))
    outputs = np.arange(shape[0]).reshape(-1, 8)[:, AWQ_NIBBLES].ravel()

    def by_output(header: Header) -> np.ndarray:
        return _unpack(header.read(), 4).T[outputs]

    return _header(shape, 4, scheme, lambda: pack_nibbles(by_output(words)), scales, lambda: by_output(zeros))


def _gptq(tensors: Tensors, owner: str, scheme: Scheme) -> Header:
    """GPTQ packs the codes [inputs, outputs] along the inputs, and the zero points along the outputs."""
    words = take(tensors, f"{owner}.qweight", WORDS, ANY_MATRIX)
    outputs, zeros_name = words.shape[1], f"{owner}.qzeros"
    zeros_shape = tensors.headers.get(zeros_name, words).shape
    bits = next((one for one in scheme.integer_bits if zeros_shape[1:] == (outputs * one // 32,)), None)
    bits = bits or min(scheme.integer_bits)
    shape = outputs, words.shape[0] * 32 // bits
    scales = take_scales(tensors, f"{owner}.scales", shape, scheme.blocks, transposed=True)
    zeros = take(tensors, zeros_name, WORDS, (scales.counts[1], math.ceil(outputs * bits / 32)))

    def read_zeros() -> np.ndarray:
        stored, ones = zeros.read().view(np.uint32), np.uint32(0x11111111 if bits == 4 else 0x01010101)
        # Some symmetric checkpoints claim the first format but hold the midpoint itself.
        if scheme.stores_zeros_less_one and not (scheme.symmetric and (stored == ones << (bits - 1)).all()):
            stored = stored + ones  # The writer subtracted from whole words, so a zero point of 0 needs the carry.
        return _unpack(stored, bits).T[:outputs]

    groups = _take_groups(tensors, f"{owner}.g_idx", shape[1], scales)
    return _header(shape, bits, scheme, lambda: _bytes(words.read().T), scales, read_zeros, groups)


def _compressed_tensors(tensors: Tensors, owner: str, scheme: Scheme) -> Header:
    """compressed-tensors packs the codes [outputs, inputs] along the inputs, or stores them as int8."""
    if is_packed := f"{owner}.weight_packed" in tensors.headers:
        codes = take(tensors, f"{owner}.weight_packed", WORDS, ANY_MATRIX)
        bits = _packed_bits(tensors, owner, codes, scheme)
        shape = codes.shape[0], codes.shape[1] * 32 // bits
    else:
        codes, bits = take(tensors, f"{owner}.weight", ["I8"], ANY_MATRIX), 8
        shape = codes.shape[0], codes.shape[1]
    scales = take_scales(tensors, f"{owner}.weight_scale", shape, scheme.blocks)
    (rows, columns), name, midpoint = scales.counts, f"{owner}.weight_zero_point", 2 ** (bits - 1)
    zeros = None
    if name in tensors.headers and tensors.headers[name].dtype == "I8":
        zeros = take(tensors, name, ["I8"], scales.header.shape)
    elif name in tensors.headers or not scheme.symmetric:
        zeros = take(tensors, name, WORDS, (math.ceil(rows * bits / 32), columns))

    def read_zeros() -> np.ndarray:
        if zeros is None:
            return np.full(scales.counts, midpoint, np.uint8)
        if zeros.dtype == "I8":
            return (zeros.read().astype(np.int16) + midpoint).astype(np.uint8).reshape(scales.counts)
        return _unpack(zeros.read().T, bits).T[:rows]

    def read_codes() -> np.ndarray:
        return _bytes(codes.read()) if is_packed else _bytes(codes.read()) ^ 128

    groups = _take_groups(tensors, f"{owner}.weight_g_idx", shape[1], scales)
    return _header(shape, bits, scheme, read_codes, scales, read_zeros, groups)


READERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}


def _packed_bits(tensors: Tensors, owner: str, words: Header, scheme: Scheme) -> int:
    stated = take(tensors, f"{owner}.weight_shape", INTEGER_TYPES, (2,))
    if len(scheme.integer_bits) == 1:
        return min(scheme.integer_bits)
    if tensors.headers_only:
        raise CheckpointError(f"{tensors.name} mixes 4 and 8 bits, which a dry run cannot tell apart. Drop dry_run.")
    return 4 if stated.read()[1] > 4 * words.shape[1] else 8


def _take_groups(tensors: Tensors, name: str, inputs: int, scales: Scales) -> Reader | None:
    """Returns a function that reads each input's group [inputs], if the checkpoint stores that."""
    if name not in tensors.headers:
        return None
    header, size = take(tensors, name, INTEGER_TYPES, (inputs,)), scales.block[1]

    def read() -> np.ndarray:
        if not np.array_equal(np.sort(groups := header.read()), np.arange(inputs) // size):
            raise CheckpointError(f"{name} of {tensors.name} does not put {size} inputs in each group.")
        return groups

    return read


def _header(
    shape: tuple[int, int],
    bits: int,
    scheme: Scheme,
    codes: Reader,
    scales: Scales,
    zeros: Reader,
    groups: Reader | None = None,
) -> Header:
    """`codes` returns the layout of `Grouped.codes`, and `zeros` has an entry for each scale."""
    group = math.gcd(scales.block[1], shape[1])  # A short last group makes every group smaller.
    read = functools.partial(_read, shape, bits, group, codes, scales, zeros, groups)
    return Header.of_quantised(Quantised(read, bits, group, groups is not None), shape, scheme.dtype)


def _read(
    shape: tuple[int, int], bits: int, group: int, codes: Reader, scales: Scales, zeros: Reader, groups: Reader | None
) -> Grouped:
    blocks = np.ix_(np.arange(shape[0]) // scales.block[0], np.arange(0, shape[1], group) // scales.block[1])
    packed, order = codes(), None
    if groups and (np.diff(stored_groups := groups()) < 0).any():  # Activation order scatters each group's inputs.
        order = np.argsort(stored_groups, kind="stable").astype(np.int32)
        packed = pack_nibbles(unpack_nibbles(packed).take(order, axis=1)) if bits == 4 else packed.take(order, axis=1)
    return Grouped(packed, scales.read()[blocks], zeros()[blocks], bits, order)


def _bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint8)


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Returns the unsigned fields of int32 words [rows, words], lowest first, as uint8 [rows, fields]."""
    return unpack_nibbles(_bytes(words)) if bits == 4 else _bytes(words)
