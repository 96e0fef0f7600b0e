"""Defines weight mappings, which say where each of a module's weights is stored in a checkpoint."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxspec.convert.files.tensors import Tensors

# Each fused projection runs as one matmul. It is built by concatenating these stored projections along axis 0.
FUSED_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qk_proj": ("q_proj", "k_proj"),
    "kv_proj": ("k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvzba": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    "in_proj_qkvz_ba": ("in_proj_qkvz", "in_proj_ba"),
}
# Most weight mappings share these renames.
COMMON_RENAMES = {r"\.mixer\.": ".self_attn.", r"\.experts\.up_proj": ".experts.gate_up_proj"}


@dataclasses.dataclass(frozen=True)
class WeightMapping:
    """Maps a weight's dotted path in a module to the checkpoint tensors that it is loaded from."""

    renames: Mapping[str, str]  # These regex patterns and their replacements are applied in order.
    ignored: tuple[str, ...] = ()  # These patterns match stored tensors that cannot affect the output.
    # A transform, keyed by the weight's path, is applied to the stored array. It may read other tensors.
    transforms: Mapping[str, Callable[[np.ndarray, Tensors], np.ndarray]] = dataclasses.field(default_factory=dict)
    transposed: str = ""  # This pattern matches tensors that are stored as [..., inputs, outputs].
    verbatim: bool = False  # If true, each weight is stored as one tensor, even a fused or stacked one.

    def extended(self, renames: Mapping[str, str], *ignored: str) -> "WeightMapping":
        return dataclasses.replace(self, renames={**self.renames, **renames}, ignored=(*self.ignored, *ignored))

    def under(self, prefix: str) -> "WeightMapping":
        """Returns the mapping for the same tensors when they are stored under `prefix` in a larger checkpoint."""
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class RenamedMapping(WeightMapping):
    """Renames the tensors that `base` names, so that the patterns do not depend on which weights jaxspec fuses."""

    base: WeightMapping

    def rename(self, path: str) -> str:
        return super().rename(self.base.rename(path))

    def tensors_for(self, path: str, shape: tuple[int, ...], stored: Collection[str]) -> list[str]:
        def renamed(base_stored: list[str]) -> list[str]:
            names = self.base.tensors_for(path, shape, base_stored)
            return list(dict.fromkeys(WeightMapping.rename(self, name) for name in names))

        # `base` cannot tell from renamed tensors whether experts are stored one by one, so both layouts are tried.
        one_by_one = renamed([f"{self.base.rename(path).rpartition('.')[0]}.0."])
        return one_by_one if any(name in stored for name in one_by_one) else renamed([])


class Plan(NamedTuple):
    """Pairs an abstract module, whose weights have only shapes, with the mapping that says where they are stored."""

    module: Any
    names: WeightMapping


def _unfuse(name: str) -> list[str]:
    if (match := re.fullmatch(r"(.+)\.(\w+)\.(weight|bias)", name)) and match[2] in FUSED_PROJECTIONS:
        return [f"{match[1]}.{part}.{match[3]}" for part in FUSED_PROJECTIONS[match[2]]]
    return [name]
