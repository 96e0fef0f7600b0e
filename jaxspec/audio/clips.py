"""Converts audio, in any accepted form, to mono float32 samples at 16 kHz."""

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.audio.decoder import BLOCK_SAMPLES, Block, decode
from jaxspec.audio.extra import import_optional
from jaxspec.audio.files import open_audio
from jaxspec.audio.limits import RATE, check_not_too_long, check_not_too_short
from jaxspec.errors import PromptError

LOWEST_RATE, HIGHEST_RATE = 1000, 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 100  # This is far above clipped audio, and far below int16 samples cast to float without scaling.
ACCEPTED_FORMS = (
    "Give a path, the bytes of a file, a binary file object, an array of 16 kHz samples, an (array, rate) pair, "
    'or a dict with "array" and "sampling_rate".'
)


def read_clip(audio: Any) -> np.ndarray:
    """Returns the audio as mono float32 [samples] at 16 kHz. `ACCEPTED_FORMS` lists what `audio` may be."""
    if isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "read"):
        with open_audio(audio) as (file, name):
            return _to_mono_16khz(decode(file, name), name)
    samples, rate = _samples_and_rate(audio)
    name = "The audio array"
    samples, rate = _as_channels_last(samples), _checked_rate(rate, name)
    check_not_too_long(len(samples) / rate, name)
    return _to_mono_16khz((Block(block, rate) for block in _float_blocks(samples)), name)


def _samples_and_rate(audio: Any) -> tuple[Any, Any]:
    if isinstance(audio, Mapping):
        if missing := [key for key in ("array", "sampling_rate") if key not in audio]:
            raise PromptError(f'The audio dict has no "{missing[0]}". {ACCEPTED_FORMS}')
        return audio["array"], audio["sampling_rate"]
    is_pair = isinstance(audio, tuple | list) and len(audio) == 2 and not hasattr(audio[1], "__len__")
    return (audio[0], audio[1]) if is_pair else (audio, RATE)


def _checked_rate(rate: Any, name: str) -> float:
    if not isinstance(rate, numbers.Real) or not LOWEST_RATE <= float(rate) <= HIGHEST_RATE:
        raise PromptError(
            f"{name} has a sampling rate of {rate!r}. Give samples per second, from {LOWEST_RATE} to {HIGHEST_RATE}."
        )
    return float(rate)


def _as_channels_last(samples: Any) -> np.ndarray:
    """Checks the array and returns it as [samples, channels]. The shorter axis is taken to be the channels."""
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PromptError(f"The audio is not an array of samples ({error}). {ACCEPTED_FORMS}") from error
    if array.ndim == 0:
        raise PromptError(f"Audio cannot be of type {type(samples).__name__}. {ACCEPTED_FORMS}")
    if array.dtype.kind not in "iu" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise PromptError(f"Audio samples must be integers or floats, not {array.dtype}. {ACCEPTED_FORMS}")
    if array.size == 0:
        raise PromptError("The audio array is empty. Give an array with samples in it.")
    if array.ndim == 1:
        return array[:, None]
    if array.ndim > 2 or min(array.shape) > MAX_CHANNELS:
        raise PromptError(
            f"The audio array has shape {list(array.shape)}. Give one clip as [samples], [samples, channels] or "
            f"[channels, samples], with at most {MAX_CHANNELS} channels."
        )
    return array.T if array.shape[0] < array.shape[1] else array


def _float_blocks(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Yields float blocks [samples, channels]. Integers are scaled so that their type's range becomes -1 to 1."""
    zero, scale = 0.0, 1.0
    if samples.dtype.kind in "iu":
        scale = 2.0 ** (8 * samples.itemsize - 1)
        zero = scale if samples.dtype.kind == "u" else 0.0
        # NumPy makes int64 from Python integers. Scaling 16-bit or 32-bit values as int64 would give silence.
        if samples.itemsize == 8 and 0 < max(int(samples.max()), -int(samples.min())) <= 2**32:
            raise PromptError(
                f"The audio array is {samples.dtype}, but its values are those of a narrower type. "
                "Cast it to that type, such as int16, or scale it to floats from -1 to 1."
            )
    for start in range(0, len(samples), BLOCK_SAMPLES):
        yield (samples[start : start + BLOCK_SAMPLES].astype(np.float64) - zero) / scale


def _to_mono_16khz(blocks: Iterable[Block], name: str) -> np.ndarray:
    """Mixes down and resamples one block at a time, so that only the 16 kHz mono result is held in full."""
    parts: list[np.ndarray] = []
    for rate, run in itertools.groupby(blocks, lambda block: block.rate):
        mono = (_mono(block.samples, name) for block in run)
        parts += mono if rate == RATE else _resampled(mono, _checked_rate(rate, name))
    check_not_too_short(sum(map(len, parts)), name)
    return np.concatenate(parts)


def _mono(block: np.ndarray, name: str) -> np.ndarray:
    peak = np.abs(block).max()
    if not np.isfinite(peak):
        raise PromptError(f"{name} has NaN or infinite samples. Remove them, or replace them with zeros.")
    if peak > MAX_AMPLITUDE:
        raise PromptError(f"{name} has float samples as large as {peak:g}. Scale them to lie from -1 to 1.")
    return block.mean(axis=1).astype(np.float32, copy=False)


def _resampled(blocks: Iterable[np.ndarray], rate: float) -> Iterator[np.ndarray]:
    stream = import_optional("soxr", f"Resampling from {rate:g} Hz").ResampleStream(rate, RATE, 1, dtype="float32")
    for block in blocks:
        yield stream.resample_chunk(block)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
