"""Decodes an audio file with FFmpeg, through PyAV, and refuses one in which FFmpeg finds damage."""

import io
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxspec.audio.extra import import_optional
from jaxspec.audio.ffmpeg_log import FFmpegLog
from jaxspec.audio.limits import check_not_too_long
from jaxspec.errors import PromptError

BLOCK_SAMPLES = 2**16
USUAL_FORMATS = "WAV, FLAC, MP3, OGG, M4A or WebM"
# Only these demuxers may run, because others, such as those for playlists, open the files and addresses that they find.
DEMUXERS = (
    "aac", "ac3", "aiff", "amr", "ape", "asf", "au", "avi", "avr", "caf", "eac3", "flac", "flv", "iff", "ircam",
    "matroska", "mov", "mp3", "mpeg", "mpegts", "nistsphere", "ogg", "pvf", "voc", "w64", "wav", "wv", "wve",
)  # fmt: skip
OPEN_OPTIONS = {"format_whitelist": ",".join(DEMUXERS), "protocol_whitelist": "none"}
# These formats' headers count the samples. The duration of any other may include gaps, or the encoder's delay.
COUNTED_FORMATS = ("aiff", "flac", "mp3")
MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
SIZE_BYTE_ORDERS: dict[bytes, Any] = {b"RIFF": "little", b"RIFX": "big", b"FORM": "big"}
MIN_DUMMY_SIZE = 0x7F000000  # A program that writes WAV or AIFF to a pipe claims a size of 0, or of at least this.


class Block(NamedTuple):
    samples: np.ndarray  # float [samples, channels]
    rate: float  # This may change within a clip, where files were joined end to end.


def decode(file: BinaryIO, name: str) -> Iterator[Block]:
    """Yields the file's main audio stream, one block at a time. Error messages start with `name`."""
    av = import_optional("av", "Reading an audio file")
    log = FFmpegLog(av)
    blocks = _Decoder(av, file, name, log).blocks()
    while True:
        with log.collecting():  # Other threads can decode between two blocks.
            block = next(blocks, None)
        if block is None:
            return
        yield block


class _Decoder:
    def __init__(self, av: Any, file: BinaryIO, name: str, log: FFmpegLog):
        self._av, self._file, self._name, self._log = av, file, name, log
        self._errors = (av.FFmpegError, OSError, ValueError)  # A bad offset in a header makes the file's seek raise.
        # FFmpeg reports a WAV file that was written to a pipe just as it does a truncated one. The size that the file
        # claims tells them apart.
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        self._magic = file.read(4)
        byte_order = SIZE_BYTE_ORDERS.get(self._magic)
        claimed_size = byte_order and 8 + int.from_bytes(file.read(4), byte_order)
        self._has_dummy_size = claimed_size is not None and claimed_size > max(size, MIN_DUMMY_SIZE)
        self._is_known_complete = self._has_dummy_size or (claimed_size is not None and claimed_size <= size)

    def blocks(self) -> Iterator[Block]:
        with self._open() as container:
            stream = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise PromptError(f"{self._name} has no audio that FFmpeg can decode. Give a file with audio in it.")
            stated_seconds, seconds = self._stated_seconds(container, stream), 0.0
            check_not_too_long(stated_seconds, self._name)
            try:
                for block in self._as_blocks(self._frames(container, stream)):
                    seconds += len(block.samples) / block.rate
                    check_not_too_long(seconds, self._name)  # The header may state no length, or a wrong one.
                    self._check_log()
                    yield block
            except self._errors as error:
                if isinstance(error, PromptError):
                    raise
                raise self._damage(_reason(error)) from error
            self._check_log()
            is_short = container.format.name in COUNTED_FORMATS and seconds < stated_seconds - 0.001
            if is_short and not self._is_known_complete:
                raise self._damage(f"it holds {seconds:.3f} of its {stated_seconds:.3f} seconds")
        if not seconds:
            raise PromptError(f"{self._name} is empty: it has a header and no samples. Give a file with audio in it.")

    def _open(self) -> Any:
        self._file.seek(0)
        try:
            return self._av.open(self._file, "r", container_options=OPEN_OPTIONS, metadata_errors="replace")
        except self._errors as error:
            is_other_format = self._log.mentions("not on whitelist")
            reason = "it is a playlist, or of another kind that is not read" if is_other_format else _reason(error)
            raise PromptError(
                f"{self._name} is not audio in a readable format, or is truncated ({reason}). "
                f"Give a complete {USUAL_FORMATS} file."
            ) from error

    def _stated_seconds(self, container: Any, stream: Any) -> float:
        """Returns the length that the file states, or 0 if FFmpeg could only estimate it."""
        if self._has_dummy_size or self._log.mentions("Estimating duration"):
            return 0.0
        if stream.duration is None:
            return (container.duration or 0) / self._av.time_base
        return float(stream.duration * stream.time_base)

    def _frames(self, container: Any, stream: Any) -> Iterator[Any]:
        """Yields the decoded frames.

        An MP3 has no container, so the decoder also gets, and rejects, whatever lies between or after its frames. That
        is damage only if it is not a tag, and more audio follows it.
        """
        is_mp3, in_tag, rejected = container.format.name == "mp3", False, None
        codec = self._codec(stream)
        for packet in container.demux(stream):
            if packet.is_corrupt and not self._is_known_complete:
                raise self._damage("a packet is incomplete")
            in_tag = is_mp3 and (in_tag or bytes(packet).lstrip(b"\0").startswith(MP3_TAGS))
            try:
                frames = codec.decode(packet)
            except self._av.FFmpegError as error:
                if not is_mp3:
                    raise
                rejected = rejected if in_tag else error
                continue
            if frames:
                if rejected:
                    raise rejected
                in_tag = False
            yield from frames

    def _codec(self, stream: Any) -> Any:
        """Returns the stream's decoder. For a big-endian WAV, FFmpeg picks a little-endian one, which gives noise."""
        chosen = stream.codec_context
        if self._magic != b"RIFX" or not chosen.name.endswith("le"):
            return chosen
        codec = self._av.CodecContext.create(chosen.name.removesuffix("le") + "be", "r")
        codec.sample_rate, codec.layout = chosen.sample_rate, chosen.layout
        return codec

    def _as_blocks(self, frames: Iterator[Any]) -> Iterator[Block]:
        """Converts the frames to float32 and gathers them into blocks. Their rate and channels stay as they are."""
        runs = itertools.groupby(frames, lambda frame: (frame.rate, frame.layout.name, frame.format.name))
        for (rate, _, _), run in runs:
            converter = self._av.AudioResampler("flt", frame_size=BLOCK_SAMPLES)
            for frame in itertools.chain(run, [None]):  # None flushes the converter.
                for block in converter.resample(frame):
                    yield Block(block.to_ndarray().reshape(block.samples, -1), rate)

    def _check_log(self) -> None:
        """Raises if the Matroska or Ogg demuxer skipped damaged data, which they only log."""
        for level, source, message in self._log.entries:
            if level <= self._av.logging.ERROR and (source == "matroska,webm" or message.startswith("CRC mismatch")):
                raise self._damage(message.strip().rstrip(".!"))
        self._log.entries.clear()

    def _damage(self, evidence: str) -> PromptError:
        return PromptError(f"{self._name} is truncated or damaged ({evidence}). Copy or export it again.")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
