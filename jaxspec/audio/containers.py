"""Reads an audio file's length from its container, because libsndfile accepts most truncated files without an error."""

import io
import struct
from typing import BinaryIO, NamedTuple

# This maps a file's magic bytes to the byte order of its chunk sizes and the id of the chunk that holds the samples.
CHUNKED_FORMATS = {b"RIFF": ("<", b"data"), b"RIFX": (">", b"data"), b"RF64": ("<", b"data"), b"FORM": (">", b"SSND")}
# A writer that cannot seek back leaves a dummy chunk size: either 0, or this value (about 2 GiB) or more.
MIN_DUMMY_SIZE = 0x7F000000
OGG_HEADER_BYTES, OGG_MAX_PAGE_BYTES, OGG_LAST_PAGE_FLAG = 27, 65307, 4
MPEG_LAYER_III = 1
# These sizes in bytes are indexed by the header's version bits (MPEG 1, 2 and 2.5), then by its sampling rate index.
SMALLEST_MP3_FRAMES = {3: (104, 96, 144), 2: (26, 24, 36), 0: (52, 48, 72)}


class SampleChunk(NamedTuple):
    start: int
    size: int | None  # This is None if the writer did not know the size.


def is_truncated(stream: BinaryIO) -> bool:
    size = stream.seek(0, io.SEEK_END)
    if _read(stream, 0, 4) == b"OggS":
        return not _has_last_ogg_page(_read(stream, max(0, size - 2 * OGG_MAX_PAGE_BYTES), size))
    chunk = _sample_chunk(stream)
    return chunk is not None and chunk.start + (chunk.size or 0) > size


def states_its_length(stream: BinaryIO) -> bool:
    """Returns False for an MP3 with no Xing header, whose length the decoder only estimates."""
    start = _first_mpeg_frame(stream)
    return start is None or any(mark in _read(stream, start, 48) for mark in (b"Xing", b"Info"))


def prepare_for_decoding(stream: BinaryIO) -> BinaryIO:
    """Returns the stream at its start, or a patched copy if libsndfile would expect too few samples and stop early."""
    chunk, first_frame = _sample_chunk(stream), _first_mpeg_frame(stream)
    if chunk is not None and chunk.size == 0:
        return io.BytesIO(_read(stream, 0, chunk.start - 4) + b"\xff" * 4 + _read(stream, chunk.start))
    if first_frame is not None and not states_its_length(stream):
        # The decoder estimates the length from the first frame's size, so prepend the smallest possible frame.
        frames = _read(stream, first_frame)
        return io.BytesIO(_smallest_mp3_frame(frames[:4]) + frames)
    stream.seek(0)
    return stream


def _first_mpeg_frame(stream: BinaryIO) -> int | None:
    head, start = _read(stream, 0, 10), 0
    if head.startswith(b"ID3"):  # Skip the ID3 tag. Its size is stored in four bytes of seven bits each.
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    header = _read(stream, start, 4)
    return start if len(header) == 4 and header >= b"\xff\xe0" else None


def _smallest_mp3_frame(header: bytes) -> bytes:
    """Returns a silent frame at the lowest bit rate, with the version, sampling rate and channels of `header`.

    Returns no bytes if `header` is not a valid Layer III header.
    """
    version, layer, rate_index = header[1] >> 3 & 3, header[1] >> 1 & 3, header[2] >> 2 & 3
    if layer != MPEG_LAYER_III or version not in SMALLEST_MP3_FRAMES or rate_index == 3:
        return b""
    no_checksum, lowest_bit_rate = 0x01, 0x10
    silent = bytes([header[0], header[1] | no_checksum, lowest_bit_rate | rate_index << 2, header[3]])
    return silent.ljust(SMALLEST_MP3_FRAMES[version][rate_index], b"\0")


def _sample_chunk(stream: BinaryIO) -> SampleChunk | None:
    if (magic := _read(stream, 0, 4)) not in CHUNKED_FORMATS:
        return None
    (order, wanted), start, ds64_size = CHUNKED_FORMATS[magic], 12, None
    while len(header := _read(stream, start, 8)) == 8 and header[:4].isascii() and header[0]:
        name, size = struct.unpack(order + "4sI", header)
        start += 8
        if name == b"ds64":
            ds64_size = int.from_bytes(_read(stream, start + 8, 8), "little")
        if name == wanted:
            return SampleChunk(start, size if size < MIN_DUMMY_SIZE else ds64_size or None)
        start += size + size % 2
    return None


def _has_last_ogg_page(tail: bytes) -> bool:
    start = len(tail)
    while (start := tail.rfind(b"OggS\0", 0, start)) >= 0:  # This page marker may also occur by chance inside a page.
        table = start + OGG_HEADER_BYTES
        if table <= len(tail):
            segments = tail[table - 1]
            if table + segments + sum(tail[table : table + segments]) <= len(tail):
                return bool(tail[start + 5] & OGG_LAST_PAGE_FLAG)
    return False


def _read(stream: BinaryIO, start: int, count: int = -1) -> bytes:
    stream.seek(start)
    return stream.read(count)
