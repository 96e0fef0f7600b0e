"""Opens an audio file that is given as a path, bytes or a file object."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxspec.audio.decoder import USUAL_FORMATS
from jaxspec.errors import PromptError


@contextlib.contextmanager
def open_audio(source: Any) -> Iterator[tuple[BinaryIO, str]]:
    """Gives a seekable file, and its name for error messages. A file object is read from its position and left open."""
    is_path = isinstance(source, str | os.PathLike)
    name = f"The audio file {os.fsdecode(source)[:300]!r}" if is_path else "The audio file"
    with _open_path(os.fsdecode(source), name) if is_path else _in_memory(source) as file:
        if not file.seek(0, io.SEEK_END):
            raise PromptError(f"{name} is empty. Give a {USUAL_FORMATS} file with audio in it.")
        yield _without_stray_tag(file), name


def _without_stray_tag(file: BinaryIO) -> BinaryIO:
    """Drops an ID3 tag that a tag editor has put before a WAV or FLAC file, where FFmpeg does not expect one."""
    file.seek(0)
    if (header := file.read(10)).startswith(b"ID3"):
        start = file.seek(sum(byte << shift for byte, shift in zip(header[6:], (21, 14, 7, 0), strict=False)) + 10)
        if file.read(4) in (b"RIFF", b"fLaC"):
            file.seek(start)
            return _in_memory(file)
    return file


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
