"""Reads the configs and maps the tensor names of DSpark drafts, in DeepSpec's and the speculators layouts."""

from typing import Any

from jaxspec.convert.drafters import dflash
from jaxspec.convert.drafters.pairing import DRAFT_NAMES, Pairing, offsets_to_token_ids
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.drafters.dspark import DSpark, DSparkConfig
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute
from jaxspec.models.configs import SLIDING, layer_types

NAME = "DSpark draft"
ARCHITECTURE, KINDS = "Qwen3DSparkModel", ("vanilla", "gated", "rnn")
SPECULATORS_DEFAULTS = {
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
# With a reduced vocabulary, the rows of the Markov head's bias stand for the same tokens as those of the LM head.
BIAS_IDS = "markov_head.markov_w2.token_ids"
NAMES = WeightMapping(
    {**DRAFT_NAMES.renames, BIAS_IDS: "d2t", r"^confidence_head\.": "confidence_head.proj."},
    DRAFT_NAMES.ignored,
    {**DRAFT_NAMES.transforms, BIAS_IDS: offsets_to_token_ids},
)


def recognises(fields: dict) -> bool:
    if "speculators_model_type" in fields:
        return fields["speculators_model_type"] == "dspark"
    return "DSpark" in str(fields.get("architectures"))


def plan(pairing: Pairing, compute: Compute) -> Plan:
    fields = pairing.settings("")
    if pairing.is_speculators:
        # Files from before this field existed draft from row 1, though the package has since changed its default.
        if "sample_from_anchor" not in fields:
            pairing.notes.append(
                "does not set sample_from_anchor. It is taken as false, as in vLLM, but speculators takes it as true. "
                "If few drafts are accepted, set it to true in the draft's config.json."
            )
        fields = SPECULATORS_DEFAULTS | fields
    else:
        _refuse_other_trainers(pairing, fields)
        fields = {"sample_from_anchor": True} | fields
    backbone, vocabulary = dflash.read_backbone(pairing, fields, compute, has_default_taps=False)
    if not pairing.is_speculators and SLIDING in layer_types(backbone.layers):
        raise CheckpointError("it has sliding-window layers, for which DeepSpec defines no mask.")
    return Plan(DSpark(backbone, _read_heads(pairing, fields), vocabulary, compute), NAMES)


def _refuse_other_trainers(pairing: Pairing, fields: dict[str, Any]) -> None:
    """Other classes have other layers. Other trainers nest their fields, and do not say which row drafts first."""
    if fields["architectures"] != [ARCHITECTURE]:
        raise CheckpointError(
            f"its architecture is {fields['architectures']!r}. Only {ARCHITECTURE} and the speculators layout are "
            "supported."
        )
    pairing.refuse(fields, dflash_config=None, spec_config=None)


def _read_heads(pairing: Pairing, fields: dict[str, Any]) -> DSparkConfig:
    rank, kind = pairing.integer(fields, "markov_rank", range(2**16)), fields.get("markov_head_type")
    if rank and kind not in KINDS:
        raise CheckpointError(f"markov_head_type must be one of {', '.join(KINDS)}, not {kind!r}.")
    has_confidence = pairing.switch(fields, "enable_confidence_head")
    with_markov = has_confidence and pairing.switch(fields, "confidence_head_with_markov")
    if with_markov and not rank:
        raise CheckpointError("confidence_head_with_markov needs a markov_rank above 0.")
    return DSparkConfig(rank, fields["markov_head_type"] if rank else "vanilla", has_confidence, with_markov)
