"""Reads prompts, chats and text, a record at a time, from files as people save them or from an iterable."""

import codecs
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jaxspec import checks
from jaxspec.errors import PromptError

PIECE = 2**13  # Characters of a text file that make a record.
LONGEST_RECORD = 2**26
TEXT_SUFFIXES = (".txt", ".md", ".text", ".rst")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
UNREAD_SUFFIXES = (".parquet", ".arrow", ".csv", ".tsv", ".gz", ".zst", ".zip", ".bz2", ".xz")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ANSWERS = "completion", "response", "answer", "output"
Messages = list[dict[str, Any]]


class Record(NamedTuple):
    content: str | list[int] | Messages
    is_prompt: bool  # The target answers it. Otherwise it only reads it.
    place: str  # For errors.


class Data:
    """A file, a folder, a list of paths, or an iterable of records. Files are checked in full before any work."""

    def __init__(self, given: Any, apart_from: Path | None = None):
        """`apart_from` is a folder that holds no data, even if it lies in one that does."""
        if isinstance(given, Mapping | bytes) or not isinstance(given, os.PathLike | Iterable):
            raise PromptError(f"data must be a path, a list of paths or an iterable of records, not {given!r:.80}.")
        paths = [given] if isinstance(given, str | os.PathLike) else given if are_paths(given) else []
        self._given: Any = given
        self._files = [file for path in paths for file in _files(path, apart_from)]
        self.can_be_reread = bool(self._files) or isinstance(given, list | tuple)
        if self.can_be_reread and not sum(1 for _ in self):
            raise PromptError(f"There are no records in {', '.join(map(str, paths)) or 'the data'}.")

    @property
    def identity(self) -> str:
        """Enough to notice other data on resuming."""
        return ", ".join(f"{file.name} ({file.stat().st_size} bytes)" for file in self._files) or "an iterable"

    def __iter__(self) -> Iterator[Record]:
        if self._files:
            return itertools.chain.from_iterable(map(_read, self._files))
        return self._from_iterable()

    def _from_iterable(self) -> Iterator[Record]:
        try:
            for index, value in enumerate(self._given):
                yield _record(value, f"Record {index} of the data")
        except OSError as error:
            raise PromptError(f"The data could not be read: {error!r}") from error


def as_prompt(content: Any, tokenizer: Any) -> Any:
    """A model with no chat template gets the messages' text."""
    if isinstance(content[0], dict) and tokenizer is not None and not tokenizer.chat_template:
        return "\n\n".join(str(message["content"]) for message in content)
    return content


def are_paths(given: Any) -> bool:
    """One that is named like a data file makes its neighbours paths too, so that a mistyped one is named as missing."""

    def is_named_so(one: Any) -> bool:
        has_suffix = isinstance(one, str) and one.lower().endswith(JSON_SUFFIXES + TEXT_SUFFIXES) and " " not in one
        return has_suffix or isinstance(one, os.PathLike)

    if not isinstance(given, list | tuple) or not all(isinstance(one, str | os.PathLike) for one in given):
        return False
    return any(map(is_named_so, given)) or all(os.path.exists(os.path.expanduser(one)) for one in given)


def _files(given: str | os.PathLike, apart_from: Path | None) -> list[Path]:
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


def _read(path: Path) -> Iterator[Record]:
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
            for line, value in _json_values(file, path) if is_json else _text_pieces(file):
                yield _record(value, f"Line {line} of {path}")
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


def _record(value: Any, place: str) -> Record:
    try:
        content, is_prompt = _interpret(checks.plain(value))
        json.dumps(content, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise PromptError(f"{place} is not valid UTF-8. Save the file in that encoding.") from None
    except ValueError as error:
        raise PromptError(f"{place} {error}.") from None
    return Record(content, is_prompt, place)


def _interpret(value: Any) -> tuple[Any, bool]:
    fields = value if isinstance(value, Mapping) else {"prompt": value}
    if isinstance(turns := fields.get("turns"), list) and turns:  # MT-Bench's. Later turns need the answers between.
        fields = {"prompt": turns[0], **fields}
    kind = next((key for key in ("messages", "conversations", "prompt", "text") if fields.get(key) is not None), None)
    if kind is None:
        found = ", ".join(map(str, fields)) or "nothing"
        raise ValueError(f'needs "messages", "conversations", "prompt" or "text", but has {found:.80}')
    content = checks.plain(fields[kind])
    if not isinstance(content, str | list) or not (content.strip() if isinstance(content, str) else content):
        raise ValueError(f'has a "{kind}" that is empty, or is no text, messages or token ids: {content!r:.80}')
    answers = (checks.plain(fields.get(name)) for name in ANSWERS if kind == "prompt")
    answer = next((one for one in answers if one not in (None, "", [])), None)
    if kind in ("prompt", "text") and _are_ids(content):
        if answer is not None and not _are_ids(answer):
            raise ValueError("has token ids for a prompt, so its answer must be token ids too")
        return [*content, *(answer or [])], kind == "prompt" and answer is None
    if kind == "text" and isinstance(content, str):
        return content, False
    messages = _messages(content, "user" if kind == "prompt" else None)
    if answer is not None:
        messages += _messages(str(answer) if isinstance(answer, int | float) else answer, "assistant")
    if fields.get("system") and messages[0]["role"] != "system":
        messages = _messages(fields["system"], "system") + messages
    return messages, messages[-1]["role"] != "assistant"


def _are_ids(content: Any) -> bool:
    return isinstance(content, list) and all(map(checks.is_integer, content))


def _messages(content: Any, role_of_text: str | None) -> Messages:
    if isinstance(content, str) and role_of_text:
        return [{"role": role_of_text, "content": content}]
    if not isinstance(content, list) or not all(isinstance(one, Mapping) for one in content):
        raise ValueError(f"must hold a list of messages, not {content!r:.80}")
    messages = []
    for index, one in enumerate(content):
        role, text = one.get("role", one.get("from")), one.get("content", one.get("value"))
        if not isinstance(role, str) or not (isinstance(text, str | list) or one.get("tool_calls")):
            raise ValueError(f'has a message ({index}) without "role" and "content", or "from" and "value"')
        messages.append({**one, "role": ROLES.get(role, role), "content": text})
    return messages
