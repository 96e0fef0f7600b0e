"""Weights of 4 or 8 bits in groups of inputs. A weight is scale * (code - zero), with its group's scale and zero.

MXFP4 has no zero points. Its codes are FP4 numbers, and its scales are powers of two that take one byte each.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

# The CPU kernels take any multiple of the smallest group up to the largest.
SMALLEST_GROUP, LARGEST_GROUP = 8, 64
MXFP4_GROUP = 32
BLOCK_WEIGHTS = 2**19  # This many weights stay in the CPU's cache between widening them and rounding them.


def static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    codes: Any  # uint8 [..., outputs, inputs * bits / 8]. With 4 bits, the earlier input is a byte's low nibble.
    scales: Any  # float32 [..., outputs, groups]. In MXFP4, these are uint8 exponents with a bias of 127.
    zeros: Any  # uint8 [..., outputs, groups], or None in MXFP4
    bits: int = static(default=4)
    # If this int32 [inputs] is given, code k multiplies the input order[k]. GPTQ's activation order needs it.
    order: Any = None

    @classmethod
    def of_int8(cls, values: np.ndarray, scales: np.ndarray) -> Self:
        """Returns int8 values [..., outputs, inputs] with scales [..., outputs] as one group for each output."""
        return cls(values.view(np.uint8) ^ 128, scales[..., None], np.full((*scales.shape, 1), 128, np.uint8), bits=8)

    @property
    def is_mxfp4(self) -> bool:
        return self.zeros is None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def regrouped(self, multiple: int) -> Self:
        """Returns the same weights in the largest groups whose size divides `multiple`."""
        repeats = self.group // math.gcd(self.group, multiple)
        if repeats == 1:
            return self
        scales, zeros = jax.tree.map(lambda part: part.repeat(repeats, -1), (self.scales, self.zeros))
        return dataclasses.replace(self, scales=scales, zeros=zeros)

    def map_rows(self, select: Callable[[Any], Any]) -> Self:
        """Applies a function of the axes before the last to each array that has a row for each output."""
        codes, scales, zeros = jax.tree.map(select, (self.codes, self.scales, self.zeros))
        return dataclasses.replace(self, codes=codes, scales=scales, zeros=zeros)

    def widen(self) -> Any:
        """Returns the float32 weights [..., outputs, inputs], as a NumPy array if this holds NumPy arrays."""
        codes = (unpack_nibbles(self.codes) if self.bits == 4 else self.codes).reshape(*self.scales.shape, self.group)
        if self.is_mxfp4:
            levels, scales = fp4_values(codes), powers_of_two(self.scales)
        else:
            levels, scales = codes.astype(np.float32) - self.zeros[..., None], self.scales
        weights = (levels * scales[..., None]).reshape(self.shape)
        return weights if self.order is None else weights[..., self.order.argsort()]


def fp4_values(codes: Any) -> Any:
    """Returns the float32 values of FP4 codes. Codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign.

    A code's bits become the sign, the two lowest exponent bits and the top fraction bit of a float16. Unlike a table
    lookup, this works on a GPU kernel's registers too.
    """
    codes = codes.astype(np.uint16)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(np.float16).astype(np.float32) * 2**14


def powers_of_two(exponents: Any) -> Any:
    """Returns float32 2 ** (exponents - 127). An exponent of 0 gives 0, since its power would be subnormal."""
    return (exponents.astype(np.int32) << 23).view(np.float32)


def unpack_nibbles(packed: Any) -> Any:
    """Splits uint8 [..., n] into 4-bit codes [..., 2n], with each byte's low nibble first."""
    xp = np if isinstance(packed, np.ndarray) else jnp
    return xp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    return codes[..., ::2] | codes[..., 1::2] << 4


def round_scales(scales: np.ndarray) -> np.ndarray:
    """Rounds float32 scales to their top 24 bits, which the CPU kernels keep. No 16-bit number changes."""
    bits = np.where(np.isnan(scales), np.float32("nan"), scales).view(np.uint32)
    return ((bits + np.uint32(0x80)) & np.uint32(0xFFFFFF00)).view(np.float32)


def quantise_int4(matrix: np.ndarray, size: int, search_groups: Callable[[np.ndarray], Any]) -> Grouped:
    """Rounds [..., outputs, inputs] to 4 bits, in groups of `size` inputs, with `Kernels.search_groups`."""
    groups, step = matrix.reshape(-1, size), BLOCK_WEIGHTS // size
    codes, scales = np.empty((len(groups), size // 2), np.uint8), np.empty(len(groups), np.float32)
    zeros = np.empty(len(groups), np.uint8)
    for first in range(0, len(groups), step):
        part = slice(first, first + step)
        codes[part], scales[part], zeros[part] = search_groups(groups[part].astype(np.float32))
    return Grouped(codes, round_scales(scales), zeros).map_rows(lambda array: array.reshape(*matrix.shape[:-1], -1))
