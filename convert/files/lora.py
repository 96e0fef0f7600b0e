"""Merges LoRA adapters into their base matrices as the matrices are read."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxspec.convert.files.expert_stacks import stack_experts
from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

UNSUPPORTED = ["use_qalora", "use_bdlora", "fan_in_fan_out", "lora_bias", "layer_replication"]
UNSUPPORTED += ["alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"]
# Other initialisations, such as PiSSA, also change the base weights.
SUPPORTED_INITS = None, True, False, "gaussian", "eva", "orthogonal", "nora", "mica"
LORA_TENSOR = r"(?P<owner>.+)\.lora_(?P<kind>embedding_)?[AB](?P<ending>(\.default)?(\.weight)?)"
EXPERT_STACKS = "gate_up_proj", "up_proj", "down_proj"  # These are in the order in which transformers defines them.
# Before this version, PEFT took a stack of experts for [experts, inputs, outputs], and so trained transposed factors.
STACKS_CORRECTED_IN = [0, 19, 1]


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

    def merge(self, tensors: Tensors, rename: Callable[[str], str] = str) -> None:
        """Replaces each adapted matrix and its LoRA factors with one header that merges them when it is read.

        `rename` maps a name in the model that was trained to its name in the base checkpoint. The merged matrix is
        float32, because rounding would lose part of the adapter's update.
        """
        headers = tensors.headers
        for name in [name for name in headers if ".base_layer." in name and ".lora_" not in name]:
            headers[name.replace(".base_layer.", ".")] = headers.pop(name)
        matches = filter(None, (re.fullmatch(LORA_TENSOR, name) for name in headers))
        for owner, kind, ending in sorted({(m["owner"], m["kind"] or "", m["ending"]) for m in matches}):
            factors = [f"{owner}.lora_{kind}{side}{ending}" for side in "AB"]
            if owner.replace(".base_layer", "").endswith(".experts"):
                self._merge_stack(tensors, owner, factors, rename)
            else:
                self._merge_matrix(tensors, owner, factors, rename(f"{owner}.weight"), is_embedding=bool(kind))

    def _merge_matrix(self, tensors: Tensors, owner: str, factors: list[str], matrix: str, is_embedding: bool) -> None:
        shape = _require(tensors, matrix, *factors).shape
        rank, scale = self._rank_and_scale(f"{owner}.weight" if self._is_target(f"{owner}.weight") else owner)
        sides = shape[::-1] if is_embedding else shape  # An embedding is stored as [inputs, outputs].
        down, up = _take(tensors, factors, [(rank, *sides[1:]), (*sides[:1], rank)], rank)
        magnitudes = None
        if self._settings.get("use_dora"):
            _require(tensors, name := f"{owner}.lora_magnitude_vector", reason="use_dora")
            (magnitudes,) = _take(tensors, [name], [sides[:1]], rank)
        read = functools.partial(_merged, tensors.headers[matrix], down, up, magnitudes, scale, is_embedding)
        tensors.headers[matrix] = Header(read, shape, "F32")

    def _merge_stack(self, tensors: Tensors, owner: str, factors: list[str], rename: Callable[[str], str]) -> None:
        """Merges an adapter from `target_parameters` into a stack of experts [experts, outputs, inputs].

        The factors' names omit the stack's. PEFT wraps the module once for each stack that it adapts, so the last
        stack's factors have no `base_layer` in their names, and each earlier stack's have one more.
        """
        module, depth = owner.replace(".base_layer", ""), owner.count(".base_layer")
        stack_experts(tensors, rename(module))
        names = [f"{module}.{stack}" for stack in EXPERT_STACKS]
        adapted = [name for name in names if self._is_target(name) and rename(name) in tensors.headers]
        if depth >= len(adapted) or len(tensors.headers[stack := rename(adapted[-1 - depth])].shape) != 3:
            raise CheckpointError(f"{self._subject} has no stack of experts in target_parameters for {factors[0]}.")
        count, outputs, inputs = shape = _require(tensors, stack, *factors).shape
        rank, scale = self._rank_and_scale(adapted[-1 - depth])
        if f"{stack}_bias" in tensors.headers:  # Only gpt-oss has these. PEFT knows that its stacks are transposed.
            transposed = True
        elif outputs == inputs:
            version = re.findall(r"\d+", str(self._settings.get("peft_version")))
            transposed = [*map(int, version)] < STACKS_CORRECTED_IN
        else:
            transposed = tensors.headers[factors[0]].shape[1:] == (outputs,)
        if transposed:
            outputs, inputs = inputs, outputs
        down, up = _take(tensors, factors, [(count * rank, inputs), (outputs, count * rank)], rank)
        read = functools.partial(_merged_stack, tensors.headers[stack], down, up, scale, transposed)
        tensors.headers[stack] = Header(read, shape, "F32")

    def _is_target(self, parameter: str) -> bool:
        if not isinstance(targets := self._settings.get("target_parameters") or [], list):
            raise CheckpointError(f"{self._subject} must give target_parameters as a list of names.")
        return any(f".{parameter}".endswith(f".{target}") for target in targets)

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


def _require(tensors: Tensors, *names: str, reason: str = "its LoRA adapter") -> Header:
    """Checks that the tensors are stored as floats, and returns the header of the first."""
    for name in names:
        if name not in tensors.headers:
            raise CheckpointError(f"{tensors.name} lacks {name}, which {reason} calls for.")
        tensors.dtype(name)
    return tensors.headers[names[0]]


def _take(tensors: Tensors, names: list[str], shapes: list[tuple[int, ...]], rank: int) -> list[Header]:
    """Removes the headers and returns them, after checking their shapes."""
    for name, expected in zip(names, shapes, strict=True):
        if (actual := tensors.headers[name].shape) != expected:
            raise CheckpointError(
                f"In {tensors.name}, {name} is {list(actual)}, but a rank of {rank} calls for {list(expected)}."
            )
    return [tensors.headers.pop(name) for name in names]


def _merged(
    matrix: Header, down: Header, up: Header, magnitudes: Header | None, scale: float, transposed: bool
) -> np.ndarray:
    merged = matrix.read().astype(np.float32)
    by_output = merged.T if transposed else merged  # This is a view [outputs, inputs].
    by_output += scale * up.read().astype(np.float32) @ down.read().astype(np.float32)
    if magnitudes is not None:  # DoRA trains the length of each output's row separately from its direction.
        by_output *= (magnitudes.read().astype(np.float32) / np.linalg.norm(by_output, axis=1))[:, None]
    return merged


def _merged_stack(stack: Header, down: Header, up: Header, scale: float, transposed: bool) -> np.ndarray:
    merged, count = stack.read().astype(np.float32), stack.shape[0]
    downs = down.read().astype(np.float32).reshape(count, -1, down.shape[1])  # [experts, rank, inputs]
    ups = up.read().astype(np.float32).reshape(up.shape[0], -1, count)  # [outputs, rank, experts]
    for expert in range(count):
        change = scale * ups[:, :, expert] @ downs[expert]
        merged[expert] += change.T if transposed else change
    return merged
