"""Maps the tensor names of MiMo-7B, which is a Qwen2 with an MTP head."""

import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import COMMON_RENAMES, Plan, WeightMapping
from jaxspec.drafters import mtp
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen2

HEAD = "model.mtp_layers."
HEAD_NAMES = WeightMapping(
    {
        **COMMON_RENAMES,
        r"^steps\.": HEAD,
        r"\.layers\.0\.": ".",
        "embedding_norm": "token_layernorm",
        "state_norm": "hidden_layernorm",
        "join": "input_proj",
        "output_norm": "final_layernorm",
    },
    (f"(?!{re.escape(HEAD)}).*", llama.ROPE_BUFFERS),
)


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    return llama.names(config, stored).extended({}, f"{re.escape(HEAD)}.*")


def plan_head(config: Any, stored: Collection[str], compute: Compute) -> Plan | None:
    if not any(name.startswith(HEAD) for name in stored):
        return None
    count = max(getattr(config, "num_nextn_predict_layers", None) or 1, llama.count_numbered(HEAD, stored))
    hidden, norm = config.hidden_size, configs.norm(config, compute)
    layers = [qwen2.layer(config, configs.FULL, compute) for _ in range(count)]
    steps = [mtp.Step(hidden, [layer], norm, compute, state_first=True) for layer in layers]
    return Plan(mtp.MTP(hidden, steps, Vocabulary(), compute), HEAD_NAMES)
