"""Maps the tensor names of Llama. Qwen2, Qwen3 and Qwen3-MoE use the same mapping, and other families extend it."""

import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert.names import COMMON_RENAMES, WeightMapping

ROPE_BUFFERS = r".*\.rotary_emb\.inv_freq"  # These buffers are ignored, because the config determines them.


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    prefix = "model.language_model."  # A multimodal checkpoint stores its text model under this prefix.
    if not any(name.startswith(prefix) for name in stored):
        prefix = "model."
    return WeightMapping({**COMMON_RENAMES, r"^(?!lm_head\.)": prefix}, (ROPE_BUFFERS,))


def count_numbered(prefix: str, stored: Collection[str]) -> int:
    """Counts the stored modules whose name is `prefix` followed by an index."""
    return len({match[1] for name in stored if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", name))})
