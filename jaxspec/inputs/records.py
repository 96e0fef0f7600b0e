"""Reads prompts, chats and text from files or an iterable, one record at a time."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxspec.errors import PromptError
from jaxspec.inputs import data_files
from jaxspec.utils import validation

ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ANSWER_KEYS = "completion", "response", "answer", "output"
Messages = list[dict[str, Any]]


class Record(NamedTuple):
    content: str | list[int] | Messages
    is_prompt: bool  # If this is True, the target generates an answer. Otherwise it only reads the content.
    location: str  # This says where the record came from, for error messages.


class Data:
    """The records in a file, a folder, a list of paths or an iterable. Files are validated in full on construction."""

    def __init__(self, given: Any, exclude: Path | None = None):
        """Files under the folder `exclude` are skipped, even if it lies inside a data folder."""
        if isinstance(given, Mapping | bytes) or not isinstance(given, os.PathLike | Iterable):
            raise PromptError(f"data must be a path, a list of paths or an iterable of records, not {given!r:.80}.")
        paths = [given] if isinstance(given, str | os.PathLike) else given if data_files.are_paths(given) else []
        self._given: Any = given
        self._files = [file for path in paths for file in data_files.find(path, exclude)]
        self.can_be_reread = bool(self._files) or isinstance(given, list | tuple)
        if self.can_be_reread and not sum(1 for _ in self):
            raise PromptError(f"There are no records in {', '.join(map(str, paths)) or 'the data'}.")

    @property
    def identity(self) -> str:
        """Returns the files' names and sizes, so that a resumed run can detect that its data has changed."""
        return ", ".join(f"{file.name} ({file.stat().st_size} bytes)" for file in self._files) or "an iterable"

    def __iter__(self) -> Iterator[Record]:
        return self._from_files() if self._files else self._from_iterable()

    def _from_files(self) -> Iterator[Record]:
        for path in self._files:
            for line, value in data_files.read(path):
                yield _record(value, f"Line {line} of {path}")

    def _from_iterable(self) -> Iterator[Record]:
        try:
            for index, value in enumerate(self._given):
                yield _record(value, f"Record {index} of the data")
        except OSError as error:
            raise PromptError(f"The data could not be read: {error!r}") from error


def as_prompt(content: Any, tokenizer: Any) -> Any:
    """Returns the content as a prompt. For a tokenizer with no chat template, messages are joined into plain text."""
    return without_template(content) if tokenizer is not None and not tokenizer.chat_template else content


def without_template(content: Any) -> Any:
    return "\n\n".join(str(message["content"]) for message in content) if isinstance(content[0], dict) else content


def _record(value: Any, location: str) -> Record:
    try:
        content, is_prompt = _interpret(validation.to_python(value))
        json.dumps(content, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise PromptError(f"{location} is not valid UTF-8. Save the file in that encoding.") from None
    except ValueError as error:
        raise PromptError(f"{location} {error}.") from None
    return Record(content, is_prompt, location)


def _interpret(value: Any) -> tuple[Any, bool]:
    """Returns a record's content, and whether it is a prompt that the target should answer."""
    fields = value if isinstance(value, Mapping) else {"prompt": value}
    # This is MT-Bench's format. Only the first turn is used, because later turns depend on earlier answers.
    if isinstance(turns := fields.get("turns"), list) and turns:
        fields = {"prompt": turns[0], **fields}
    kind = next((key for key in ("messages", "conversations", "prompt", "text") if fields.get(key) is not None), None)
    if kind is None:
        found = ", ".join(map(str, fields)) or "nothing"
        raise ValueError(f'needs "messages", "conversations", "prompt" or "text", but has {found:.80}')
    content = validation.to_python(fields[kind])
    if not isinstance(content, str | list) or not (content.strip() if isinstance(content, str) else content):
        raise ValueError(f'has a "{kind}" that is empty, or holds no text, messages or token ids: {content!r:.80}')
    answers = (validation.to_python(fields.get(name)) for name in ANSWER_KEYS if kind == "prompt")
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
    return isinstance(content, list) and all(map(validation.is_integer, content))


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
        messages.append({**one, "role": ROLE_ALIASES.get(role, role), "content": text})
    return messages
