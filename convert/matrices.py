"""Quantises a matrix, and places it on the devices in the layout that the kernels read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxspec.convert.files.tensors import Header
from jaxspec.distributed.devices import Devices
from jaxspec.distributed.sharding import Split
from jaxspec.errors import OptionError
from jaxspec.layers.weights import split_of
from jaxspec.numerics.groups import LARGEST_GROUP, SMALLEST_GROUP, Grouped, quantise_int4
from jaxspec.numerics.quantization import Int8, Precision, quantise
from jaxspec.ops.kernels import Kernels

HostMatrix = np.ndarray | Int8 | Grouped


class Rounding(NamedTuple):
    bits: int
    group: int  # This many inputs share a scale.


def choose_rounding(variable: nnx.Variable, bits: int) -> Rounding:
    """Returns how a matrix is rounded in a model of `bits` bits. A 4-bit model spends more where errors matter most."""
    inputs, metadata = variable.shape[-1], variable.get_metadata()
    if bits == 8 or metadata.get("is_sensitive") or inputs % SMALLEST_GROUP:
        return Rounding(8, inputs)
    return Rounding(4, math.gcd(inputs, metadata.get("largest_group", LARGEST_GROUP)))


def round_matrix(value: np.ndarray, rounding: Rounding, kernels: Kernels) -> Int8 | Grouped:
    """Quantises the whole matrix, before it is sharded, so that the weights do not depend on the number of devices."""
    return quantise_int4(value, rounding.group, kernels.search_groups) if rounding.bits == 4 else quantise(value)


def can_keep(headers: Sequence[Header], rounding: Rounding) -> bool:
    """Returns whether a matrix's stored parts are all quantised to one width, which `rounding` would not narrow."""
    widths = {header.quantised.bits if header.quantised else 16 for header in headers}
    return len(widths) == 1 and min(widths) <= rounding.bits


def join_integers(parts: Sequence[Grouped], variable: nnx.Variable) -> Int8 | Grouped | None:
    """Concatenates matrices along their outputs. The result is None if one product cannot serve them all."""
    if not all(np.array_equal(part.order, parts[0].order) for part in parts):
        return None
    parts = [part.regrouped(math.gcd(*(one.group for one in parts))) for part in parts]
    joined = jax.tree.map(lambda *rows: np.concatenate(rows), *parts) if len(parts) > 1 else parts[0]
    joined = dataclasses.replace(joined, order=parts[0].order)
    joined = joined.map_rows(lambda rows: rows.reshape(*variable.shape[:-1], -1))
    if joined.bits == 8 and joined.scales.shape[-1] == 1 and (joined.zeros == 128).all():
        return Int8((joined.codes ^ 128).view(np.int8), joined.scales[..., 0])
    return None if joined.group % SMALLEST_GROUP else joined


def place_matrix(
    value: HostMatrix, variable: nnx.Variable, precision: Precision, kernels: Kernels, devices: Devices
) -> Any:
    split = split_of(variable)
    fits_groups = _common_width(variable) % SMALLEST_GROUP == 0
    if isinstance(value, Int8) and kernels.are_native and not precision.widens_int8 and fits_groups:
        value = Grouped.of_int8(*value)
    if isinstance(value, Int8):
        values, scales = value
        if split and split.axis == scales.ndim:  # The inputs are sharded, so every shard needs every output's scale.
            return Int8(place(values, split, devices, kernels.pack), devices.shard(lambda _: scales))
        return Int8(place(values, split, devices, kernels.pack), place(scales, split, devices))
    if not isinstance(value, Grouped):
        return place(value, split, devices, kernels.pack)
    if not fits_groups:
        raise OptionError(
            f"Each device's part of a {value.bits}-bit matrix of shape {list(value.shape)} must hold a multiple of "
            f"{SMALLEST_GROUP} inputs. Lower tensor_parallel."
        )
    grouped = value.regrouped(_common_width(variable))
    if split:
        return devices.shard(lambda shard: kernels.pack_groups(_take_shard(grouped, split, shard), precision.terms))
    return jax.tree.map(devices.replicate, kernels.pack_groups(grouped, precision.terms))


def place(value: np.ndarray, split: Split | None, devices: Devices, pack: Callable = np.asarray) -> jax.Array:
    if split:
        return devices.shard(lambda shard: pack(split.take_shard(value, shard)))
    return devices.replicate(pack(value))


def _common_width(variable: nnx.Variable) -> int:
    """Returns the greatest number that divides the inputs and every boundary between the shards' inputs."""
    split = split_of(variable)
    if split and split.axis == len(variable.shape) - 1:
        return math.gcd(variable.shape[-1], *(segment.each * segment.size for segment in split.segments))
    return variable.shape[-1]


def _take_shard(weight: Grouped, split: Split, shard: int) -> Grouped:
    if split.axis < len(weight.shape) - 1:
        return weight.map_rows(lambda part: split.take_shard(part, shard))
    if weight.order is not None:
        raise OptionError("Weights in GPTQ's activation order (desc_act) cannot be sharded. Set tensor_parallel=1.")
    inputs = dataclasses.replace(split, axis=0).take_shard(np.arange(weight.shape[-1]), shard)

    def take_inputs(part: np.ndarray) -> np.ndarray:
        inputs_per_entry = weight.shape[-1] // part.shape[-1]
        return part.take(inputs[::inputs_per_entry] // inputs_per_entry, axis=-1)

    return weight.map_rows(take_inputs)
