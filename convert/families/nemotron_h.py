"""Maps the tensor names of Nemotron-H and its MTP head, both as NVIDIA publishes them and as NeMo trains them."""

import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.drafters import mtp
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute
from jaxspec.models import nemotron_h

KERNEL_METADATA = r".*\._extra_state"
PACKED = r".*\.experts\.(gate_and_up_projs|down_projs)"  # [experts, inputs, outputs]. There is no gate half.


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    prefix = "backbone." if any(name.startswith("backbone.") for name in stored) else "model."

    def first_stored(*spellings: str) -> str:
        return next((name for name in spellings if f"{prefix}{name}.weight" in stored), spellings[0])

    renames = {
        "^embed_tokens": first_stored("embeddings", "embedding", "embed_tokens"),
        r"^norm\b": first_stored("norm_f", "norm"),
        r"^(?!lm_head\.)": prefix,
        **_mixer_names([name for name in stored if name.startswith(prefix)]),
    }
    return WeightMapping(renames, (r"mtp\..*", KERNEL_METADATA), transposed=PACKED)


def count_steps(stored: Collection[str]) -> int:
    return sum(bool(re.fullmatch(r"mtp\.layers\.\d+\.eh_proj\.weight", name)) for name in stored)


def plan_head(config: Any, stored: Collection[str], compute: Compute) -> Plan | None:
    """Returns the plan of the MTP head, or None if none is stored.

    The stored tensors decide the number of steps, because some exporters' configs give the number of times that one
    step was repeated in training.
    """
    stored, kinds = [name for name in stored if name.startswith("mtp.")], config.mtp_layers_block_type
    if not stored:
        return None
    if not kinds or set(kinds) - {"full_attention", "moe"}:
        raise CheckpointError(f"The MTP layers are {kinds}, but a head may hold only attention (*) and MoE (E).")
    hidden, pattern, steps = config.hidden_size, config.mtp_hybrid_override_pattern, []
    renames: dict[str, str] = {}
    for step in range(max(count_steps(stored), 1)):
        layers = [nemotron_h.Layer(config, symbol, compute) for symbol in pattern]
        steps.append(mtp.Step(hidden, layers, nemotron_h.norm(config, compute), compute, state_first=False))
        # The checkpoint numbers sublayers consecutively across steps. A step's first sublayer also holds the input
        # norms and projection, and its last one holds the final norm.
        sublayers = [f"mtp.layers.{step * len(pattern) + index}" for index in range(len(pattern))]
        parts = {f"layers.{index}": sublayer for index, sublayer in enumerate(sublayers)}
        parts |= {"embedding_norm": f"{sublayers[0]}.enorm", "state_norm": f"{sublayers[0]}.hnorm"}
        parts |= {"join": f"{sublayers[0]}.eh_proj", "output_norm": f"{sublayers[-1]}.final_layernorm"}
        renames |= {rf"^steps\.{step}\.{part}\b": name for part, name in parts.items()}
    mapping = WeightMapping(renames | _mixer_names(stored), (r"(?!mtp\.).*", KERNEL_METADATA), transposed=PACKED)
    return Plan(mtp.MTP(hidden, steps, Vocabulary(), compute), mapping)


def _mixer_names(stored: Collection[str]) -> dict[str, str]:
    renames = {r"\.gain$": ".norm.weight", r"\.e_score": ".gate.e_score"}
    if any("._fp32_params." in name for name in stored):
        renames[r"\.(A_log|D|dt_bias)$"] = r"._fp32_params.\1"
    if any(re.fullmatch(PACKED, name) for name in stored):
        renames |= {
            r"\.experts\.up_proj$": ".experts.gate_and_up_projs",
            r"\.experts\.down_proj$": ".experts.down_projs",
        }
    return renames
