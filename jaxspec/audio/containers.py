"""What a file's container says of its length. libsndfile reads most truncated files without complaint."""

import io
import struct
from typing import BinaryIO, NamedTuple

# By a file's first bytes: the byte order of its chunk sizes, and the chunk that holds the samples.
CHUNKED = {b"RIFF": ("<", b"data"), b"RIFX": (">", b"data"), b"RF64": ("<", b"data"), b"FORM": (">", b"SSND")}
PLACEHOLDER_SIZE = 0x7F000000  # A writer that cannot seek back leaves a size of 0, or one from about 2 GiB up.
OGG_HEADER_BYTES, OGG_MAX_PAGE_BYTES, OGG_LAST_PAGE_FLAG = 27, 65307, 4
MPEG_LAYER_III = 1
# In bytes, by a frame header's version (MPEG 1, 2 and 2.5) and then its index of the sampling rate.
SMALLEST_MP3_FRAMES = {3: (104, 96, 144), 2: (26, 24, 36), 0: (52, 48, 72)}


class SampleChunk(NamedTuple):
    start: int
    size: int | None  # None if the writer did not know it.


def is_cut_short(stream: BinaryIO) -> bool:
    size = stream.seek(0, io.SEEK_END)
    if _read(stream, 0, 4) == b"OggS":
        return not _has_last_ogg_page(_read(stream, max(0, size - 2 * OGG_MAX_PAGE_BYTES), size))
    chunk = _sample_chunk(stream)
    return chunk is not None and chunk.start + (chunk.size or 0) > size


def states_its_length(stream: BinaryIO) -> bool:
    """False for an MP3 with no Xing header, whose length the decoder only estimates."""
    start = _first_mpeg_frame(stream)
    return start is None or any(mark in _read(stream, start, 48) for mark in (b"Xing", b"Info"))


def for_decoding(stream: BinaryIO) -> BinaryIO:
    """The stream from its start. libsndfile stops at the length that it expects, so that must not be too short."""
    chunk, first_frame = _sample_chunk(stream), _first_mpeg_frame(stream)
    if chunk is not None and chunk.size == 0:
        return io.BytesIO(_read(stream, 0, chunk.start - 4) + b"\xff" * 4 + _read(stream, chunk.start))
    if first_frame is not None and not states_its_length(stream):
        # The estimate takes every frame to be as large as the first.
        frames = _read(stream, first_frame)
        return io.BytesIO(_smallest_mp3_frame(frames[:4]) + frames)
    stream.seek(0)
    return stream


def _first_mpeg_frame(stream: BinaryIO) -> int | None:
    head, start = _read(stream, 0, 10), 0
    if head.startswith(b"ID3"):  # A tag, with its size in seven bits a byte.
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    header = _read(stream, start, 4)
    return start if len(header) == 4 and header >= b"\xff\xe0" else None


def _smallest_mp3_frame(header: bytes) -> bytes:
    """Silence at the lowest bit rate, in the header's version, sampling rate and channels. Nothing for other layers."""
    version, layer, rate_index = header[1] >> 3 & 3, header[1] >> 1 & 3, header[2] >> 2 & 3
    if layer != MPEG_LAYER_III or version not in SMALLEST_MP3_FRAMES or rate_index == 3:
        return b""
    no_checksum, lowest_bit_rate = 0x01, 0x10
    silent = bytes([header[0], header[1] | no_checksum, lowest_bit_rate | rate_index << 2, header[3]])
    return silent.ljust(SMALLEST_MP3_FRAMES[version][rate_index], b"\0")


def _sample_chunk(stream: BinaryIO) -> SampleChunk | None:
    if (magic := _read(stream, 0, 4)) not in CHUNKED:
        return None
    (order, wanted), start, wide_size = CHUNKED[magic], 12, None
    while len(header := _read(stream, start, 8)) == 8 and header[:4].isascii() and header[0]:
        name, size = struct.unpack(order + "4sI", header)
        start += 8
        if name == b"ds64":
            wide_size = int.from_bytes(_read(stream, start + 8, 8), "little")
        if name == wanted:
            return SampleChunk(start, size if size < PLACEHOLDER_SIZE else wide_size or None)
        start += size + size % 2
    return None


def _has_last_ogg_page(tail: bytes) -> bool:
    start = len(tail)
    while (start := tail.rfind(b"OggS\0", 0, start)) >= 0:  # The mark may also occur by chance inside a page.
        table = start + OGG_HEADER_BYTES
        if table <= len(tail):
            segments = tail[table - 1]
            if table + segments + sum(tail[table : table + segments]) <= len(tail):
                return bool(tail[start + 5] & OGG_LAST_PAGE_FLAG)
    return False


def _read(stream: BinaryIO, start: int, count: int = -1) -> bytes:
    stream.seek(start)
    return stream.read(count)
