"""Declares an option once, as a dataclass field. Its check, its command-line flag and its help follow from that."""

import argparse
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, cast

import numpy as np

from jaxspec.utils import validation

Parameters = ParamSpec("Parameters")


class Kind(NamedTuple):
    """The type of an option's value."""

    check: Callable[[str, Any], Any]  # It takes the option's name and value, and returns the value or raises.
    flag: Mapping[str, Any] | None = {}  # These are the keywords for argparse. With None, the option has no flag.
    to_array: Callable[[Any, int], Any] = NotImplemented  # It takes the value and the vocabulary size.
    holds_token_ids: bool = False


class Option(NamedTuple):
    kind: Kind
    help: str
    default: Any  # If this is None, the value None means "not set", and is not checked.
    # The other fields are for an option that the sampler reads on the device.
    mode: int | None = None  # This is the cheapest `SamplerMode` that supports the option.
    neutral: Any = None  # This value changes nothing, so any mode supports it.
    is_filter: bool = False  # A filter cannot change a greedy choice.


def option(default: Any, kind: Kind, help: str, **traits: Any) -> Any:
    """Declares a field of an `Options` class. `traits` are further fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(kind, help, default, **traits)})


class Options:
    """The base of a frozen dataclass of options. It checks every value."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        validation.known_names(options, options_of(cast(type, cls)))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, declared in options_of(cast(type, type(self))).items():
            if (value := getattr(self, name)) is not None or declared.default is not None:
                value = value if isinstance(value, range) else validation.to_python(value)  # A range may be huge.
                object.__setattr__(self, name, declared.kind.check(name, value))


@functools.cache
def options_of(cls: type) -> dict[str, Option]:
    # A user's subclass may redeclare a field to change its default, so the declarations come from every base class.
    fields = (field for base in cls.__mro__ if dataclasses.is_dataclass(base) for field in dataclasses.fields(base))
    return {field.name: field.metadata["option"] for field in fields if "option" in field.metadata}


def describe(cls: Any) -> str:
    """Returns a section for a docstring that lists the options."""
    return "\n    Options:\n" + "".join(f"        {name}: {one.help}\n" for name, one in options_of(cls).items())


def takes_options_of(
    cls: Callable[Parameters, Any],
) -> Callable[[Any], Callable[Concatenate[Any, Any, Parameters], None]]:
    """Decorates `__init__(self, model, *args, **options)`, so that editors and `help` show the options by name."""

    def decorate(init: Any) -> Any:
        self, model, *_ = inspect.signature(init).parameters.values()
        _, *options = inspect.signature(vars(cls)["__init__"]).parameters.values()
        init.__signature__ = inspect.Signature([self, model, *options])
        return init

    return decorate


def integer(lowest: int, highest: int = 2**31 - 1) -> Kind:
    check = functools.partial(validation.integer, lowest=lowest, highest=highest)
    return Kind(check, {"type": int}, lambda value, _: np.int32(value))


def real(lowest: float, highest: float, *, above: bool = False) -> Kind:
    check = functools.partial(validation.real, lowest=lowest, highest=highest, above=above)
    return Kind(check, {"type": float}, lambda value, _: np.float32(value))


def choice(*names: str, if_none: str | None = None) -> Kind:
    return Kind(
        lambda name, value: validation.one_of(name, if_none if value is None else value, names), {"choices": names}
    )


SEED = integer(-(2**63), 2**64 - 1)
SWITCH = Kind(validation.boolean, {"action": "store_true"})
BOOLEAN = Kind(validation.boolean, {"action": argparse.BooleanOptionalAction})
UNCHECKED = Kind(lambda name, value: value)  # The code that uses the value checks it.
