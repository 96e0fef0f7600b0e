"""Dequantises FP8 checkpoints that have a scale for each block of a matrix, and refuses other quantisation."""

import functools
import re
from typing import Any

import numpy as np

from jaxspec.convert.files.tensors import FLOAT_TYPES, TYPE_NAMES, Header, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

CONFIG_FIELDS = "quantization_config", "quantization", "compression_config"  # MLX uses `quantization`.
NESTED_CONFIGS = "text_config", "llm_config"
SCALE_SUFFIXES = "_scale_inv", "_scale"  # Despite its name, `_scale_inv` is a multiplier too.
ACTIVATION_SCALES = r".*[._](input_scale|activation_scale)"


def block_size(fields: dict[str, Any], name: str) -> tuple[int, int] | None:
    """Returns the rows and columns of a block that shares a scale, or None if the model is not quantised.

    It raises an error for any other kind of quantisation.
    """
    levels = fields, *map(fields.get, NESTED_CONFIGS)
    stated = [(key, one[key]) for one in levels if isinstance(one, dict) for key in CONFIG_FIELDS if one.get(key)]
    if not stated:
        return None
    field, settings = stated[0][0], stated[0][1] if isinstance(stated[0][1], dict) else {}
    method, block = settings.get("quant_method"), None
    if method == "fp8":
        block = settings.get("weight_block_size", [128, 128])
    elif method == "compressed-tensors":
        block = _compressed_block(settings)
    if isinstance(block, list) and len(block) == 2 and all(is_integer(side) and 0 < side < 2**24 for side in block):
        return block[0], block[1]
    guess = "bitsandbytes" if any("bnb" in key or "load_in" in key for key in settings) else "an unnamed method"
    method = method or ("MLX" if "quantization" in fields else guess)
    raise CheckpointError(
        f"{name} is quantised with {method}, as its {field} says. Only FP8 with a scale for each block is supported. "
        f"Use its float32, float16 or bfloat16 original, or remove the {field} if the weights are no longer quantised."
    )


def without_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without its quantisation settings, so that it describes the dequantised tensors."""
    kept = {name: value for name, value in fields.items() if name not in CONFIG_FIELDS}
    return kept | {name: without_settings(kept[name]) for name in NESTED_CONFIGS if isinstance(kept.get(name), dict)}


def _compressed_block(settings: dict[str, Any]) -> Any:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or settings.get("transform_config") or settings.get("sparsity_config"):
        return None
    schemes = [group.get("weights") if isinstance(group, dict) else None for group in groups.values()]
    if not schemes or not isinstance(first := schemes[0], dict) or any(scheme != first for scheme in schemes):
        return None
    is_fp8 = (first.get("type"), first.get("num_bits"), first.get("strategy")) == ("float", 8, "block")
    return first.get("block_structure") if is_fp8 and first.get("symmetric", True) else None


def dequantise(tensors: Tensors, block: tuple[int, int], fields: dict[str, Any]) -> None:
    """Replaces each FP8 matrix's header with one that dequantises the matrix when it is read.

    The result is float32 or float16 if the config's `dtype` says so, and bfloat16 otherwise.
    """
    headers, stated = tensors.headers, str(fields.get("dtype") or fields.get("torch_dtype"))
    dtype = TYPE_NAMES[stated] if TYPE_NAMES.get(stated) in FLOAT_TYPES else "BF16"
    for name in [name for name, header in headers.items() if header.dtype in ("F8_E4M3", "F8_E5M2")]:
        scale_name = next((name + suffix for suffix in SCALE_SUFFIXES if name + suffix in headers), None)
        if scale_name is None:
            raise CheckpointError(f"{tensors.name} lacks {name}{SCALE_SUFFIXES[0]}, the scales of an FP8 tensor.")
        values, scales = headers[name], headers.pop(scale_name)
        counts = (*values.shape[:-2], *(-(-size // side) for size, side in zip(values.shape[-2:], block, strict=False)))
        if len(values.shape) < 2 or scales.shape != counts or scales.dtype not in (*FLOAT_TYPES, "F8_E8M0"):
            raise CheckpointError(
                f"In {tensors.name}, {scale_name} is {scales.dtype} {list(scales.shape)}, but blocks of {list(block)} "
                f"call for {list(counts)} floats."
            )
        headers[name] = Header(functools.partial(_scaled, values, scales, block), values.shape, dtype)
    for name in [name for name in headers if re.fullmatch(ACTIVATION_SCALES, name)]:
        del headers[name]
        tensors.dropped[name] = "a scale for FP8 activations, which are not quantised here"


def _scaled(values: Header, scales: Header, block: tuple[int, int]) -> np.ndarray:
    wide, (rows, columns) = values.read().astype(np.float32), values.shape[-2:]
    by_column = scales.read().astype(np.float32)[..., np.arange(columns) // block[1]]
    for index, first in enumerate(range(0, rows, block[0])):
        wide[..., first : first + block[0], :] *= by_column[..., index : index + 1, :]
    return wide
