"""Maps the tensor names of dense Granite 4. Granite 3 has Llama's."""

from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import WeightMapping

MLP_NAMES = {r"mlp\.gate_up_proj": "shared_mlp.input_linear", r"mlp\.down_proj": "shared_mlp.output_linear"}


def hybrid_names(config: Any, stored: Collection[str]) -> WeightMapping:
    return llama.names(config, stored).extended(MLP_NAMES)
