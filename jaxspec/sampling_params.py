"""The options of one request."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from jaxspec.errors import OptionError
from jaxspec.utils import validation

_LARGE = 1e30  # Still finite in float32 after it meets a logit or the noise.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names and meanings are vLLM's. A field left at None takes the checkpoint's default.

    Attributes:
        max_tokens: The most tokens to generate. With no default, generation ends at a stop or the context limit.
        min_tokens: How many tokens come before any stop may.
        temperature: 0 is greedy. If the checkpoint does not sample, the default is greedy too, unless one of `seed`,
            `n`, `top_k`, `top_p` and `min_p` asks for sampling.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        top_p: Keep the fewest tokens whose probabilities add up to this.
        min_p: Keep the tokens whose probability is at least this share of the best one's.
        seed: Fixes the sample. By default each call draws a new one.
        n: Samples per prompt.
        stop: Strings that end the output, and are left out of its text.
        stop_token_ids: Tokens that end the output, besides EOS.
        ignore_eos: Go on past EOS.
        repetition_penalty: Above 1, discourages tokens that are in the prompt or the output.
        presence_penalty: Subtracted from the logit of each token that is in the output.
        frequency_penalty: Subtracted once for each time that a token is in the output.
        logit_bias: Token id to a number that is added to its logit; -inf bans the token.
        logprobs: Return each output token's logprob, and this many of the likeliest tokens'.
        prompt_logprobs: The same for the prompt's tokens.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __new__(cls, **options: Any) -> Self:
        validation.known_names(options, OPTION_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = validation.plain(getattr(self, field.name))
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _CHECKS[field.name](field.name, value))
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise OptionError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).")


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise OptionError(f"{name} must be a string or a list of strings, none of them empty, not {value!r}.")
    return strings


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise OptionError(f"{name} must be a list of token ids, not {value!r}.")
    return tuple(validation.integer(f"Each id in {name}", validation.plain(token), 0) for token in value)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must be a dict from token id to bias, not {value!r}.")
    # JSON turns integer keys into strings.
    tokens = _token_ids(name, [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value])
    biases = [validation.real(f"Each bias in {name}", bias, -math.inf, _LARGE) for bias in value.values()]
    return {token: bias if bias >= -_LARGE else -math.inf for token, bias in zip(tokens, biases, strict=True)}


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": partial(validation.integer, lowest=1),
    "min_tokens": partial(validation.integer, lowest=0),
    "temperature": partial(validation.real, lowest=0, highest=_LARGE),
    "top_k": partial(validation.integer, lowest=-1),
    "top_p": partial(validation.real, lowest=0, highest=1, above=True),
    "min_p": partial(validation.real, lowest=0, highest=1),
    "seed": partial(validation.integer, lowest=-(2**63), highest=2**64 - 1),
    "n": partial(validation.integer, lowest=1),
    "stop": _strings,
    "stop_token_ids": _token_ids,
    "ignore_eos": validation.boolean,
    "repetition_penalty": partial(validation.real, lowest=1 / _LARGE, highest=_LARGE),
    "presence_penalty": partial(validation.real, lowest=-2, highest=2),
    "frequency_penalty": partial(validation.real, lowest=-2, highest=2),
    "logit_bias": _biases,
    "logprobs": partial(validation.integer, lowest=0),
    "prompt_logprobs": partial(validation.integer, lowest=0),
}
OPTION_NAMES = tuple(_CHECKS)
# Overrules a checkpoint's defaults, so that its logits and the noise alone decide each token.
UNFILTERED: dict[str, Any] = {"top_k": 0, "top_p": 1, "min_p": 0, "min_tokens": 0, "logit_bias": {}}
UNFILTERED |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@dataclasses.dataclass(frozen=True)
class GenerationDefaults:
    """What a checkpoint says about generating from it."""

    params: SamplingParams
    samples: bool
    eos_token_ids: tuple[int, ...]

    def apply(self, given: SamplingParams) -> SamplingParams:
        """`given`, with the checkpoint's value for each field that it leaves open."""
        merged = {
            name: value for source in (self.params, given) for name, value in vars(source).items() if value is not None
        }
        merged["logit_bias"] = {**(self.params.logit_bias or {}), **(given.logit_bias or {})}
        if given.temperature is None:
            asks_to_sample = given.n > 1 or (given.seed, given.top_k, given.top_p, given.min_p) != (None,) * 4
            merged["temperature"] = merged.get("temperature", 1.0) if self.samples or asks_to_sample else 0.0
        # A default never contradicts what the caller asked for.
        if merged.get("min_tokens", 0) > merged.get("max_tokens", math.inf):
            merged["min_tokens"] = merged["max_tokens"] = given.max_tokens or given.min_tokens
        return SamplingParams(**merged)
