"""Reads Gemma 3's RoPE settings. Its tensors have Llama's names."""

from typing import Any

from jaxspec.convert.files import rope


def split_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """The sliding-window layers have a base of their own, and no scaling."""
    return rope.by_layer_type(fields, sliding_base=fields.get("rope_local_base_freq", 1e4))
