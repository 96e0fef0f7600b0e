"""Merges LoRA adapters into their base matrices as the matrices are read."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

UNSUPPORTED = ["use_dora", "use_qalora", "use_bdlora", "fan_in_fan_out", "lora_bias", "layer_replication"]
UNSUPPORTED += ["target_parameters", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"]
# Other initialisations, such as PiSSA, also change the base weights.
SUPPORTED_INITS = None, True, False, "gaussian", "eva", "orthogonal"
LORA_TENSOR = r"(?P<owner>.+)\.lora_(?P<kind>embedding_)?[AB](?P<ending>(\.default)?(\.weight)?)"


class Lora:
    """Holds a LoRA config. `settings` may use the field names of PEFT or of NeMo Automodel."""

    def __init__(self, settings: Mapping[str, Any], name: str):
        self._settings, self._subject = settings, f"The LoRA config of {name}"
        used = [field for field in UNSUPPORTED if settings.get(field)]
        if settings.get("init_lora_weights") not in SUPPORTED_INITS:
            used.append(f"init_lora_weights to {settings['init_lora_weights']!r}")
        if used:
            raise CheckpointError(f"{self._subject} sets {used[0]}, which is not supported. Merge it beforehand.")
        self._rank_and_scale("")

    def merge(self, tensors: Tensors) -> None:
        """Replaces each adapted matrix and its LoRA factors with one header that merges them when it is read.

        The merged matrix is float32, because rounding would lose part of the adapter's update.
        """
        headers = tensors.headers
        for name in [name for name in headers if ".base_layer." in name]:
            headers[name.replace(".base_layer.", ".")] = headers.pop(name)
        matches = filter(None, (re.fullmatch(LORA_TENSOR, name) for name in headers))
        for owner, kind, ending in sorted({(m["owner"], m["kind"] or "", m["ending"]) for m in matches}):
            matrix, down, up = f"{owner}.weight", *(f"{owner}.lora_{kind}{side}{ending}" for side in "AB")
            if missing := [name for name in (matrix, down, up) if name not in headers]:
                raise CheckpointError(f"{tensors.name} lacks {missing[0]}, which its LoRA adapter calls for.")
            tensors.dtype(matrix)
            (rank, scale), shape = self._rank_and_scale(owner), headers[matrix].shape
            sides = shape[::-1] if kind else shape  # An embedding is stored as [inputs, outputs].
            for name, expected in ((down, (rank, *sides[1:])), (up, (*sides[:1], rank))):
                tensors.dtype(name)
                if (actual := headers[name].shape) != expected:
                    raise CheckpointError(
                        f"In {tensors.name}, {name} is {list(actual)}, but a rank of {rank} calls for {list(expected)}."
                    )
            parts = headers[matrix], headers.pop(down), headers.pop(up)
            headers[matrix] = Header(functools.partial(_merged, *parts, scale, transposed=bool(kind)), shape, "F32")

    def _rank_and_scale(self, owner: str) -> tuple[int, float]:
        settings = self._settings
        rank = self._for_module("rank_pattern", owner, settings.get("r", settings.get("dim")))
        alpha = self._for_module("alpha_pattern", owner, settings.get("lora_alpha", settings.get("alpha")))
        if not is_integer(rank) or rank < 1 or not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise CheckpointError(f"{self._subject} must give r and lora_alpha, or dim and alpha.")
        return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    def _for_module(self, field: str, owner: str, default: Any) -> Any:
        """Returns the value of the first pattern in `field` that matches the end of the module's name, or `default`."""
        patterns, path_parts = self._settings.get(field) or {}, owner.split(".")
        try:
            for pattern, value in patterns.items():
                if any(re.fullmatch(pattern, ".".join(path_parts[start:])) for start in range(len(path_parts))):
                    return value
        except (AttributeError, re.error) as error:
            raise CheckpointError(f"{self._subject} has a {field} that does not map patterns to values.") from error
        return default


def _merged(matrix: Header, down: Header, up: Header, scale: float, *, transposed: bool) -> np.ndarray:
    change = scale * up.read().astype(np.float32) @ down.read().astype(np.float32)
    return matrix.read().astype(np.float32) + (change.T if transposed else change)
