"""Reads a checkpoint's quantisation settings, and refuses those that are not supported.

The settings only say what may occur. A matrix's own tensors say whether it is quantised, because the lists of excluded
modules in published configs are often wrong.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from jaxspec.convert.files.source import QUANTISATION_FILE, Source
from jaxspec.convert.files.tensors import FLOAT_TYPES, TYPE_NAMES
from jaxspec.errors import CheckpointError, brief
from jaxspec.numerics.groups import SMALLEST_GROUP
from jaxspec.utils.validation import is_integer

CONFIG_FIELDS = "quantization_config", "quantization", "compression_config"  # MLX uses `quantization`.
NESTED_CONFIGS = "text_config", "llm_config"
Block = tuple[int | None, int | None]  # These rows and columns share a scale. None stands for all of them.
WHOLE_MATRIX, EACH_ROW, NVFP4_BLOCK = (None, None), (1, None), (1, 16)
MXFP4 = "mxfp4"
COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"


@dataclasses.dataclass(frozen=True)
class Scheme:
    method: str
    blocks: list[Block]  # Each matrix has one of these.
    integer_bits: Collection[int] = ()  # This is empty if the matrices hold floats.
    symmetric: bool = True  # This is false if every matrix of integers has zero points.
    stores_zeros_less_one: bool = False  # GPTQ's first format does.
    dtype: str = "BF16"  # A matrix is widened to this type, if it must be.


def read_scheme(source: Source, fields: dict[str, Any] | None = None) -> Scheme | None:
    """Returns None if the model is not quantised. If `fields` is given, it stands for the source's config.json."""
    fields = fields or source.config
    levels = fields, *map(fields.get, NESTED_CONFIGS)
    stated = [(key, one[key]) for one in levels if isinstance(one, dict) for key in CONFIG_FIELDS if one.get(key)]
    if stated:
        place, settings = stated[0][0], _as_dict(stated[0][1])
    elif source.has(QUANTISATION_FILE):
        place, settings = QUANTISATION_FILE, source.read_json(QUANTISATION_FILE) | {"quant_method": "modelopt"}
    else:
        return None
    guess = "bitsandbytes" if any("bnb" in key or "load_in" in key for key in settings) else "an unnamed method"
    guess = "modelopt" if "quant_algo" in settings else "MLX" if "quantization" in fields else guess
    method = str(settings.get("quant_method") or guess)
    try:
        if method.lower() not in READERS:
            raise ValueError(f"The supported methods are {', '.join(READERS)}")
        if method.lower() == MXFP4 and fields.get("model_type") != "gpt_oss":
            raise ValueError("That method is supported only for the experts of gpt_oss")
        scheme = READERS[method.lower()](settings)
    except ValueError as error:
        raise CheckpointError(
            f"{source.name} is quantised with {method}, as its {place} says. {error}. Use its float32, float16 or "
            f"bfloat16 original, or remove the {place} if the weights are no longer quantised."
        ) from None
    dtype = TYPE_NAMES.get(str(fields.get("dtype") or fields.get("torch_dtype")))
    return dataclasses.replace(scheme, dtype=dtype) if dtype in FLOAT_TYPES else scheme


def without_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without its quantisation settings, so that it describes the dequantised tensors."""
    kept = {name: value for name, value in fields.items() if name not in CONFIG_FIELDS}
    return kept | {name: without_settings(kept[name]) for name in NESTED_CONFIGS if isinstance(kept.get(name), dict)}


def _awq(settings: dict[str, Any]) -> Scheme:
    for field in ("version", "format"):
        _one_of(settings, field, "gemm", "GEMM", None)
    _one_of(settings, "backend", "autoawq", "auto", None)
    _one_of(settings, "zero_point", True, None)
    _one_of(settings, "bits", 4, None)
    return Scheme("awq", [_group(settings)], {4}, symmetric=False)


def _gptq(settings: dict[str, Any]) -> Scheme:
    formats = [_one_of(settings, field, "gptq", "gptq_v2", None) for field in ("checkpoint_format", "format")]
    _one_of(settings, "pack_dtype", "int32", None)
    for field in ("is_marlin_format", "rotation", "adapter"):
        _require_unset(settings, field)
    # GPTQModel's `dynamic` changes the settings of some modules.
    variants = [settings, *(settings | _as_dict(one) for one in _as_dict(settings.get("dynamic")).values())]
    return Scheme(
        "gptq",
        [_group(one) for one in variants],
        {_one_of(one, "bits", 4, 8) for one in variants},
        symmetric=any(one.get("sym", True) for one in variants),
        stores_zeros_less_one="gptq_v2" not in formats,
    )


def _fp8(settings: dict[str, Any]) -> Scheme:
    is_blocked = settings.get("weight_block_size", True) is not None
    return Scheme("fp8", [_block("weight_block_size", settings, [128, 128]) if is_blocked else WHOLE_MATRIX])


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    for field in ("transform_config", "sparsity_config"):
        _require_unset(settings, field)
    groups = [_as_dict(group) for group in _as_dict(settings.get("config_groups")).values()]
    for level in (settings, *groups):
        _one_of(level, "format", *COMPRESSED_FORMATS, "mixed-precision", None)
    blocks: list[Block] = []
    integers = []
    for weights in filter(None, (_as_dict(group.get("weights")) for group in groups)):
        is_float, bits = _one_of(weights, "type", "int", "float", None) == "float", _one_of(weights, "num_bits", 4, 8)
        if is_float:
            _one_of(weights, "symmetric", True, None)
        else:
            integers.append(weights)
        strategies = ["tensor_group"] if is_float and bits == 4 else ["tensor", "channel", "group", "block"]
        match _one_of(weights, "strategy", *strategies):
            case "tensor_group":
                blocks.append((1, _one_of(weights, "group_size", NVFP4_BLOCK[1])))
            case "group":
                blocks.append(_group(weights))
            case "block":
                blocks.append(_block("block_structure", weights, None))
            case strategy:
                blocks.append(EACH_ROW if strategy == "channel" else WHOLE_MATRIX)
    symmetric = any(one.get("symmetric", True) for one in integers)
    return Scheme("compressed-tensors", blocks, {one["num_bits"] for one in integers}, symmetric)


def _modelopt(settings: dict[str, Any]) -> Scheme:
    settings = _as_dict(settings.get("quantization")) or settings
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    for one in _as_dict(settings.get("quantized_layers")).values() if is_mixed else [settings]:
        _one_of(_as_dict(one), "quant_algo", "FP8", "NVFP4", "W4A16_NVFP4", None)  # With None, only the cache is.
    return Scheme("modelopt", [WHOLE_MATRIX])


READERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    MXFP4: lambda settings: Scheme(MXFP4, []),
}


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _one_of(settings: dict[str, Any], field: str, *supported: Any) -> Any:
    if (value := settings.get(field)) not in supported:
        listed = " or ".join(str(one) for one in supported if one is not None)
        raise ValueError(f"Its {field} is {brief(value)}, but only {listed} is supported")
    return value


def _require_unset(settings: dict[str, Any], field: str) -> None:
    if settings.get(field):
        raise ValueError(f"It sets {field}, which is not supported")


def _group(settings: dict[str, Any]) -> Block:
    if (size := settings.get("group_size", 128)) == -1:
        return EACH_ROW
    if not is_integer(size) or not 0 < size < 2**24 or size % SMALLEST_GROUP:
        raise ValueError(f"Its group_size is {brief(size)}, but it must be -1 or a multiple of {SMALLEST_GROUP}")
    return 1, size


def _block(field: str, settings: dict[str, Any], default: list[int] | None) -> Block:
    sides = settings.get(field, default)
    if not isinstance(sides, list) or len(sides) != 2 or not all(is_integer(one) and 0 < one < 2**24 for one in sides):
        raise ValueError(f"Its {field} is {brief(sides)}, but it must be two positive integers")
    return sides[0], sides[1]
