"""Checks the values of chat options. Each check returns plain JSON data, which it would accept again."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from jaxspec.errors import OptionError, brief
from jaxspec.utils import validation
from jaxspec.utils.options import BOOLEAN, Kind

JSON_FLAG = {"type": json.loads, "metavar": "JSON"}


def _check_tools(name: str, value: Any) -> list[dict[str, Any]] | None:
    """Functions become schemas here, so that their docstrings are sanitized like any other description."""
    if not isinstance(value, list):
        raise OptionError(f"{name} must be a list of JSON schemas or functions, not {brief(value)}.")
    schemas = _as_json(name, [_schema_of(tool) if inspect.isroutine(tool) else tool for tool in value])
    for schema in schemas:
        if not isinstance(schema, dict):
            raise OptionError(f"Each of {name} must be a JSON schema or a function, not {brief(schema)}.")
    return schemas or None  # OpenAI's clients send an empty list for no tools.


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # The import takes seconds.

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers' errors for docstrings and type hints share no other base.
        raise OptionError(
            f"The tool {function.__name__} needs type hints, and a docstring with an Args section: {error}"
        ) from None


def _check_template(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} must be Jinja text or the name of one of the model's templates, not {brief(value)}.")
    return value


def _check_keywords(name: str, value: Any) -> dict[str, Any] | None:
    from transformers import PreTrainedTokenizerBase

    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise OptionError(f"{name} must be a dict from names to values, not {brief(value)}.")
    # transformers would take these keywords for itself. Of its own keywords, it passes only `documents` on.
    reserved = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}
    if taken := reserved & value.keys():
        raise OptionError(f"{name} cannot set {min(taken)}. If that is a chat option, pass it beside the prompt.")
    return _as_json(name, value) or None


def _check_continued_field(name: str, value: Any) -> bool | str:
    if isinstance(value, str):
        return validation.one_of(name, value, ("content", "reasoning_content"))
    return validation.boolean(name, value)


def _check_response_template(name: str, value: Any) -> dict[str, Any]:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    template = _as_json(name, value)
    try:
        load_response_template(template)
    except (ValueError, TypeError) as error:
        raise OptionError(f"{name} is not valid: {error}") from None
    return template


def _as_json(name: str, value: Any) -> Any:
    """Returns a copy made of dicts and lists, the only containers in which control tokens can be marked."""

    def convert(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if (converted := validation.to_python(item)) is item:
            raise TypeError(f"it holds {brief(item)}")
        return converted

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} must be JSON data, but {error}.") from None


TOOLS = Kind(_check_tools, JSON_FLAG)
TEMPLATE = Kind(_check_template, {"metavar": "JINJA"})
KEYWORDS = Kind(_check_keywords, JSON_FLAG)
CONTINUED_FIELD = Kind(_check_continued_field, BOOLEAN.flag)
RESPONSE_TEMPLATE = Kind(_check_response_template, JSON_FLAG)
