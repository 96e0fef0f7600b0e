"""Validates the options that users pass."""

import dataclasses
import difflib
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from jaxspec.errors import OptionError, brief

MOST_LISTED = 16  # A message names at most this many options, so that it stays short.
# These are the names that OpenAI's API, vLLM and transformers give our options, where a similar spelling would mislead.
OTHER_NAMES = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "max_length", "n_predict"),
    "min_tokens": ("min_new_tokens", "min_length"),
    "temperature": ("do_sample",),
    "n": ("num_return_sequences",),
    "stop": ("stop_strings", "stop_sequences"),
    "stop_token_ids": ("eos_token_id",),
    "logprobs": ("top_logprobs",),
    "draft": ("speculative_model", "speculative_config", "assistant_model"),
    "depth": ("num_speculative_tokens", "num_assistant_tokens"),
    "max_context": ("max_model_len",),
    "max_batch": ("max_num_seqs",),
    "chunk_tokens": ("max_num_batched_tokens",),
    "reuse_prefixes": ("enable_prefix_caching",),
}


def to_python(value: Any) -> Any:
    """Converts arrays, tuples and ranges to lists, and array scalars to Python numbers."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, lowest: int, highest: int = 2**31 - 1) -> int:
    if not is_integer(value) or not lowest <= value <= highest:
        raise OptionError(f"{name} must be an integer from {lowest} to {highest}, not {brief(value)}.")
    return int(value)


def real(name: str, value: Any, lowest: float, highest: float, *, above: bool = False) -> float:
    """Returns the value as a float, if it is within the bounds. With `above`, the lower bound is exclusive."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not lowest <= value <= highest or (above and value == lowest):
        bounds = f"above {lowest:g} and at most {highest:g}" if above else f"from {lowest:g} to {highest:g}"
        raise OptionError(f"{name} must be a number {bounds}, not {brief(value)}.")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value := to_python(value), int) or value not in (0, 1):
        raise OptionError(f"{name} must be True or False, not {brief(value)}.")
    return bool(value)


def boolean_or_none(name: str, value: Any) -> bool | None:
    return None if value is None else boolean(name, value)


def known_names(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = [ours for ours in known if name in OTHER_NAMES.get(ours, ())]
            close = close or difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else _options_near(name, known)
            raise OptionError(f"Unknown option {brief(name)}. {hint}")


def _options_near(name: str, known: Collection[str]) -> str:
    if len(known) <= MOST_LISTED:
        return f"The options are {', '.join(known)}."
    nearest = difflib.get_close_matches(name, known, n=MOST_LISTED, cutoff=0)
    return f"The options include {', '.join(nearest)}."


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}.")
    return value


def as_dict(value: Any) -> Any:
    """Converts a dataclass or a Pydantic model, such as a message of OpenAI's SDK. Any other value stays as it is."""
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else value
