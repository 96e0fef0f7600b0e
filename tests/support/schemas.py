"""Varied JSON schemas, each with a request that suits it."""

import enum
from typing import Literal

import pydantic


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[A-Za-z]{1,8}$")
    kind: Literal["cat", "dog"]
    colour: Colour
    age: int | None = pydantic.Field(ge=0, le=30)


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


TEXT, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
SHORT = TEXT | {"maxLength": 16}
NODE = record(value=INTEGER, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
SCHEMAS = {
    "a person": record(name=TEXT, age=INTEGER),
    "a pet": Pet.model_json_schema(),
    "three fruits": array(SHORT, minItems=3, maxItems=3),
    "a dice roll": INTEGER | {"minimum": 1, "maximum": 6},
    "a probability": record(p=NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "a multiple of five": INTEGER | {"multipleOf": 5, "minimum": -100, "maximum": 100},
    "a mood": {"enum": ["happy", "sad", None, 3]},
    "a version": record(schema={"const": "v2"}, stable=BOOLEAN),
    "a postcode": record(code=TEXT | {"pattern": "^[A-Z]{2}[0-9]{3}$"}),
    "a birthday": record(day=TEXT | {"format": "date"}),
    "a server": record(address=TEXT | {"format": "ipv4"}, port=INTEGER | {"minimum": 1, "maximum": 65535}),
    "a point": {"type": "array", "prefixItems": [NUMBER, NUMBER, SHORT], "items": False, "minItems": 3},
    "a city and its country": record(city=SHORT, country=record(name=SHORT, code=TEXT | {"minLength": 2})),
    "a linked list": {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    "a shape": {"oneOf": [record(kind={"const": "circle"}, radius=NUMBER), record(kind={"const": "box"}, side=NUMBER)]},
    "a book": record(title=SHORT, year=INTEGER) | {"required": ["title"]},
    "prices of two goods": {"type": "object", "additionalProperties": NUMBER, "maxProperties": 2},
    "a small matrix": array(array(INTEGER, minItems=2, maxItems=2), minItems=1, maxItems=2),
    "a greeting in Japanese": record(**{"挨拶": SHORT, 'a "quoted" key': {"type": ["boolean", "null"]}}),
    "an even dozen": {"allOf": [INTEGER | {"minimum": 10}, {"maximum": 14}]},
}
