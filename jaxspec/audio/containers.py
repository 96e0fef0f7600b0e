"""What a file's container says of its length. libsndfile reads most truncated files without complaint."""

import io
import struct
from typing import BinaryIO, NamedTuple

# By a file's first bytes: the byte order of its chunk sizes, and the chunk that holds the samples.
CHUNKED = {b"RIFF": ("<", b"data"), b"RIFX": (">", b"data"), b"RF64": ("<", b"data"), b"FORM": (">", b"SSND")}
PLACEHOLDER_SIZE = 0x7F000000  # A writer that cannot seek back leaves a size of 0, or one from about 2 GiB up.
OGG_HEADER_BYTES, OGG_MAX_PAGE_BYTES, OGG_LAST_PAGE_FLAG = 27, 65307, 4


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
    head, start = _read(stream, 0, 10), 0
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    frame = _read(stream, start, 48)
    is_mp3 = frame[:1] == b"\xff" or (start > 0 and not frame.startswith(b"fLaC"))
    return not is_mp3 or b"Xing" in frame or b"Info" in frame


def for_decoding(stream: BinaryIO) -> BinaryIO:
    """The stream from its start. libsndfile takes a size of 0 at its word, so that becomes the other placeholder."""
    chunk = _sample_chunk(stream)
    if chunk is not None and chunk.size == 0:
        stream.seek(0)
        stream = io.BytesIO(stream.read())
        stream.seek(chunk.start - 4)
        stream.write(b"\xff" * 4)
    stream.seek(0)
    return stream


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


def _read(stream: BinaryIO, start: int, count: int) -> bytes:
    stream.seek(start)
    return stream.read(count)
