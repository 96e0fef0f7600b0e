"""Turns a clip into one embedding for each of its positions in a prompt."""

import itertools
import time

import jax
import numpy as np

from jaxspec.audio.features import log_mel
from jaxspec.audio.limits import RATE, check_not_too_long, check_not_too_short
from jaxspec.audio.stages import Stages
from jaxspec.audio.tower import Tower
from jaxspec.errors import PromptError

MIN_PIECE_FRAMES = 2  # Fewer have no variance to be normalised by.


class AudioEncoder:
    def __init__(self, tower: Tower):
        self._tower, self._run, self._hop = tower, Stages(), tower.log_mel.config.hop

    def clock(self) -> float:
        """Seconds, on a clock that stands still while the encoder compiles."""
        return time.perf_counter() - self._run.compile_seconds

    def positions(self, sample_count: int) -> int:
        return sum(self._piece_positions(sample_count))

    def check(self, sample_count: int) -> None:
        """Raises for a length that the tower cannot encode."""
        check_not_too_short(sample_count, "The audio", self._hop)
        check_not_too_long(sample_count / RATE, "The audio")
        most = self._tower.max_positions
        if most is not None and max(self._piece_positions(sample_count)) > most:
            limit = most * self._tower.frames_per_position * self._hop / RATE
            raise PromptError(
                f"The audio lasts {sample_count / RATE:g} s, past the limit of {limit:g} s for this encoder, which "
                "attends over all of it at once. Cut it into shorter clips, or set encoder_chunk_size_seconds to 30 "
                "in the model's config.json."
            )

    @jax.enable_x64(False)  # The kernels take 32-bit arrays, whatever the user's own code has switched on.
    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Mono 16 kHz [samples], as `read_clip` gives them, to float32 [positions, hidden]."""
        self.check(len(samples))
        features = (log_mel(self._tower.log_mel, samples[piece], self._run) for piece in self._pieces(len(samples)))
        return np.concatenate([self._tower.encode(piece, self._run) for piece in features])

    def _pieces(self, sample_count: int) -> list[slice]:
        """A tail that is too short to stand alone joins the piece before it."""
        least = MIN_PIECE_FRAMES * self._hop
        step = max(self._tower.chunk_samples or sample_count, least)
        bounds = [0, *range(step, sample_count - least + 1, step), sample_count]
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]

    def _piece_positions(self, sample_count: int) -> list[int]:
        frames = [(piece.stop - piece.start) // self._hop for piece in self._pieces(sample_count)]
        return [-(-count // self._tower.frames_per_position) for count in frames]
