"""Decodes audio files with libsndfile."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxspec.audio import containers
from jaxspec.audio.extra import import_optional
from jaxspec.audio.limits import check_not_too_long
from jaxspec.errors import PromptError

BLOCK_SAMPLES = 2**16
UNKNOWN_LENGTH = 2**63 - 1  # libsndfile reports this length for a file that states none.


class AudioFile(NamedTuple):
    name: str  # Error messages start with this.
    rate: int
    blocks: Iterator[np.ndarray]  # float32 [samples, channels]


@contextlib.contextmanager
def open_audio(source: Any) -> Iterator[AudioFile]:
    """Opens a path, a file's bytes or a binary file object. A file object is read from its position and left open."""
    is_path = isinstance(source, str | os.PathLike)
    name = f"The audio file {os.fsdecode(source)[:300]!r}" if is_path else "The audio file"
    with _open_path(os.fsdecode(source), name) if is_path else _in_memory(source) as stream:
        if not stream.seek(0, io.SEEK_END):
            raise PromptError(f"{name} is empty. Give a WAV, FLAC, MP3 or OGG file with audio in it.")
        if containers.is_truncated(stream):
            raise _truncation_error(name, "it ends before its audio does")
        length_is_exact = containers.states_its_length(stream)
        soundfile = import_optional("soundfile", "Reading an audio file")

        class Sequential(soundfile.SoundFile):  # type: ignore[name-defined]
            def seekable(self) -> bool:
                return False  # Otherwise soundfile seeks after every read, which disturbs the MP3 and FLAC decoders.

        try:
            file = Sequential(containers.prepare_for_decoding(stream))
        except soundfile.LibsndfileError as error:
            raise PromptError(
                f"{name} is not audio in a readable format ({error.error_string.rstrip('.')}). "
                "Give a complete WAV, FLAC, MP3 or OGG file."
            ) from error
        with file:
            expected = file.frames if length_is_exact and file.frames != UNKNOWN_LENGTH else 0
            check_not_too_long(expected / file.samplerate, name)
            try:
                yield AudioFile(name, file.samplerate, _blocks(file, expected, name))
            except soundfile.LibsndfileError as error:
                raise _truncation_error(name, error.error_string.rstrip(".")) from error


def _open_path(path: str, name: str) -> BinaryIO:
    if re.match(r"[a-zA-Z][\w+.-]+://|data:[\w/+.-]*[;,]", path):
        raise PromptError(f"{name} is a URL, and URLs are not fetched. Download it, and give its path or its bytes.")
    try:
        file = open(os.path.expanduser(path), "rb")  # noqa: SIM115
    except FileNotFoundError:
        raise PromptError(f"{name} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise PromptError(f"{name} cannot be opened ({reason}). Give the path of a readable file.") from error
    if file.seekable():
        return file
    with file:  # A pipe cannot seek, so read it into memory.
        return _in_memory(file)


def _in_memory(source: Any) -> BinaryIO:
    try:
        return io.BytesIO(source.read() if hasattr(source, "read") else source)
    except (OSError, TypeError, ValueError) as error:
        raise PromptError(f'The audio file object did not return bytes ({error}). Open it with mode "rb".') from error


def _blocks(file: Any, expected: int, name: str) -> Iterator[np.ndarray]:
    count = 0
    while len(block := file.read(BLOCK_SAMPLES, dtype="float32", always_2d=True)):
        count += len(block)
        check_not_too_long(count / file.samplerate, name)  # Check as we go, since the header may state no length.
        yield block
    if count < expected:
        raise _truncation_error(name, f"it holds {count} of its {expected} samples")
    if not count:
        raise PromptError(f"{name} is empty: it has a header and no samples. Give a file with audio in it.")


def _truncation_error(name: str, evidence: str) -> PromptError:
    return PromptError(f"{name} is truncated or damaged ({evidence}). Copy or export it again.")
