"""Gives a message's tool calls the form that a chat template expects. Templates disagree on it."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxspec.errors import PromptError, brief
from jaxspec.utils.validation import as_dict

CONCATENATES_ARGUMENTS = re.compile(r"""(\.arguments|\[["']arguments["']\])\s*\+""")
TESTS_ARGUMENTS = re.compile(r"""arguments["']?\]? is (not )?(string|mapping)""")


class CallFormat(NamedTuple):
    has_text_arguments: bool  # DeepSeek's templates join the arguments to other text, so they take JSON.
    reads_thinking: bool  # gpt-oss needs the reasoning behind a call under this name.
    goes_in_content: bool  # SmolLM3's template asks for tagged calls, but shows only the content of earlier messages.

    @classmethod
    def of(cls, template: str) -> "CallFormat":
        return cls(
            has_text_arguments=bool(CONCATENATES_ARGUMENTS.search(template) and not TESTS_ARGUMENTS.search(template)),
            reads_thinking="message.thinking" in template and "reasoning_content" not in template,
            goes_in_content="<tool_call>" in template and "tool_calls" not in template,
        )

    def add(self, message: dict[str, Any], given: Iterable[Any]) -> dict[str, Any]:
        """Returns the message with these calls. Its content must be text, or a list of parts."""
        calls, content = [self._read(call) for call in given], message["content"]
        if self.goes_in_content and isinstance(content, str):
            return message | {"content": "\n".join(filter(None, [content, *map(_tagged, calls)]))}
        # gpt-oss's template refuses reasoning beside a content.
        if self.reads_thinking and message.get("reasoning_content") and not content:
            message = {"thinking": message["reasoning_content"]} | message
        return message | {"tool_calls": calls}

    def _read(self, call: Any) -> dict[str, Any]:
        """OpenAI's clients hold a call's arguments as a JSON string, and most templates take a dict."""
        if not isinstance(call := as_dict(call), Mapping):
            raise PromptError(f'"tool_calls" must be a list of dicts, but holds {brief(call)}.')
        if "function" in call:
            return {**call, "function": self._read(call["function"])}
        arguments = call.get("arguments") or {}
        if self.has_text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str) and not self.has_text_arguments:
            with contextlib.suppress(ValueError):  # A model may write broken JSON, which some templates can show.
                arguments = json.loads(arguments)
        return {**call, "arguments": arguments}


def _tagged(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    fields = {"name": function.get("name"), "arguments": function["arguments"]}
    return f"<tool_call>\n{json.dumps(fields, ensure_ascii=False)}\n</tool_call>"
