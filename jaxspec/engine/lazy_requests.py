"""Turns an iterable of prompts into requests, one prompt at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from jaxspec.engine.input_processor import InputProcessor, read_options
from jaxspec.errors import OptionError, PromptError, brief
from jaxspec.inputs.prompts import split_batch
from jaxspec.sampling_params import SamplingParams
from jaxspec.scheduler.request import Request


def lazy_requests(
    input_processor: Callable[[], InputProcessor], prompts: Any, params: Any, options: dict[str, Any]
) -> Iterator[tuple[int, list[Request]]]:
    """Checks the arguments of `as_completed` now, and returns an iterator of each prompt's index and samples.

    The input processor is looked up for each prompt, because keeping it would keep the weights of a closed engine.
    """
    if isinstance(prompts, Mapping) and (batch := split_batch(prompts))[1]:  # A tokenizer's result may be a batch.
        prompts = batch[0]
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise PromptError(f"as_completed takes an iterable of prompts, not {brief(prompts)}. Put one prompt in a list.")
    is_shared = isinstance(params, SamplingParams) or not isinstance(params, Iterable)
    if isinstance(prompts, Sized) and isinstance(params, Sized) and len(prompts) != len(params):
        raise OptionError(f"There are {len(prompts)} prompts and {len(params)} SamplingParams. Give one for each.")
    # A keyword may be an iterator, so it is read only once.
    (checked,), chat_options = read_options(params if is_shared else None, options, 1)
    options = {name: (vars(checked) | vars(chat_options))[name] for name in options}

    def requests() -> Iterator[tuple[int, list[Request]]]:
        each = itertools.repeat(checked) if is_shared else iter(params)
        for index, prompt in enumerate(prompts):
            try:
                if not isinstance(given := next(each, None), SamplingParams):
                    raise OptionError("params has no SamplingParams for it. Give one, or one for each prompt.")
                if len(batch := split_batch(prompt)[0]) != 1:
                    raise PromptError(f"It is a list of {len(batch)} prompts. Give them one at a time.")
                (samples,) = input_processor().make_requests(batch[0], given, **options)
            except (PromptError, OptionError) as error:
                raise type(error)(f"Prompt {index}: {error}") from None
            yield index, samples

    return requests()
