"""The log-mel front end of NeMo's speech models."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.audio.limits import RATE
from jaxspec.audio.stages import Stages
from jaxspec.layers.weights import Constant, abstract_weight

BLOCK_FRAMES = 256  # Every clip is processed in blocks of this many frames, so the front end compiles once.
LOG_EPSILON, STD_EPSILON = 2.0**-24, 1e-5
# Slaney's mel scale is linear up to a knee, and logarithmic above it.
KNEE_HERTZ, KNEE_MEL, LOG_STEP = 1000, 15, np.log(6.4) / 27


@dataclasses.dataclass(frozen=True)
class LogMelConfig:
    bins: int
    fft: int  # `fft`, `window` and `hop` are in samples.
    window: int
    hop: int
    preemphasis: float
    stored: bool  # This is True if the checkpoint stores the filters and the window, rounded as in training.


class LogMel(nnx.Module):
    def __init__(self, config: LogMelConfig):
        self.config = config
        self.filters = Constant(abstract_weight(1, config.bins, config.fft // 2 + 1)) if config.stored else None
        self.window = Constant(abstract_weight(config.window)) if config.stored else None

    def __call__(self, samples: jax.Array, count: jax.Array) -> jax.Array:
        """Returns the log-mels [BLOCK_FRAMES, bins] of one block.

        `samples` covers the frames' windows, plus one earlier sample for pre-emphasis. The samples after the first
        `count` are padding.
        """
        config = self.config
        filters = mel_filters(config.bins, config.fft) if self.filters is None else self.filters[0]
        window = np.hanning(config.window).astype(np.float32) if self.window is None else self.window[...]
        emphasised = samples[1:] - config.preemphasis * samples[:-1]
        emphasised = jnp.where(jnp.arange(1, len(samples)) < count, emphasised, 0)
        starts = config.hop * jnp.arange(BLOCK_FRAMES)
        frames = jax.vmap(lambda start: lax.dynamic_slice_in_dim(emphasised, start, config.window))(starts)
        # The window need not be centred in the FFT input: its offset changes only the phases, not the power.
        spectrum = jnp.fft.rfft(frames * window, config.fft)
        power = spectrum.real**2 + spectrum.imag**2
        return jnp.log(jnp.matmul(power, filters.T, precision=lax.Precision.HIGHEST) + LOG_EPSILON)


def log_mel(module: LogMel, samples: np.ndarray, run: Stages) -> np.ndarray:
    """Returns float32 [samples // hop, bins]. Frame i is centred on sample i * hop, and the clip is zero-padded."""
    config = module.config
    frames, size = len(samples) // config.hop, (BLOCK_FRAMES - 1) * config.hop + config.window + 1
    left_padding = config.fft // 2 - (config.fft - config.window) // 2 + 1
    blocks = []
    for first in range(0, frames, BLOCK_FRAMES):
        start = first * config.hop - left_padding
        block, part = np.zeros(size, np.float32), samples[max(start, 0) : start + size]
        block[max(-start, 0) :][: len(part)] = part
        blocks.append(run(module, block, np.int32(len(samples) - start)))
    return np.concatenate(blocks)[:frames]


def normalised(features: np.ndarray) -> np.ndarray:
    """Normalises each bin of [frames, bins] to zero mean and unit variance. With float64 sums, silence gives zeros."""
    centred = features - features.mean(axis=0, dtype=np.float64).astype(np.float32)
    variance = np.einsum("fb,fb->b", centred, centred, dtype=np.float64) / max(len(features) - 1, 1)
    centred /= (np.sqrt(variance) + STD_EPSILON).astype(np.float32)
    return centred


def mel_filters(bins: int, fft: int) -> np.ndarray:
    """Returns the filter bank [bins, fft // 2 + 1]: triangles of equal area, evenly spaced on the mel scale."""
    mels = np.linspace(0, KNEE_MEL + np.log(RATE / 2 / KNEE_HERTZ) / LOG_STEP, bins + 2)
    corners = KNEE_HERTZ * np.where(mels < KNEE_MEL, mels / KNEE_MEL, np.exp(LOG_STEP * (mels - KNEE_MEL)))
    hertz = np.fft.rfftfreq(fft, 1 / RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in triangles], np.float32)
