"""Finds data files and reads their values one at a time. A file holds JSON, a table or plain text."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxspec.errors import PromptError
from jaxspec.inputs import tables

PIECE = 2**13  # Files are read this many characters at a time. In a text to train on, each piece is one record.
MAX_RECORD_CHARACTERS = 2**26
TEXT_SUFFIXES = (".txt", ".md", ".text", ".rst")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")
UNSUPPORTED_SUFFIXES = (".arrow", ".gz", ".zst", ".zip", ".bz2", ".xz")
STRAY_TEXT = re.compile(r'[ \t]*[^\s\ufeff{["]')  # This follows a JSON value on its line, and starts no record.
FORMATS = "JSON Lines, JSON, CSV, Parquet or plain text"


def are_paths(given: Any) -> bool:
    """Returns whether `given` is a list of paths, rather than a list of records.

    It is if every item exists, or if any item looks like a data file. A mistyped path in such a list is then reported
    as missing, and not taken for a prompt.
    """

    def looks_like_path(one: Any) -> bool:
        has_suffix = isinstance(one, str) and one.lower().endswith(SUFFIXES) and " " not in one
        return has_suffix or isinstance(one, os.PathLike)

    if not isinstance(given, list | tuple) or not all(isinstance(one, str | os.PathLike) for one in given):
        return False
    return any(map(looks_like_path, given)) or all(os.path.exists(os.path.expanduser(one)) for one in given)


def find(given: str | os.PathLike, excluded_folder: Path | None) -> list[Path]:
    """Returns the file `given`, or the data files in that folder except hidden ones and those in `excluded_folder`."""
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path):
        visible = (one for one in path.rglob("*") if not any(part[0] == "." for part in one.relative_to(path).parts))
        found = sorted(one for one in visible if one.is_file() and excluded_folder not in one.resolve().parents)
        if unsupported := [one for one in found if one.suffix.lower() in UNSUPPORTED_SUFFIXES]:
            raise PromptError(f"{unsupported[0]} cannot be read. Give only {FORMATS}, uncompressed.")
        if files := [one for one in found if one.suffix.lower() in SUFFIXES]:
            return files
        raise PromptError(f"The data folder {given} holds no .jsonl, .json, .csv, .parquet or .txt file.")
    if not os.path.isfile(path):
        raise PromptError(
            f"The data file {given} {'is not a regular file' if os.path.exists(path) else 'does not exist'}."
        )
    return [path]


def digest(paths: list[Path]) -> str:
    """Returns a hash of the files' bytes."""
    combined = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()


def read(path: Path, lines_are_prompts: bool) -> Iterator[tuple[str, Any]]:
    """Yields each value in the file, after its place: the line on which it begins, or its row in a Parquet file.

    A malformed line of JSON Lines or of a table gives a `PromptError` as its value, since the next can still be read.
    """
    is_parquet = path.suffix.lower() == ".parquet"
    try:
        for number, value in tables.parquet_rows(path) if is_parquet else _read_text(path, lines_are_prompts):
            yield f"{'Row' if is_parquet else 'Line'} {number} of {path}", value
    except (OSError, UnicodeError) as error:
        raise PromptError(f"{path} cannot be read: {error}") from error


def _read_text(path: Path, lines_are_prompts: bool) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as raw:
        start = raw.read(1024)
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in start and not is_utf16:
        raise PromptError(f"{path} is not a text file. Give {FORMATS}, uncompressed and with its usual suffix.")
    # surrogateescape keeps invalid UTF-8, so that a later error can name the record that holds it.
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as file:
        suffix, opens_as_json = path.suffix.lower(), file.read(256).lstrip().startswith(("{", "["))
        file.seek(0)
        if suffix in CSV_SUFFIXES:
            yield from tables.csv_rows(_lines(file, path), path, MAX_RECORD_CHARACTERS)
        elif suffix in JSON_SUFFIXES or (opens_as_json and suffix not in TEXT_SUFFIXES):
            yield from _json_values(file, path)
        elif lines_are_prompts:
            yield from (
                (number, line.rstrip("\n")) for number, line in enumerate(_lines(file, path), 1) if line.strip()
            )
        else:
            yield from _text_pieces(file)


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise PromptError(f"Line {number} of {path} has over {MAX_RECORD_CHARACTERS:,} characters. Shorten it.")
        yield line.removeprefix("\ufeff")  # Concatenated files have byte order marks in the middle too.


def _text_pieces(file: TextIO) -> Iterator[tuple[int, Any]]:
    line = 1
    while piece := file.read(PIECE) + file.readline(PIECE):
        if bad := re.search("[\udc80-\udcff]", piece):
            yield line + piece.count("\n", 0, bad.start()), {"text": piece}
        elif piece.strip():
            yield line, {"text": piece}
        line += piece.count("\n")


def _json_values(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each value with its line number, from JSON Lines or one JSON array, without loading the whole file."""
    start = file.read(PIECE)
    # In JSON Lines, a line may itself be an array (of messages or token ids), so a leading "[" starts an array of
    # records only in other files.
    has_lines = path.suffix.lower() in (".jsonl", ".ndjson")
    in_array = not has_lines and start.lstrip().startswith("[")
    # Concatenated files have byte order marks in the middle too.
    separator = re.compile(r"[\s\ufeff,]*" if in_array else r"[\s\ufeff]*")
    text, at, decoder = start, start.index("[") + 1 if in_array else 0, json.JSONDecoder()
    line = 1 + text.count("\n", 0, at)
    while True:
        begins = separator.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, begins), begins
        if in_array and text.startswith("]", at):
            at, in_array = at + 1, False
            continue
        try:
            value, end = decoder.raw_decode(text, at)
            if has_lines and STRAY_TEXT.match(text, end):
                raise json.JSONDecodeError("Extra data", text, end)
        except (ValueError, RecursionError) as error:
            # No JSON token spans lines, so reading more text can fix an error only if it is on the buffer's last line.
            may_be_incomplete = "\n" not in text[getattr(error, "pos", at) :] and len(text) - at < MAX_RECORD_CHARACTERS
            if may_be_incomplete and (more := file.read(max(PIECE, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            reason = getattr(error, "msg", error) if at < len(text) else "the array is never closed"
            hint = "" if path.suffix.lower() in JSON_SUFFIXES else " If the file is plain text, name it .txt."
            value = PromptError(f"Line {line} of {path} is not valid JSON: {reason}.{hint}")
            if not has_lines or len(text) - at >= MAX_RECORD_CHARACTERS:
                raise value from None
            end = text.find("\n", at) + 1 or len(text)
        yield line, value
        line, at = line + text.count("\n", at, end), end
