"""Reads the configs and maps the tensor names of EAGLE-3 drafts, in the original and the speculators layouts."""

from collections.abc import Collection

from jaxspec.convert.drafters.pairing import DRAFT_NAMES, Pairing
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.drafters.eagle3 import Eagle3, Eagle3Config
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute
from jaxspec.models import configs

NAME = "EAGLE-3 draft"
NESTED, MODEL_TYPES = "eagle_config", ("llama", "qwen2", "qwen3")
SWITCHES = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
# Trainers copy the target's model type and bias flags whatever layers they build, so these tensors' endings decide.
TRAITS = {
    "qk_norm": ("q_norm.weight", "k_norm.weight"),
    "qkv_bias": ("q_proj.bias", "k_proj.bias", "v_proj.bias"),
    "output_bias": ("o_proj.bias",),
    "mlp_bias": ("gate_proj.bias", "up_proj.bias", "down_proj.bias"),
}


def recognises(fields: dict) -> bool:
    if "speculators_model_type" in fields:
        return fields["speculators_model_type"] == "eagle3"
    # Early EAGLE-3 drafts give LlamaForCausalLM as their architecture, so other fields must identify them.
    return "eagle3" in str(fields.get("architectures")).lower() or "draft_vocab_size" in fields or NESTED in fields


def plan(pairing: Pairing, compute: Compute) -> Plan:
    fields, layers = pairing.settings("", NESTED), pairing.layer_config(MODEL_TYPES)
    pairing.refuse(fields, use_aux_hidden_state=True, parallel_drafting=False, logit_scale=1, is_causal=True)
    pairing.note_disputed_default(fields, "norm_before_residual")
    count = pairing.target.num_hidden_layers
    taps = pairing.taps([2, count // 2, count - 3])
    # A `midlayer` draft has one layer, but its config may still give the target's layer count.
    if _has_midlayer(pairing.stored):
        layers.num_hidden_layers, layers.layer_types = 1, configs.layer_types(layers)[:1]
    switches = {name: pairing.switch(fields, name) for name in SWITCHES}
    traits = {trait: any(name.endswith(endings) for name in pairing.stored) for trait, endings in TRAITS.items()}
    config = Eagle3Config(layers, taps, pairing.target.hidden_size, **switches, **traits)
    names = _names(pairing.stored)
    vocabulary = pairing.vocabulary(layers.hidden_size, names, compute)
    if pairing.borrowed_scale(vocabulary) != 1:
        raise CheckpointError("it has no embedding, and does not say whether it expects the target's to be scaled.")
    return Plan(Eagle3(config, vocabulary, compute), names)


def _has_midlayer(stored: Collection[str]) -> bool:
    return any("midlayer." in name for name in stored)


def _names(stored: Collection[str]) -> WeightMapping:
    renames = {r"^hidden_norm\.": "layers.0.hidden_norm."}
    if _has_midlayer(stored):
        renames[r"^layers\.0\."] = "midlayer."
    if any(name.startswith("model.") for name in stored):
        renames[r"^(?!lm_head\.|d2t)" if "model.d2t" not in stored else r"^(?!lm_head\.)"] = "model."
    return DRAFT_NAMES.extended(renames)
