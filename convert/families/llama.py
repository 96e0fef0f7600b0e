"""Maps the tensor names of Llama. Many families use the same mapping, and the others extend it."""

import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert.names import COMMON_RENAMES, WeightMapping

ROPE_BUFFERS = r".*\.rotary_emb\.inv_freq"  # These buffers are ignored, because the config determines them.
VISION = r"(model\.)?(vision_tower|multi_modal_projector|mm_projector)\..*"
# This maps each prefix under which a multimodal checkpoint may store its text model to the prefix of its LM head.
TEXT_PREFIXES = {"model.language_model.": "", "language_model.model.": "language_model."}


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    prefix = next((prefix for prefix in TEXT_PREFIXES if any(name.startswith(prefix) for name in stored)), "model.")
    prefixes = {r"^(?!lm_head\.)": prefix, r"^(?=lm_head\.)": TEXT_PREFIXES.get(prefix, "")}
    return WeightMapping(COMMON_RENAMES | prefixes, (ROPE_BUFFERS, VISION))


def count_numbered(prefix: str, stored: Collection[str]) -> int:
    """Counts the stored modules whose name is `prefix` followed by an index."""
    return len({match[1] for name in stored if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", name))})
