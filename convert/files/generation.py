"""Reads generation_config.json."""

import math
import warnings
from typing import Any

from jaxspec.convert.files.source import Source
from jaxspec.errors import CheckpointError, JaxspecWarning, OptionError
from jaxspec.sampling_params import GenerationDefaults, SamplingParams
from jaxspec.utils.validation import is_integer

FILENAME = "generation_config.json"
SAME_NAME = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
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


def read_generation_defaults(source: Source, config: Any, tokenizer: Any) -> GenerationDefaults:
    stored = source.read_json(FILENAME) if source.has(FILENAME) else {}
    stored = {name: value for name, value in stored.items() if value is not None}
    if ignored := [name for name, off in UNSUPPORTED.items() if stored.get(name, off) != off]:
        message = f"{FILENAME} of {source.name} sets {', '.join(ignored)}, which jaxspec does not apply."
        warnings.warn(message, JaxspecWarning, stacklevel=1)

    options = {RENAMED.get(name, name): stored[name] for name in (*SAME_NAME, *RENAMED) if name in stored}
    try:
        banned = {token: -math.inf for token in stored.get("suppress_tokens", ()) if token < config.vocab_size}
        params = SamplingParams(logit_bias=banned, **options)
    except (OptionError, TypeError) as error:
        raise CheckpointError(f"In {FILENAME} of {source.name}: {error}") from error

    # config.json may give only the end-of-text token, while the tokenizer gives the end-of-turn token, so use both.
    fallback = [config.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
    named = [stored["eos_token_id"]] if "eos_token_id" in stored else fallback
    eos = [token for one in named if one is not None for token in (one if isinstance(one, list) else [one])]
    if not all(map(is_integer, eos)):
        raise CheckpointError(f"eos_token_id of {source.name} must be a token id or a list of them, not {eos!r}.")
    in_vocabulary = tuple(token for token in dict.fromkeys(eos) if 0 <= token < config.vocab_size)
    return GenerationDefaults(params, bool(stored.get("do_sample")), in_vocabulary)
