"""The names of a record's fields, which are the keys of a JSON object or the columns of a table."""

from typing import Any

CONTENT_FIELDS = "messages", "conversations", "prompt", "text", "turns"  # The first that a record has is its content.
ANSWER_FIELDS = "completion", "response", "answer", "output"
FIELDS = *CONTENT_FIELDS, *ANSWER_FIELDS, "system", "tools", "chat_template_kwargs"
NEEDS_CONTENT = 'needs "messages", "conversations", "prompt" or "text"'


def field_name(written: Any) -> str:
    return str(written).strip().lower()
