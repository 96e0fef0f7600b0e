"""The options of one request."""

import dataclasses
import enum
import functools
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxspec.errors import OptionError, brief
from jaxspec.structured import options as structured
from jaxspec.utils import validation
from jaxspec.utils.options import BOOLEAN, SEED, SWITCH, Kind, Options, describe, integer, option, options_of, real

SMALL_TOP_K = 64  # This covers the defaults of Qwen (20), transformers (50) and Gemma (64).
LARGE = 1e30  # This stays finite in float32 after a logit or the noise is added to it.
ALL_LOGPROBS = -1  # As in vLLM, this asks for the logprobs of the whole vocabulary.
MAX_SAMPLES, MAX_STOP_STRINGS, MAX_BAD_WORDS, MAX_TOKEN_IDS = 2**16, 2**10, 2**7, 2**20


class SamplerMode(enum.IntEnum):
    """The sampling options that a compiled program supports. Each mode covers those before it, at a higher cost."""

    FUSED = 0  # This supports a temperature alone. The LM head is fused with its argmax, and no logits are stored.
    TOP_K = 1  # This adds biases, masks, min-p, and a small top-k with any top-p. A GPU runs no conditional.
    FULL = 2  # This adds penalties, bad words, any top-k or top-p, and logprobs. Each runs only if a row asks.


FUSED, TOP_K, FULL = SamplerMode


def _at_most(limit: int, name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    """Reads no further than the limit, because an iterator may have no end."""
    if len(first := tuple(itertools.islice(values, limit + 1))) > limit:
        raise OptionError(f"{name} may hold at most {limit} entries.")
    return first


def _check_strings(name: str, value: Any, limit: int = MAX_STOP_STRINGS) -> tuple[str, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    strings = _at_most(limit, name, value) if is_list else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise OptionError(f"{name} must be a string or a list of strings, none of them empty, not {brief(value)}.")
    return strings


def _check_token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise OptionError(f"{name} must be a list of token ids, not {brief(value)}.")
    tokens = _at_most(MAX_TOKEN_IDS, name, value)
    return tuple(validation.integer(f"Each id in {name}", validation.to_python(token), 0) for token in tokens)


def _check_some_token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not (token_ids := _check_token_ids(name, value)):
        raise OptionError(f"{name} must hold at least one token id. Leave it at None to allow every token.")
    return token_ids


def _check_biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must be a dict from token id to bias, not {brief(value)}.")
    # JSON turns integer keys into strings.
    tokens = _check_token_ids(name, [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value])
    biases = [validation.real(f"Each bias in {name}", bias, -math.inf, LARGE) for bias in value.values()]
    return {token: bias if bias >= -LARGE else -math.inf for token, bias in zip(tokens, biases, strict=True)}


def token_mask(token_ids: Sequence[int], vocab_size: int) -> np.ndarray:
    """Returns a bool array [vocab_size] that is true for these tokens."""
    mask = np.zeros(vocab_size, bool)
    mask[list(token_ids)] = True
    return mask


def _allowed_mask(token_ids: Sequence[int] | None, vocab_size: int) -> np.ndarray:
    return np.ones(vocab_size, bool) if token_ids is None else token_mask(token_ids, vocab_size)


def _bias_array(biases: Mapping[int, float], vocab_size: int) -> np.ndarray:
    array = np.zeros(vocab_size, np.float32)
    array[list(biases)] = list(biases.values())
    return array


STRINGS = Kind(_check_strings, {"action": "append"})
WORDS = STRINGS._replace(check=functools.partial(_check_strings, limit=MAX_BAD_WORDS))
STRUCTURE = Kind(structured.check, {"type": json.loads, "metavar": "JSON"})
TOKEN_IDS = Kind(
    _check_token_ids, {"type": int, "nargs": "+", "action": "extend", "metavar": "ID"}, holds_token_ids=True
)
TOKEN_MASK = TOKEN_IDS._replace(check=_check_some_token_ids, to_array=_allowed_mask)
BIASES = Kind(_check_biases, {"type": json.loads, "metavar": "JSON"}, _bias_array, holds_token_ids=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How to generate for one prompt. Names and meanings are vLLM's. A field left at None takes the model's default.

    If the checkpoint does not sample, the default is greedy too, unless `seed`, `n` or a filter that is not off
    (`top_k`, `top_p` or `min_p`) asks for sampling.
    """

    max_tokens: int | None = option(None, integer(1), "The most tokens to generate.")
    min_tokens: int | None = option(None, integer(0), "No stop may come before this many.", mode=TOP_K, neutral=0)
    temperature: float | None = option(None, real(0, LARGE), "0 is greedy.", mode=FUSED, neutral=0)
    top_k: int | None = option(
        None, integer(-1), "Keep this many likeliest tokens. 0 or -1 keeps all.", mode=TOP_K, neutral=0, is_filter=True
    )
    top_p: float | None = option(
        None,
        real(0, 1, above=True),
        "Keep the fewest tokens whose probabilities add up to this.",
        mode=TOP_K,
        neutral=1,
        is_filter=True,
    )
    min_p: float | None = option(
        None,
        real(0, 1),
        "Keep the tokens with this share of the top probability.",
        mode=TOP_K,
        neutral=0,
        is_filter=True,
    )
    seed: int | None = option(None, SEED, "Fixes the sample. By default, each call draws one.")
    n: int = option(1, integer(1, MAX_SAMPLES), "Samples per prompt.")
    stop: str | Sequence[str] | None = option(None, STRINGS, "Strings that end the output, and are left out of it.")
    stop_token_ids: Sequence[int] | None = option(None, TOKEN_IDS, "Tokens that end the output, besides EOS.")
    ignore_eos: bool = option(False, SWITCH, "Go on past EOS.")
    repetition_penalty: float | None = option(
        None, real(1 / LARGE, LARGE), "Above 1, discourages the tokens of the prompt and output.", mode=FULL, neutral=1
    )
    presence_penalty: float | None = option(
        None, real(-2, 2), "Subtracted from the logit of each token that is in the output.", mode=FULL, neutral=0
    )
    frequency_penalty: float | None = option(
        None, real(-2, 2), "Subtracted once for each time that a token is in the output.", mode=FULL, neutral=0
    )
    logit_bias: Mapping[int, float] | None = option(
        None, BIASES, 'Added to logits by token id, as in {"42": -100}. -inf bans a token.', mode=TOP_K, neutral={}
    )
    allowed_token_ids: Sequence[int] | None = option(None, TOKEN_MASK, "Only these may be generated.", mode=TOP_K)
    logprobs: int | None = option(
        None, integer(ALL_LOGPROBS), "Return each token's logprob, and this many likeliest tokens'. -1 returns all."
    )
    prompt_logprobs: int | None = option(None, integer(ALL_LOGPROBS), "Return the same for the prompt's tokens.")
    bad_words: Sequence[str] | None = option(None, WORDS, "Words that the output must not complete.")
    structured_outputs: Mapping[str, Any] | None = option(
        None, STRUCTURE, 'What the output must match: {"json": schema}, or a "regex", a "choice" or a "grammar".'
    )
    skip_special_tokens: bool = option(True, BOOLEAN, "Whether the text leaves out special tokens.")
    include_stop_str_in_output: bool = option(False, SWITCH, "Keep the stop string, or the stop token, in the text.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise OptionError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).")
        if self.structured_outputs and self.ignore_eos:
            raise OptionError("ignore_eos cannot go with structured_outputs, since only EOS may follow a whole match.")


SamplingParams.__doc__ = f"{SamplingParams.__doc__}{describe(SamplingParams)}"
SAMPLING_OPTIONS = tuple(options_of(SamplingParams))
_ON_DEVICE = {name: one for name, one in options_of(SamplingParams).items() if one.mode is not None}
# These values override a checkpoint's defaults, so that its logits and the noise alone decide each token.
UNFILTERED = {name: one.neutral for name, one in _ON_DEVICE.items() if one.mode != FUSED}


def asks_to_sample(params: SamplingParams) -> bool:
    """Returns whether an option other than the temperature is set that has an effect only on sampling."""
    has_filter = (params.top_k or 0) > 0 or (params.top_p or 1) < 1 or bool(params.min_p)
    return params.n > 1 or params.seed is not None or has_filter


def sampler_mode(params: SamplingParams) -> SamplerMode:
    """Returns the cheapest mode that supports these options."""
    values = _device_values(params)
    needs_search = values["top_k"] > SMALL_TOP_K or (values["top_p"] < 1 and not values["top_k"])
    if params.logprobs is not None or params.bad_words or needs_search:
        return FULL
    in_use = [one.mode for name, one in _ON_DEVICE.items() if one.mode and values[name] != one.neutral]
    return SamplerMode(max([TOP_K if params.structured_outputs else FUSED, *in_use]))


def sampler_arrays(params: SamplingParams, vocab_size: int) -> dict[str, np.ndarray]:
    """Returns the options that the sampler reads, as the device holds them."""
    return {name: _ON_DEVICE[name].kind.to_array(value, vocab_size) for name, value in _device_values(params).items()}


def _device_values(params: SamplingParams) -> dict[str, Any]:
    """Returns the options that the sampler reads, with the neutral value for each that is unset or has no effect."""
    values = {}
    for name, one in _ON_DEVICE.items():
        has_effect = getattr(params, name) is not None and (params.temperature or not one.is_filter)
        values[name] = getattr(params, name) if has_effect else one.neutral
    return values | {"top_k": max(values["top_k"], 0)}  # A top_k of -1 means the same as 0.


@dataclasses.dataclass(frozen=True)
class GenerationDefaults:
    """The sampling options that a checkpoint's generation config sets."""

    params: SamplingParams
    samples: bool
    eos_token_ids: tuple[int, ...]

    def apply(self, given: SamplingParams) -> SamplingParams:
        """Returns `given`, with the checkpoint's value for each field that it leaves at None."""
        merged = {
            name: value for source in (self.params, given) for name, value in vars(source).items() if value is not None
        }
        merged["logit_bias"] = {**(self.params.logit_bias or {}), **(given.logit_bias or {})}
        if given.temperature is None:
            merged["temperature"] = merged.get("temperature", 1.0) if self.samples or asks_to_sample(given) else 0.0
        # A default never contradicts what the caller asked for.
        if merged.get("min_tokens", 0) > merged.get("max_tokens", math.inf):
            merged["min_tokens"] = merged["max_tokens"] = given.max_tokens or given.min_tokens
        return SamplingParams(**merged)
