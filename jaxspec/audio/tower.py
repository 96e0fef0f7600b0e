"""The interface that `AudioEncoder` needs from an audio tower."""

from typing import Protocol

import numpy as np

from jaxspec.audio.features import LogMel
from jaxspec.audio.stages import Stages


class Tower(Protocol):
    log_mel: LogMel
    frames_per_position: int
    chunk_samples: int | None  # A clip is encoded in separate chunks of this length, or in one chunk if it is None.
    max_positions: int | None  # This limits one chunk, for towers whose cost is quadratic in its length.

    def encode(self, features: np.ndarray, run: Stages) -> np.ndarray:
        """Maps one chunk's unnormalised log-mels [frames, bins] to float32 [positions, hidden]."""
