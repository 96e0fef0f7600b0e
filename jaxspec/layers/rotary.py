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
    """Computes angles from positions, with no table, so that a draft model can run past its own context limit."""

    frequencies: tuple[float, ...]  # Each pair of dimensions rotates by this many radians per position.
    gain: float  # This scales the cosines and sines. It is YaRN's attention factor.
    base: float | None = None

    @classmethod
    def from_parameters(cls, parameters: Parameters, head_dim: int, *, partial: bool = False) -> "Rotary":
        """Reads transformers' `rope_parameters`. `partial` allows a `partial_rotary_factor` below 1."""
        kind = parameters["rope_type"]
        if kind not in SCALINGS:
            raise CheckpointError(f"RoPE scaling {kind!r} is not supported. Use one of {', '.join(SCALINGS)}.")
        if not parameters["rope_theta"] > 0:
            raise CheckpointError("rope_theta must be positive.")
        fraction = 1 if kind == "proportional" else parameters.get("partial_rotary_factor", 1)
        if fraction != 1 and not (partial and 0 < fraction < 1):
            raise CheckpointError(f"A partial_rotary_factor of {fraction} is not supported for this family.")
        rotary_dim = int(head_dim * fraction)
        if rotary_dim == head_dim and head_dim % 2:
            raise CheckpointError(f"RoPE rotates pairs of dimensions, so the head size must be even, not {head_dim}.")
        exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / rotary_dim
        frequencies, gain = SCALINGS[kind](1 / np.float32(parameters["rope_theta"]) ** exponents, parameters)
        return cls(tuple(frequencies.tolist()), gain, float(parameters["rope_theta"]))

    def with_base(self, base: float) -> "Rotary":
        """Returns this embedding with another RoPE base. Each frequency keeps its scaling factor."""
        ratios = ((self.base or base) / base) ** (np.arange(len(self.frequencies)) / len(self.frequencies))
        return Rotary(tuple((ratios * self.frequencies).tolist()), self.gain, base)

    def at(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the cosines and sines [batch, width, 1, pairs] for positions [batch, width]."""
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


NO_ROTATION = Rotary((), 1)


def yarn_mscale(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _interpolate(frequencies: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    """Interpolates between `frequencies`, where the ramp is 0, and `frequencies / factor`, where it is 1."""
    ramp = np.clip(ramp, 0, 1)
    return frequencies * (1 - ramp) + frequencies / factor * ramp


def _llama3(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    rotations = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _interpolate(frequencies, parameters["factor"], (high - rotations) / max(high - low, 1e-6)), 1.0


def _yarn(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    factor, pairs = parameters["factor"], len(frequencies)

    def correction_dim(rotations: float) -> float:
        wavelengths = parameters["original_max_position_embeddings"] / (2 * math.pi * rotations)
        return pairs * math.log(wavelengths, parameters["rope_theta"])

    first, last = correction_dim(parameters.get("beta_fast") or 32), correction_dim(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    gain = parameters.get("attention_factor")
    if gain is None:
        numerator, denominator = parameters.get("mscale"), parameters.get("mscale_all_dim")
        gain = yarn_mscale(factor)
        if numerator and denominator:
            gain = yarn_mscale(factor, numerator) / yarn_mscale(factor, denominator)
    return _interpolate(frequencies, factor, (np.arange(pairs) - first) / (last - first or 1e-3)), gain


def _longrope(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    """Uses one list of factors at every position. Keys that were rotated with the other could not stay in the cache."""
    for field in ("short_factor", "long_factor"):
        if len(parameters[field]) != len(frequencies) or min(parameters[field]) <= 0:
            raise CheckpointError(f"{field} must hold {len(frequencies)} positive numbers, one for each rotated pair.")
    gain = parameters.get("attention_factor")
    if gain is None:
        gain = math.sqrt(1 + math.log(max(parameters["factor"], 1), parameters["original_max_position_embeddings"]))
    return frequencies / np.float32(parameters["long_factor" if parameters["is_long"] else "short_factor"]), gain


def _proportional(frequencies: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, float]:
    """Computes the frequencies for the full head size, then zeroes the lowest so that their pairs do not rotate."""
    is_rotated = np.arange(len(frequencies)) < int(parameters.get("partial_rotary_factor", 1) * len(frequencies))
    return is_rotated * frequencies / parameters.get("factor", 1), 1.0


SCALINGS: dict[str, Callable[[np.ndarray, Parameters], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, parameters: (frequencies / parameters["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
