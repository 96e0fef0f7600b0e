"""Maps the tensor names of Gemma 4's text model."""

from collections.abc import Collection, Iterable
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import WeightMapping
from jaxspec.models import configs, gemma4

TOWERS = r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\..*"


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    kinds = config.layer_types
    without_v_proj = _attention_of(
        i for i, kind in enumerate(kinds) if config.attention_k_eq_v and kind == configs.FULL
    )
    kv_shared = _attention_of(range(gemma4.first_shared_layer(config), len(kinds)))
    renames = {
        rf"({without_v_proj})qkv_proj": r"\1qk_proj",
        r"mixture\.(?=proj|scale|per_expert_scale)": "router.",
        r"(mixture|branch|layer_embeddings)\.": "",
    }
    return llama.names(config, stored).extended(renames, TOWERS, rf".*{kv_shared}(k_proj|v_proj|k_norm)\.\w+")


def _attention_of(layers: Iterable[int]) -> str:
    return rf"\.layers\.(?:{'|'.join(map(str, layers))})\.self_attn\."
