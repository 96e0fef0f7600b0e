"""Maps the tensor names of OLMo 2 and 3, and reads OLMo 3's RoPE settings."""

from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.files import rope
from jaxspec.convert.names import WeightMapping


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    return llama.names(config, stored).extended({"query_norm": "q_norm", "key_norm": "k_norm"})


def split_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """The sliding-window layers have the same base as the full ones, but no scaling."""
    return rope.by_layer_type(fields, sliding_base=None)
