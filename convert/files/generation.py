"""Reads a checkpoint's default sampling options and its EOS tokens."""

import math
import warnings
from typing import Any

from jaxspec.errors import CheckpointError, JaxspecWarning, OptionError
from jaxspec.sampling_params import GenerationDefaults, SamplingParams
from jaxspec.utils import validation

FILENAME = "generation_config.json"
SAME_NAME = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
LEAST_TOP_P = 1e-9  # The likeliest token of any vocabulary has a higher probability.
# These settings change transformers' output but are not implemented here. Each maps to the value that turns it off.
UNSUPPORTED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def read_defaults(
    model: str,
    settings: dict[str, Any] | None,
    fields: dict[str, Any],
    config: Any,
    tokenizer: Any,
    eos_tokens: tuple[str, ...],
) -> GenerationDefaults:
    """Takes the fields of generation_config.json, if any, those of config.json, and the text model's config.

    The `eos_tokens` that the tokenizer has end an output too.
    """
    filename, stored = _stored_settings(settings, fields)
    if ignored := [name for name, off in UNSUPPORTED.items() if stored.get(name, off) != off]:
        message = f"{filename} of {model} sets {', '.join(ignored)}, which jaxspec does not apply."
        warnings.warn(message, JaxspecWarning, stacklevel=1)
    try:
        params, samples = _sampling_params(stored, config.vocab_size), _samples(stored.get("do_sample", False))
    except (OptionError, TypeError) as error:
        raise CheckpointError(f"In {filename} of {model}: {error}") from error

    # A config may give only the end-of-text token while the tokenizer gives the end-of-turn token, so vLLM uses both.
    configured = stored.get("eos_token_id", config.eos_token_id) if filename == FILENAME else config.eos_token_id
    named = [configured, getattr(tokenizer, "eos_token_id", None)]
    named += [tokenizer.get_added_vocab().get(token) for token in eos_tokens if tokenizer is not None]
    eos = [token for one in named if one is not None for token in (one if isinstance(one, list) else [one])]
    if not all(map(validation.is_integer, eos)):
        raise CheckpointError(f"eos_token_id of {model} must be a token id or a list of them, not {eos!r}.")
    in_vocabulary = tuple(token for token in dict.fromkeys(eos) if 0 <= token < config.vocab_size)
    return GenerationDefaults(params, samples, in_vocabulary)


def _stored_settings(settings: dict[str, Any] | None, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the file that holds the settings, and those that are set. Older checkpoints have them in config.json."""
    if settings is not None:
        filename, levels = FILENAME, [settings]
    else:
        filename, levels = "config.json", [fields.get("text_config") or {}, fields]
    return filename, {name: value for level in levels for name, value in level.items() if value is not None}


def _sampling_params(stored: dict[str, Any], vocab_size: int) -> SamplingParams:
    options = {RENAMED.get(name, name): stored[name] for name in (*SAME_NAME, *RENAMED) if name in stored}
    # transformers allows these two cases: a top_p of 0 keeps the likeliest token, and the maximum beats the minimum.
    if options.get("top_p") == 0:
        options["top_p"] = LEAST_TOP_P
    if options.keys() >= {"min_tokens", "max_tokens"}:
        options["min_tokens"] = min(options["min_tokens"], options["max_tokens"])
    banned = {token: -math.inf for token in stored.get("suppress_tokens", ()) if token < vocab_size}
    return SamplingParams(logit_bias=banned, **options)


def _samples(do_sample: Any) -> bool:
    """A file that was edited by hand may hold the word in quotes."""
    return validation.boolean("do_sample", {"true": True, "false": False}.get(str(do_sample).lower(), do_sample))
