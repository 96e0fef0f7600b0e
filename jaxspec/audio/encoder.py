"""Turns a clip into one embedding for each of its positions in a prompt."""

import itertools
import time

import numpy as np

from jaxspec.audio.features import log_mel
from jaxspec.audio.limits import RATE, check_not_too_long, check_not_too_short
from jaxspec.audio.stages import Stages
from jaxspec.audio.tower import Tower
from jaxspec.errors import PromptError
from jaxspec.utils.jax_settings import default_jax_settings

MIN_CHUNK_FRAMES = 2  # Normalising the features needs a variance, and so at least two frames.


class AudioEncoder:
    def __init__(self, tower: Tower):
        self._tower, self._run, self._hop = tower, Stages(), tower.log_mel.config.hop

    def clock(self) -> float:
        """Returns the seconds on a clock that stops while the encoder compiles."""
        return time.perf_counter() - self._run.compile_seconds

    def positions(self, sample_count: int) -> int:
        """Returns the number of prompt positions that a clip of this length takes."""
        return sum(self._chunk_positions(sample_count))

    def check(self, sample_count: int) -> None:
        """Raises PromptError if the tower cannot encode a clip of this length."""
        check_not_too_short(sample_count, "The audio", self._hop)
        check_not_too_long(sample_count / RATE, "The audio")
        max_positions = self._tower.max_positions
        if max_positions is not None and max(self._chunk_positions(sample_count)) > max_positions:
            limit = max_positions * self._tower.frames_per_position * self._hop / RATE
            raise PromptError(
                f"The audio lasts {sample_count / RATE:g} s, past the limit of {limit:g} s for this encoder, which "
                "attends over all of it at once. Cut it into shorter clips, or set encoder_chunk_size_seconds to 30 "
                "in the model's config.json."
            )

    @default_jax_settings()
    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Encodes mono 16 kHz [samples], as `read_clip` returns them, to float32 [positions, hidden]."""
        self.check(len(samples))
        features = (log_mel(self._tower.log_mel, samples[chunk], self._run) for chunk in self._chunks(len(samples)))
        return np.concatenate([self._tower.encode(chunk, self._run) for chunk in features])

    def _chunks(self, sample_count: int) -> list[slice]:
        """Returns the chunks that are encoded separately. A tail that is too short is merged into the last chunk."""
        min_samples = MIN_CHUNK_FRAMES * self._hop
        step = max(self._tower.chunk_samples or sample_count, min_samples)
        bounds = [0, *range(step, sample_count - min_samples + 1, step), sample_count]
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]

    def _chunk_positions(self, sample_count: int) -> list[int]:
        frames = [(chunk.stop - chunk.start) // self._hop for chunk in self._chunks(sample_count)]
        return [-(-count // self._tower.frames_per_position) for count in frames]
