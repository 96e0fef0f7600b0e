"""Reads prompts, chats and text from files or an iterable, one record at a time."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxspec.errors import OptionError, PromptError
from jaxspec.inputs import data_files, prompts
from jaxspec.inputs.chats import ChatOptions
from jaxspec.inputs.fields import ANSWER_FIELDS, CONTENT_FIELDS, NEEDS_CONTENT, field_name
from jaxspec.utils import validation

# These names match in any case. Any other role goes to the chat template as it is written.
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"human": "user"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant")
Messages = list[dict[str, Any]]


class Record(NamedTuple):
    content: str | list[int] | Messages
    is_prompt: bool  # If this is True, the target generates an answer. Otherwise it only reads the content.
    location: str  # This says where the record came from, for error messages.
    tools: list[Any] | None  # These and the keywords go to the chat template.
    chat_template_kwargs: Mapping[str, Any] | None

    @property
    def is_chat(self) -> bool:
        return isinstance(self.content[0], dict)


class Data:
    """The records in a file, a folder, a list of paths or an iterable. Files are validated in full on construction."""

    def __init__(self, given: Any, exclude: Path | None = None, *, lines_are_prompts: bool = False):
        """Files under the folder `exclude` are skipped, even if it lies inside a data folder.

        A plain text file is one long text, or with `lines_are_prompts` holds a prompt on each line.
        """
        if isinstance(given, Mapping | bytes) or not isinstance(given, os.PathLike | Iterable):
            raise PromptError(f"data must be a path, a list of paths or an iterable of records, not {given!r:.80}.")
        paths = [given] if isinstance(given, str | os.PathLike) else given if data_files.are_paths(given) else []
        self._given: Any = given
        self._lines_are_prompts = lines_are_prompts
        self._files = [file for path in paths for file in data_files.find(path, exclude)]
        self.can_be_reread = bool(self._files) or isinstance(given, list | tuple)
        if self.can_be_reread and not sum(1 for _ in self):
            raise PromptError(f"There are no records in {', '.join(map(str, paths)) or 'the data'}.")

    @property
    def identity(self) -> str:
        """Returns the files' names and sizes, so that a resumed run can detect that its data has changed."""
        return ", ".join(f"{file.name} ({file.stat().st_size} bytes)" for file in self._files) or "an iterable"

    def digest(self) -> str | None:
        """Returns a hash of the files' bytes or of the list's records, or None for data that can be read only once."""
        if not self.can_be_reread:
            return None
        if self._files:
            return data_files.digest(self._files)
        return _digest([record.content, record.is_prompt, record.tools] for record in self)

    def keywords_digest(self) -> str | None:
        """Returns a hash of a list's `chat_template_kwargs`. Stored runs hold a `digest` without them."""
        is_list = self.can_be_reread and not self._files
        return _digest(record.chat_template_kwargs for record in self) if is_list else None

    def __iter__(self) -> Iterator[Record]:
        return self._from_files() if self._files else self._from_iterable()

    def _from_files(self) -> Iterator[Record]:
        for path in self._files:
            for location, value in data_files.read(path, self._lines_are_prompts):
                yield read_record(value, location)

    def _from_iterable(self) -> Iterator[Record]:
        try:
            for index, value in enumerate(self._given):
                yield read_record(value, f"Record {index} of the data")
        except OSError as error:
            raise PromptError(f"The data could not be read: {error!r}") from error


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:  # Values that JSON lacks are left out, because their text may hold a memory address.
        digest.update(json.dumps(value, default=lambda _: None).encode())
    return digest.hexdigest()


def encode(record: Record, tokenizer: Any, vocab_size: int) -> list[int]:
    """Returns the token ids of a record's content, with its tools and its keywords for the chat template."""
    try:
        options = ChatOptions(chat_template_kwargs=record.chat_template_kwargs)
    except OptionError as error:
        raise PromptError(str(error)) from None
    prompt = as_prompt(record.content, tokenizer, record.tools)
    return prompts.encode(prompt, [], tokenizer, vocab_size, None, tools=record.tools, options=options)[0]


def as_prompt(content: Any, tokenizer: Any, tools: list[Any] | None) -> Any:
    """Returns the content as a prompt. For a tokenizer with no chat template, messages are joined into plain text."""
    if tokenizer is None or tokenizer.chat_template:
        return content
    if isinstance(content[0], dict) and (tools or any(message.get("tool_calls") for message in content)):
        raise PromptError("This model has no chat template, so it cannot be shown tools or tool calls.")
    return without_template(content)


def without_template(content: Any) -> Any:
    return "\n\n".join(_text_of(message["content"]) for message in content) if isinstance(content[0], dict) else content


def _text_of(content: str | list[Any] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise PromptError("Without a chat template, the parts of a message must all be text.")
    return "".join(part["text"] for part in content)


def read_record(value: Any, location: str) -> Record:
    if isinstance(value, PromptError):  # The file's reader could not parse this line.
        raise value
    try:
        fields = fields_of(validation.to_python(value))
        content, is_prompt = _interpret(fields)
        tools, keywords = _tools(fields.get("tools"), content), _keywords(fields.get("chat_template_kwargs"))
        json.dumps([content, tools], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise PromptError(f"{location} is not valid UTF-8. Save the file in that encoding.") from None
    except ValueError as error:
        raise PromptError(f"{location} {error}.") from None
    return Record(content, is_prompt, location, tools, keywords)


def fields_of(value: Any) -> dict[str, Any]:
    """Returns a record's fields, with each under its lower-case name too."""
    if not isinstance(value, Mapping):
        return {"prompt": value}
    return {field_name(key): one for key, one in value.items()} | dict(value)


def parsed(value: Any) -> Any:
    """Returns a field that should be a list or a dict. Tables, and some JSON files too, hold it as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):  # The caller's own check then shows the text.
            return json.loads(value)
    return validation.to_python(value)


def _tools(given: Any, content: Any) -> list[Any] | None:
    if (tools := parsed(given)) in (None, "", []):
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise ValueError(f'has "tools" that are not a list of JSON schemas: {tools!r:.80}')
    if not isinstance(content[0], dict):
        raise ValueError('has "tools" beside plain text or token ids, but only a chat can use them')
    return tools


def _keywords(given: Any) -> Mapping[str, Any] | None:
    if (keywords := parsed(given)) not in (None, "") and not isinstance(keywords, Mapping):
        raise ValueError(f'has "chat_template_kwargs" that are not an object: {keywords!r:.80}')
    return keywords or None


def _interpret(fields: dict[str, Any]) -> tuple[Any, bool]:
    """Returns a record's content, and whether it is a prompt that the target should answer."""
    # This is MT-Bench's format. Only the first turn is used, because later turns depend on earlier answers.
    if isinstance(turns := parsed(fields.get("turns")), list) and turns:
        fields = {"prompt": turns[0], **fields}
    kind = next((name for name in CONTENT_FIELDS if fields.get(name) is not None), None)
    if kind is None:
        if empty := [name for name in CONTENT_FIELDS if name in fields]:
            raise ValueError(f'has a "{empty[0]}" that is empty')
        raise ValueError(f"{NEEDS_CONTENT}, but has {', '.join(map(str, fields)) or 'nothing':.80}")
    content = validation.to_python(fields[kind]) if kind in ("prompt", "text") else parsed(fields[kind])
    if not isinstance(content, str | list) or not (content.strip() if isinstance(content, str) else content):
        raise ValueError(f'has a "{kind}" that is empty, or holds no text, messages or token ids: {content!r:.80}')
    answers = (validation.to_python(fields.get(name)) for name in ANSWER_FIELDS if kind == "prompt")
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
        raise ValueError(f"must hold a list of messages, or its JSON, not {content!r:.80}")
    messages = []
    for index, given in enumerate(content):
        one = {key: value for key, value in given.items() if value is not None}  # Data sets fill absent keys with None.
        role, text = one.get("role", one.get("from")), one.get("content", one.get("value"))
        if not isinstance(role, str) or not (isinstance(text, str | list) or one.get("tool_calls")):
            raise ValueError(f'has a message ({index}) without "role" and "content", or "from" and "value"')
        messages.append({**one, "role": ROLES.get(field_name(role), role), "content": text})
    return messages
