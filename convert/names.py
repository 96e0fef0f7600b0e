"""The form of a name table."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxspec.convert.files.tensors import Tensors

# Projections that run as one product here, and the stored ones that are joined along axis 0 to make them.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qk_proj": ("q_proj", "k_proj"),
    "kv_proj": ("k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvzba": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
}
USUAL = {r"\.mixer\.": ".self_attn.", r"\.experts\.up_proj": ".experts.gate_up_proj"}  # Renames that most tables share.


@dataclasses.dataclass(frozen=True)
class WeightMapping:
    """Leads from a weight's dotted path to the checkpoint tensors that fill it."""

    renames: Mapping[str, str]  # Patterns and their replacements, applied in turn.
    ignored: tuple[str, ...] = ()  # Patterns for stored tensors that cannot change the result.
    # By path, what is done to the stored array. It may read other tensors.
    transforms: Mapping[str, Callable[[np.ndarray, Tensors], np.ndarray]] = dataclasses.field(default_factory=dict)
    transposed: str = ""  # A pattern for tensors that are stored as [..., inputs, outputs].
    verbatim: bool = False  # Each weight is one tensor, even if it is fused or a stack.

    def extended(self, renames: Mapping[str, str], *ignored: str) -> "WeightMapping":
        return dataclasses.replace(self, renames={**self.renames, **renames}, ignored=(*self.ignored, *ignored))

    def under(self, prefix: str) -> "WeightMapping":
        """For the same tensors inside a larger checkpoint."""
        ignored = tuple(f"{re.escape(prefix)}(?:{pattern})" for pattern in self.ignored)
        return dataclasses.replace(self, renames={**self.renames, "^": prefix}, ignored=ignored)

    def rename(self, path: str) -> str:
        for pattern, replacement in self.renames.items():
            path = re.sub(pattern, replacement, path)
        return path

    def tensors_for(self, path: str, shape: tuple[int, ...], stored: Collection[str]) -> list[str]:
        name = self.rename(path)
        if self.verbatim:
            return [name]
        owner, _, last = name.rpartition(".")
        if not owner.endswith(".experts"):
            return _unfuse(name)
        if not any(other.startswith(f"{owner}.0.") for other in stored):
            return [name]
        return [part for expert in range(shape[0]) for part in _unfuse(f"{owner}.{expert}.{last}.weight")]

    def is_transposed(self, name: str) -> bool:
        return bool(re.fullmatch(self.transposed, name))

    def ignores(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name) for pattern in self.ignored)


class Plan(NamedTuple):
    """A module with unfilled weights, and where to find them."""

    module: Any
    names: WeightMapping


def _unfuse(name: str) -> list[str]:
    if (match := re.fullmatch(r"(.+)\.(\w+)\.(weight|bias)", name)) and match[2] in FUSED:
        return [f"{match[1]}.{part}.{match[3]}" for part in FUSED[match[2]]]
    return [name]
