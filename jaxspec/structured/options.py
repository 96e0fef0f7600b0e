"""Checks the `structured_outputs` option, and brings it into plain JSON values. It needs no model."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxspec.errors import OptionError, brief
from jaxspec.utils import validation

KINDS = ("json", "json_object", "regex", "choice", "grammar")
JSON_SETTINGS = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
SWITCHES = {"json_object", "disable_any_whitespace", "disable_additional_properties", "reasoning"}
MAX_NESTING = 64
WRAPPER_KEYS = ("schema", "json_schema", "parameters", "input_schema", "function")  # APIs keep schemas under these.

# These keywords of JSON Schema hold a schema or a list of them, and the next ones a dict of them.
HOLD_SCHEMAS = "items prefixItems additionalItems additionalProperties allOf anyOf oneOf not if then else contains"
HOLD_NAMED_SCHEMAS = "properties patternProperties $defs definitions dependentSchemas"
OTHER_KEYWORDS = """
    type enum const required format pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength
    maxLength minItems maxItems uniqueItems minContains maxContains minProperties maxProperties propertyNames
    dependencies dependentRequired unevaluatedItems unevaluatedProperties $ref $id $schema $anchor $comment id title
    description default example examples deprecated readOnly writeOnly contentEncoding contentMediaType contentSchema
"""
KEYWORDS = f"{HOLD_SCHEMAS} {HOLD_NAMED_SCHEMAS} {OTHER_KEYWORDS}".split()


def check(name: str, value: Any) -> dict[str, Any]:
    """Returns the option as a new dict, with its schema as a dict too."""
    if not isinstance(value, Mapping):
        raise OptionError(f'{name} must be a dict such as {{"json": schema}} or {{"regex": ...}}, not {brief(value)}.')
    given = {str(key): one for key, one in value.items() if one is not None}
    if "type" in given or "properties" in given:
        raise OptionError(f'{name} looks like a schema. Pass {{"json": schema}}.')
    validation.known_names(given, (*KINDS, *JSON_SETTINGS, "reasoning"))
    for switch in given.keys() & SWITCHES:
        given[switch] = validation.boolean(f"{switch} in {name}", given[switch])
    if given.pop("json_object", False):
        given |= {"json_object": True} if "json" in given else {"json": {"type": "object"}}
    if len(kinds := [kind for kind in KINDS if kind in given]) != 1:
        raise OptionError(f"{name} must have exactly one of {', '.join(KINDS)}, but has {len(kinds)}.")
    settings = [setting for setting in JSON_SETTINGS if given.get(setting, False) is not False]
    if settings and kinds != ["json"]:
        raise OptionError(f"{name} cannot have {settings[0]} beside {kinds[0]}.")
    if {"whitespace_pattern", "disable_any_whitespace"} <= {*settings}:
        raise OptionError(f"{name} cannot have both whitespace_pattern and disable_any_whitespace.")
    for key in given.keys() & {"regex", "grammar", "whitespace_pattern"}:
        if not isinstance(given[key], str) or not given[key]:
            raise OptionError(f"{key} in {name} must be a string that is not empty, not {brief(given[key])}.")
    if "choice" in given:
        given["choice"] = choices = validation.to_python(given["choice"])
        if not isinstance(choices, list) or not choices or not all(isinstance(one, str) for one in choices):
            raise OptionError(f"choice in {name} must be a list of one or more strings, not {brief(choices)}.")
    if "json" in given:
        # Pydantic's schemas allow further keys, which a model could invent without end, and the class would drop.
        is_closed = given.pop("disable_additional_properties", hasattr(given["json"], "model_json_schema"))
        given["json"] = _schema(given["json"])
        for path, schema in _subschemas(given["json"]):
            _check_keywords(schema, path)
            if is_closed and "properties" in schema:
                schema.setdefault("additionalProperties", False)
    return given


def _schema(value: Any) -> dict[str, Any]:
    try:
        value = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        schema = json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))
    except Exception as error:  # Pydantic has errors of its own.
        raise OptionError(f"json must be a JSON schema or a Pydantic class, not {brief(value)}: {error}") from None
    if not isinstance(schema, dict):
        raise OptionError(f"A JSON schema must be an object, not {brief(schema)}.")
    if inner := [key for key in WRAPPER_KEYS if isinstance(schema.get(key), dict)]:
        raise OptionError(f"json is not a schema, but seems to hold one. Pass its {inner[0]!r}.")
    if (unknown := schema.keys() - KEYWORDS) and schema.keys() - unknown <= {"title", "description"}:
        raise OptionError(
            f"json has no keyword of JSON Schema, but {min(unknown)!r}, so it would allow anything. An object's schema "
            'is like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    return schema


def _subschemas(schema: Any, path: str = "#", nesting: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the schema and each one inside it, with its path."""
    if nesting > MAX_NESTING:
        raise OptionError(f"The JSON schema is nested more than {MAX_NESTING} levels deep. Use $ref for recursion.")
    if not isinstance(schema, dict):
        return
    yield path, schema
    for keyword, value in schema.items():
        if keyword in HOLD_NAMED_SCHEMAS.split() and isinstance(value, dict):
            for name, inner in value.items():
                yield from _subschemas(inner, f"{path}/{keyword}/{name}", nesting + 1)
        elif keyword in HOLD_SCHEMAS.split():
            for inner in value if isinstance(value, list) else [value]:
                yield from _subschemas(inner, f"{path}/{keyword}", nesting + 1)


def _check_keywords(schema: dict[str, Any], path: str) -> None:
    """JSON Schema ignores a keyword that it does not know, so a misspelt one would quietly constrain nothing."""
    for keyword in (keyword for keyword in schema if keyword not in KEYWORDS and not keyword.startswith("x-")):
        if close := difflib.get_close_matches(keyword, KEYWORDS, n=1, cutoff=0.75):
            raise OptionError(f"The JSON schema has the unknown keyword {keyword!r} at {path}. Is it {close[0]!r}?")
