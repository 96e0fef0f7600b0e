"""Reads the configs and maps the tensor names of EAGLE-3 drafts, in the original and the speculators layouts."""

from collections.abc import Collection

from jaxspec.convert.drafters.pairing import DRAFT_NAMES, Pairing
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.drafters.eagle3 import LAYERS, Eagle3, Eagle3Config
from jaxspec.layers.weights import Compute
from jaxspec.models import configs

NAME = "EAGLE-3 draft"
NESTED, TAPS = "eagle_config", "eagle_aux_hidden_state_layer_ids"
SWITCHES = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"


def recognises(fields: dict) -> bool:
    if "speculators_model_type" in fields:
        return fields["speculators_model_type"] == "eagle3"
    # Early EAGLE-3 drafts give LlamaForCausalLM as their architecture, so other fields must identify them.
    return "eagle3" in str(fields.get("architectures")).lower() or "draft_vocab_size" in fields or NESTED in fields


def plan(pairing: Pairing, compute: Compute) -> Plan:
    nested, layers = pairing.block(NESTED), pairing.layer_config(tuple(LAYERS))
    fields, count = nested | pairing.fields, pairing.target.num_hidden_layers
    pairing.refuse(fields, use_aux_hidden_state=True, parallel_drafting=False, logit_scale=1)
    if nested.get(TAPS) and not pairing.fields.get(TAPS):
        taps = pairing.taps(nested[TAPS], ids_are_outputs=True)
    else:
        taps = pairing.taps(fields.get(TAPS) or [2, count // 2, count - 3], ids_are_outputs=False)
    # A `midlayer` draft has one layer, but its config may still give the target's layer count.
    if _has_midlayer(pairing.stored):
        layers.num_hidden_layers, layers.layer_types = 1, configs.layer_types(layers)[:1]
    switches = {name: bool(fields.get(name)) for name in SWITCHES}
    config = Eagle3Config(layers, taps, pairing.target.hidden_size, **switches)
    names = _names(pairing.stored)
    vocabulary = pairing.vocabulary(layers.hidden_size, names, compute, may_borrow_head=False)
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
