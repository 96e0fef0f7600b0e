"""Weights of 4 or 8 bits in groups of inputs. A weight is scale * (code - zero), with its group's scale and zero."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

# The CPU kernels take any multiple of the smallest group up to the largest.
SMALLEST_GROUP, LARGEST_GROUP = 8, 64
BLOCK_WEIGHTS = 2**19  # This many weights stay in the CPU's cache between widening them and rounding them.


def static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    codes: Any  # uint8 [..., outputs, inputs * bits / 8]. With 4 bits, the earlier input is a byte's low nibble.
    scales: Any  # float32 [..., outputs, groups]
    zeros: Any  # uint8 [..., outputs, groups]
    bits: int = static(default=4)
    # If this int32 [inputs] is given, code k multiplies the input order[k]. GPTQ's activation order needs it.
    order: Any = None

    @classmethod
    def of_int8(cls, values: np.ndarray, scales: np.ndarray) -> Self:
        """Returns int8 values [..., outputs, inputs] with scales [..., outputs] as one group for each output."""
        return cls(values.view(np.uint8) ^ 128, scales[..., None], np.full((*scales.shape, 1), 128, np.uint8), bits=8)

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
        return dataclasses.replace(self, scales=self.scales.repeat(repeats, -1), zeros=self.zeros.repeat(repeats, -1))

    def map_rows(self, select: Callable[[Any], Any]) -> Self:
        """Applies a function of the axes before the last to each array that has a row for each output."""
        return dataclasses.replace(self, codes=select(self.codes), scales=select(self.scales), zeros=select(self.zeros))

    def widen(self) -> Any:
        """Returns the float32 weights [..., outputs, inputs], as a NumPy array if this holds NumPy arrays."""
        codes = unpack_nibbles(self.codes) if self.bits == 4 else self.codes
        levels = codes.reshape(*self.scales.shape, self.group).astype(np.float32) - self.zeros[..., None]
        weights = (levels * self.scales[..., None]).reshape(self.shape)
        return weights if self.order is None else weights[..., self.order.argsort()]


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
