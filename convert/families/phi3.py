"""Maps the tensor names of Phi-3 and Phi-4, which store their fused projections as they run."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import WeightMapping


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    return dataclasses.replace(llama.names(config, stored), verbatim=True)


def state_factor(fields: dict[str, Any]) -> dict[str, Any]:
    """States LongRoPE's factor, which follows from the two contexts. Without it, transformers prints advice."""
    rope, context = fields.get("rope_parameters") or {}, fields.get("max_position_embeddings")
    if rope.get("factor") or not context or not rope.get("original_max_position_embeddings"):
        return fields
    return fields | {"rope_parameters": rope | {"factor": context / rope["original_max_position_embeddings"]}}
