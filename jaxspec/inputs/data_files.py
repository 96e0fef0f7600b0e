"""Finds data files and reads their values one at a time, as people save them: JSON Lines, JSON or text."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxspec.errors import PromptError

PIECE = 2**13  # Characters of a text file that make a record.
LONGEST_RECORD = 2**26
TEXT_SUFFIXES = (".txt", ".md", ".text", ".rst")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
UNREAD_SUFFIXES = (".parquet", ".arrow", ".csv", ".tsv", ".gz", ".zst", ".zip", ".bz2", ".xz")


def are_paths(given: Any) -> bool:
    """One that is named like a data file makes its neighbours paths too, so that a mistyped one is named as missing."""

    def is_named_so(one: Any) -> bool:
        has_suffix = isinstance(one, str) and one.lower().endswith(JSON_SUFFIXES + TEXT_SUFFIXES) and " " not in one
        return has_suffix or isinstance(one, os.PathLike)

    if not isinstance(given, list | tuple) or not all(isinstance(one, str | os.PathLike) for one in given):
        return False
    return any(map(is_named_so, given)) or all(os.path.exists(os.path.expanduser(one)) for one in given)


def find(given: str | os.PathLike, apart_from: Path | None) -> list[Path]:
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path):
        shown = (one for one in path.rglob("*") if not any(part[0] == "." for part in one.relative_to(path).parts))
        found = sorted(one for one in shown if one.is_file() and apart_from not in one.resolve().parents)
        if unread := [one for one in found if one.suffix.lower() in UNREAD_SUFFIXES]:
            raise PromptError(f"{unread[0]} cannot be read. Save it as JSON Lines, or name only the files to use.")
        if files := [one for one in found if one.suffix.lower() in JSON_SUFFIXES + TEXT_SUFFIXES]:
            return files
        raise PromptError(f"The data folder {given} holds no .jsonl, .json or .txt file.")
    if not os.path.isfile(path):
        raise PromptError(
            f"The data file {given} {'is not a regular file' if os.path.exists(path) else 'does not exist'}."
        )
    return [path]


def read(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it begins."""
    try:
        with path.open("rb") as raw:
            start = raw.read(1024)
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in start and not is_wide:
            raise PromptError(f"{path} is not a text file. Give JSON Lines, JSON or plain text, uncompressed.")
        # Bytes that are not UTF-8 are kept, so that the record that holds them can be named.
        with path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape") as file:
            suffix, opens_as_json = path.suffix.lower(), file.read(256).lstrip().startswith(("{", "["))
            file.seek(0)
            is_json = suffix in JSON_SUFFIXES or (opens_as_json and suffix not in TEXT_SUFFIXES)
            yield from _json_values(file, path) if is_json else _text_pieces(file)
    except (OSError, UnicodeError) as error:
        raise PromptError(f"{path} cannot be read: {error}") from error


def _text_pieces(file: TextIO) -> Iterator[tuple[int, Any]]:
    line = 1
    while piece := file.read(PIECE) + file.readline(PIECE):
        if bad := re.search("[\udc80-\udcff]", piece):
            yield line + piece.count("\n", 0, bad.start()), {"text": piece}
        elif piece.strip():
            yield line, {"text": piece}
        line += piece.count("\n")


def _json_values(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its first line, from JSON Lines or one array, and without holding the file."""
    start = file.read(PIECE)
    # An array of messages or token ids is one record, so only a .json file can be an array of records.
    in_array = path.suffix.lower() not in (".jsonl", ".ndjson") and start.lstrip().startswith("[")
    gap = re.compile(r"[\s\ufeff,]*" if in_array else r"[\s\ufeff]*")  # Joined files have marks inside too.
    text, at, decoder = start, start.index("[") + 1 if in_array else 0, json.JSONDecoder()
    line = 1 + text.count("\n", 0, at)
    while True:
        begins = gap.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, begins), begins
        if in_array and text.startswith("]", at):
            at, in_array = at + 1, False
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # No JSON token spans lines, so a fault before the last line is no mere lack of text.
            may_be_cut = "\n" not in text[getattr(error, "pos", at) :] and len(text) - at < LONGEST_RECORD
            if may_be_cut and (more := file.read(max(PIECE, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            reason = getattr(error, "msg", error) if at < len(text) else "the array is never closed"
            raise PromptError(f"Line {line} of {path} is not valid JSON: {reason}.") from None
        yield line, value
        line, at = line + text.count("\n", at, end), end
