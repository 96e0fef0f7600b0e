"""Reads the rows of a data file as prompts to answer. A bad row is an error of its own, and the others stay usable."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxspec.errors import PromptError
from jaxspec.inputs import data_files, records
from jaxspec.inputs.fields import ANSWER_FIELDS, field_name


class Row(NamedTuple):
    location: str  # This says where the row came from, for error messages.
    value: Any

    def read(self) -> tuple[Any, dict[str, Any]]:
        """Returns the row's text, token ids or messages, and the chat options that it sets. It raises if it is bad."""
        if isinstance(self.value, PromptError):
            raise self.value
        fields = {
            name: one for name, one in records.fields_of(self.value).items() if field_name(name) not in ANSWER_FIELDS
        }
        record = records.read_record(fields, self.location)
        if fields.get("system") and not record.is_chat:
            raise PromptError(
                f'{self.location} has "system" beside plain text or token ids, but only a chat can use it.'
            )
        options = {"tools": record.tools, "chat_template_kwargs": record.chat_template_kwargs}
        return record.content, {name: one for name, one in options.items() if one}


class PromptRows:
    """The rows of a file, or of the data files in a folder. Only one row is in memory at a time."""

    def __init__(self, given: str | os.PathLike):
        """Counts the rows, so a file whose rows cannot be told apart is refused before any of them runs."""
        self.files = data_files.find(given, None)
        self.count = sum(1 for _ in self)
        if not self.count:
            raise PromptError(f"There are no records in {given}.")

    def __iter__(self) -> Iterator[Row]:
        return (Row(*row) for path in self.files for row in data_files.read(path, lines_are_prompts=True))

    def digest(self) -> str:
        return data_files.digest(self.files)
