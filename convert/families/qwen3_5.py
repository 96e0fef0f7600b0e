"""Maps the tensor names of Qwen3.5 and its MTP head."""

from collections.abc import Callable, Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import COMMON_RENAMES, Plan, WeightMapping
from jaxspec.drafters import mtp
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.block import Block
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen3_5

HEAD_NAMES = WeightMapping(
    {
        **COMMON_RENAMES,
        r"^steps\.(\d+)\.layers\.0\.": r"mtp.layers.\1.",
        r"^steps\.\d+\.|^vocabulary\.": "mtp.",  # The steps share everything but their layers.
        "embedding_norm": "pre_fc_norm_embedding",
        "state_norm": "pre_fc_norm_hidden",
        "join": "fc",
        "output_norm": "norm",
    },
    (r"(?!mtp\.).*", llama.ROPE_BUFFERS),
)


def names(config: Any, stored: Collection[str], in_proj: str = "in_proj_qkvzba") -> WeightMapping:
    gated_delta_renames = {
        r"self_attn(?=\.(in_proj|conv1d|A_log|dt_bias|norm|out_proj)\b)": "linear_attn",
        "in_proj": in_proj,
    }
    return llama.names(config, stored).extended(gated_delta_renames, r"mtp\..*", r"model\.visual\..*")


def plan_head(
    config: Any, stored: Collection[str], compute: Compute, layer: Callable[[Any, str, Compute], Block] = qwen3_5.layer
) -> Plan | None:
    if not any(name.startswith("mtp.") for name in stored):
        return None
    count = max(getattr(config, "mtp_num_hidden_layers", None) or 1, llama.count_numbered("mtp.layers.", stored))
    hidden, norm = config.hidden_size, qwen3_5.norm(config, compute)
    layers = [layer(config, configs.FULL, compute) for _ in range(count)]
    steps = [mtp.Step(hidden, [one], norm, compute, state_first=False) for one in layers]
    has_embedding = getattr(config, "mtp_use_dedicated_embeddings", False) or "mtp.embed_tokens.weight" in stored
    vocabulary = Vocabulary(VocabEmbedding(config.vocab_size, hidden, compute) if has_embedding else None)
    return Plan(mtp.MTP(hidden, steps, vocabulary, compute), HEAD_NAMES)
