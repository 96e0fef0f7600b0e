"""What `AudioEncoder` needs of an audio tower."""

from typing import Protocol

import numpy as np

from jaxspec.audio.features import LogMel
from jaxspec.audio.stages import Stages


class Tower(Protocol):
    log_mel: LogMel
    frames_per_position: int
    chunk_samples: int | None  # The length of the pieces that are encoded apart. None leaves a clip whole.
    max_positions: int | None  # Of one piece, where the cost grows with the square of its length.

    def encode(self, features: np.ndarray, run: Stages) -> np.ndarray:
        """One piece's log-mels [frames, bins], not normalised, to float32 [positions, hidden]."""
