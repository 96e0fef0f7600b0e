"""Merges low-rank adapters into their matrices as those are read."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxspec.convert.source import Source
from jaxspec.convert.tensors import Header, Tensors
from jaxspec.errors import CheckpointError

UNSUPPORTED = "use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"


class MergedTensors(Tensors):
    """Shows each adapted matrix under its plain name. It is float32, as rounding would lose part of the adapter."""

    def __init__(self, source: Source, settings: Mapping[str, Any]):
        """`settings` is a LoRA config in the spelling of PEFT or of NeMo Automodel."""
        rank, self._scale = _rank_and_scale(settings, source.name)
        super().__init__(source)
        self._adapters: dict[str, list[Header]] = {}
        for name in [name for name in self.headers if ".base_layer." in name]:
            self.headers[name.replace(".base_layer.", ".")] = self.headers.pop(name)
        matches = (re.fullmatch(r"(.+)\.lora_[AB]((?:\.default)?\.weight)", name) for name in self.headers)
        for owner, ending in {match.groups() for match in matches if match}:
            matrix, down, up = f"{owner}.weight", f"{owner}.lora_A{ending}", f"{owner}.lora_B{ending}"
            if missing := [name for name in (matrix, down, up) if name not in self.headers]:
                raise CheckpointError(f"{self.name} lacks {missing[0]}, which its LoRA adapter calls for.")
            shape = self.headers[matrix].shape
            for name, expected in ((down, (rank, *shape[1:])), (up, (*shape[:1], rank))):
                self.dtype(name)
                if (actual := self.headers[name].shape) != expected:
                    raise CheckpointError(
                        f"In {self.name}, {name} is {list(actual)}, but a rank of {rank} calls for {list(expected)}."
                    )
            self._adapters[matrix] = [self.headers.pop(down), self.headers.pop(up)]

    def read(self, name: str) -> np.ndarray:
        if name not in self._adapters:
            return super().read(name)
        down, up = (header.read().astype(np.float32) for header in self._adapters[name])
        return super().read(name).astype(np.float32) + self._scale * up @ down


def _rank_and_scale(settings: Mapping[str, Any], name: str) -> tuple[int, float]:
    if used := [field for field in UNSUPPORTED if settings.get(field)]:
        raise CheckpointError(f"The lora block of {name} sets {used[0]}, which is not supported. Merge it beforehand.")
    rank, alpha = settings.get("r", settings.get("dim")), settings.get("lora_alpha", settings.get("alpha"))
    if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
        raise CheckpointError(f"The lora block of {name} must give r and lora_alpha, or dim and alpha.")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
