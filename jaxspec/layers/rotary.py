"""Rotary position embeddings, in the half-split convention of Hugging Face checkpoints."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import CheckpointError

Parameters = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Angles are computed from positions, with no table, so a draft can run past its own context limit."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of dimensions.
    gain: float
    base: float | None = None

    @classmethod
    def from_parameters(cls, parameters: Parameters, head_dim: int, *, partial: bool = False) -> "Rotary":
        """From transformers' `rope_parameters`. Only in a `partial` family may rotation skip the end of a head."""
        kind = parameters["rope_type"]
        if kind not in SCALINGS:
            raise CheckpointError(f"RoPE scaling {kind!r} is not supported. The supported are {', '.join(SCALINGS)}.")
        if not parameters["rope_theta"] > 0:
            raise CheckpointError("rope_theta must be positive.")
        share = 1 if kind == "proportional" else parameters.get("partial_rotary_factor", 1)
        if share != 1 and not (partial and 0 < share < 1):
            raise CheckpointError(f"A partial_rotary_factor of {share} is not supported for this family.")
        rotated = int(head_dim * share)
        if rotated == head_dim and head_dim % 2:
            raise CheckpointError(f"RoPE turns pairs, so the head size must be even, not {head_dim}.")
        exponents = np.arange(0, rotated, 2, dtype=np.float32) / rotated
        frequencies, gain = SCALINGS[kind](1 / np.float32(parameters["rope_theta"]) ** exponents, parameters)
        return cls(tuple(frequencies.tolist()), gain, float(parameters["rope_theta"]))

    def with_base(self, base: float) -> "Rotary":
        """Each pair keeps its scaling."""
        ratios = ((self.base or base) / base) ** (np.arange(len(self.frequencies)) / len(self.frequencies))
        return Rotary(tuple((ratios * self.frequencies).tolist()), self.gain, base)

    def at(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From [batch, width] to cosines and sines [batch, width, 1, pairs]."""
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def _slow_down(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Blends from the frequencies as they are (share 0) to the frequencies over `factor` (share 1)."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _slow_down(frequencies, parameters["factor"], (high - turns) / max(high - low, 1e-6)), 1.0


def _yarn(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    factor, pairs = parameters["factor"], len(frequencies)

    def pair_that_turns(times: float) -> float:
        wavelengths = parameters["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(wavelengths, parameters["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(parameters.get("beta_fast") or 32), pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    gain = parameters.get("attention_factor")
    if gain is None:
        above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
        gain = magnitude(above) / magnitude(below) if above and below else magnitude(1)
    return _slow_down(frequencies, factor, (np.arange(pairs) - first) / (last - first or 1e-3)), gain


def _proportional(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    """Pairs and frequencies are those of the whole head, and the slowest pairs stand still."""
    turning = np.arange(len(frequencies)) < int(parameters.get("partial_rotary_factor", 1) * len(frequencies))
    return turning * frequencies / parameters.get("factor", 1), 1.0


SCALINGS: dict[str, Callable[[np.ndarray, Parameters], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, parameters: (frequencies / parameters["factor"], 1.0),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
