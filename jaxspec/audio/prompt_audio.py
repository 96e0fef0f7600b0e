"""Holds a prompt's audio clips, and tracks the prompt positions that their embeddings take."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.audio.clips import read_clip
from jaxspec.audio.encoder import AudioEncoder
from jaxspec.errors import PromptError
from jaxspec.inputs.chats import AudioPlaceholder
from jaxspec.models.base import Audio


class Clip:
    """One audio clip. A file is read once for validation and again for encoding, so a long batch saves memory."""

    def __init__(self, given: Any):
        samples = read_clip(given)
        self.length, self.digest = len(samples), hashlib.sha256(samples.tobytes()).digest()
        path = Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else None
        self._source = path if path and path.is_file() else samples  # A pipe can be read only once.

    def samples(self) -> np.ndarray:
        if isinstance(self._source, np.ndarray):
            return self._source
        samples = read_clip(self._source)
        if hashlib.sha256(samples.tobytes()).digest() != self.digest:
            raise PromptError(f"{self._source} changed while its request was waiting.")
        return samples


class PromptAudio:
    """The audio of one prompt, shared by the requests for all `n` samples of that prompt.

    `tokens` is the prompt with each audio placeholder repeated once for every frame of its clip. `positions` holds the
    indices of those placeholders.
    """

    def __init__(self, tokens: list[int], clips: Sequence[Any], placeholder: AudioPlaceholder, encoder: AudioEncoder):
        is_placeholder = np.array(tokens) == placeholder.token_id
        if is_placeholder.sum() != len(clips):
            raise PromptError(
                f"The prompt has {is_placeholder.sum()} audio placeholders ({placeholder.tag}, id "
                f"{placeholder.token_id}), but {len(clips)} clips were given. Give a list with one clip for each "
                "placeholder: a file, an array or a tuple (array, rate)."
            )
        self._encoder, self._clips = encoder, [self._read(index, clip, encoder) for index, clip in enumerate(clips)]
        repeats = np.ones(len(tokens), int)
        repeats[is_placeholder] = [encoder.positions(clip.length) for clip in self._clips]
        self.tokens: list[int] = np.repeat(tokens, repeats).tolist()
        self.positions = np.flatnonzero(np.repeat(is_placeholder, repeats))
        self._frames = np.zeros((0, 0), np.float32)  # [len(positions), hidden], once encoded
        self._digests = [clip.digest for clip in self._clips]
        self._clip_starts = (np.cumsum(repeats) - repeats)[is_placeholder]

    def digests(self, start: int, end: int) -> bytes:
        """Returns the hashes of the clips that begin in this range of positions.

        The prefix cache needs them, because the placeholder tokens are the same for every clip.
        """
        return b"".join(self._digests[slice(*np.searchsorted(self._clip_starts, [start, end]))])

    def needs_encoding(self, start: int) -> bool:
        """Returns whether a prefill from `start` needs the clips encoded first. A cached prefix may cover them all."""
        return bool(self._clips) and start <= self.positions[-1]

    def encode(self) -> float:
        """Encodes the clips and drops their samples. Returns the seconds that this took, without compilation."""
        began = self._encoder.clock()
        self._frames, self._clips = np.concatenate([self._encoder(clip.samples()) for clip in self._clips]), []
        return self._encoder.clock() - began

    def window(self, start: int, width: int) -> Audio | None:
        """Returns the audio embeddings for `width` positions from `start`, or None if the clips were not encoded."""
        if self._clips:
            return None
        first, last = np.searchsorted(self.positions, [start, start + width])
        frames, is_frame = np.zeros((1, width, self._frames.shape[1]), np.float32), np.zeros((1, width), bool)
        columns = self.positions[first:last] - start
        frames[0, columns], is_frame[0, columns] = self._frames[first:last], True
        return Audio._make([frames, is_frame])

    @staticmethod
    def _read(index: int, given: Any, encoder: AudioEncoder) -> Clip:
        try:
            clip = Clip(given)
            encoder.check(clip.length)
        except PromptError as error:
            raise PromptError(f"Clip {index}: {error}") from None
        return clip
