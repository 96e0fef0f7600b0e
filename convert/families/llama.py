"""The tensor names of Llama, which Qwen2, Qwen3 and Qwen3-MoE share and the other families start from."""

import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert.names import USUAL, WeightMapping

ROPE_BUFFERS = r".*\.rotary_emb\.inv_freq"  # The config determines them.


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    prefix = "model.language_model."  # In a multimodal checkpoint.
    if not any(name.startswith(prefix) for name in stored):
        prefix = "model."
    return WeightMapping({**USUAL, r"^(?!lm_head\.)": prefix}, (ROPE_BUFFERS,))


def count_numbered(prefix: str, stored: Collection[str]) -> int:
    """How many modules are stored as `prefix` and a number."""
    return len({match[1] for name in stored if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", name))})
