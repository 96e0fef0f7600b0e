"""Turns the prompts that users pass into token ids and audio clips."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxspec.errors import PromptError, brief
from jaxspec.inputs import chats, text
from jaxspec.inputs.chats import NO_AUDIO, AudioPlaceholder, ChatOptions
from jaxspec.inputs.text import Tokenizer
from jaxspec.utils.validation import is_integer, to_python

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]
DEFAULT_CHAT_OPTIONS = ChatOptions()


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """Returns the argument as a list of prompts, and whether it was a batch rather than a single prompt."""
    prompts = _unwrap_encoding(prompts)
    if not _is_list(prompts):
        return [prompts], False
    if not all(isinstance(first, str) or _is_list(first) or _is_encoding(first) for first in _items(prompts[:1])):
        return [prompts], False
    return [_unwrap_encoding(one) for one in _items(prompts)], True


def clips_per_prompt(audio: Any, prompts: int, is_batch: bool) -> list[list[Any]]:
    """Returns each prompt's list of clips. `audio` is a clip or a list of clips, or for a batch a list of those."""
    if is_batch and audio is not None and (not isinstance(audio, list) or len(audio) != prompts):
        raise PromptError(
            f"audio must be a list with an entry for each of the {prompts} prompts. Use None for a text-only prompt."
        )
    each = audio if is_batch and audio is not None else [audio] * prompts
    return [[] if clips is None else clips if isinstance(clips, list) else [clips] for clips in each]


def encode(
    prompt: Any,
    clips: list[Any],
    tokenizer: Tokenizer | None,
    vocab_size: int,
    placeholder: AudioPlaceholder | None,
    *,
    tools: Sequence[Any] | None = None,
    options: ChatOptions = DEFAULT_CHAT_OPTIONS,
    max_context: int = sys.maxsize,
) -> tuple[list[int], list[Any]]:
    """Returns the prompt's token ids and its clips, which come either from `clips` or from its chat messages.

    `tools` are a data record's, and replace those in `options`. A prompt that is far beyond `max_context` is refused
    before all of it is read.
    """
    if clips and placeholder is None:
        raise PromptError(NO_AUDIO)
    is_string = isinstance(prompt, str)
    if not is_string and not _is_list(prompt):
        raise PromptError(
            f"A prompt is a string, a list of chat messages or a list of token ids, not {type(prompt).__name__}."
        )
    if not is_string and len(prompt) > max_context:  # Each message takes at least one token too.
        raise text.too_long(f"at least {len(prompt)}", max_context)
    prompt = prompt if is_string else to_python(prompt)
    if prompt and (is_string or chats.is_message(prompt[0])):
        if tokenizer is None:
            raise PromptError("This model has no tokenizer files, so its prompts must be lists of token ids.")
        if is_string:
            prompt = text.encode_string(prompt, tokenizer, max_context, options.add_special_tokens is not False)
        else:
            prompt, inline = chats.encode(prompt, tokenizer, placeholder, options, tools, max_context)
            if clips and inline:
                raise PromptError("The clips must be either in the messages or in audio=, not in both.")
            clips = clips or inline
    return _checked_ids(prompt, vocab_size, placeholder), clips


def _checked_ids(prompt: Sequence[Any], vocab_size: int, placeholder: AudioPlaceholder | None) -> list[int]:
    if not prompt:
        raise PromptError("The prompt is empty. Give at least one token.")
    tokens = [to_python(token) for token in prompt]
    for index, token in enumerate(tokens):
        if not is_integer(token) or not (0 <= token < vocab_size or (placeholder and token == placeholder.token_id)):
            raise PromptError(
                f"Prompt token {index} is {brief(token)}. Token ids are integers from 0 to {vocab_size - 1}."
            )
    return tokens


def _is_list(value: Any) -> bool:
    """Returns whether `to_python` would give a list, without building one."""
    return isinstance(value, list | tuple | range) or (hasattr(value, "tolist") and getattr(value, "ndim", 1) != 0)


def _items(values: Any) -> Any:
    """Returns the items as Python values. The rows of a matrix stay arrays, as they may be too long to convert."""
    return values if getattr(values, "ndim", 1) > 1 else to_python(values)


def _is_encoding(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def _unwrap_encoding(value: Any) -> Any:
    """Returns the ids in a tokenizer's result, such as a `BatchEncoding`, without their padding."""
    if not _is_encoding(value):
        return value
    if others := value.keys() & {"pixel_values", "pixel_values_videos", "input_features", "inputs_embeds"}:
        raise PromptError(f"The prompt holds {min(others)}, but only its input_ids can be used.")
    mask = value.get("attention_mask")
    return value["input_ids"] if mask is None else _without_padding(to_python(value["input_ids"]), to_python(mask))


def _without_padding(ids: Any, mask: Any) -> list[Any]:
    if not (isinstance(ids, list) and isinstance(mask, list) and len(ids) == len(mask)):
        raise PromptError("The prompt's input_ids and attention_mask must be lists or arrays of the same shape.")
    if ids and _is_list(ids[0]):
        return [_without_padding(to_python(row), to_python(kept)) for row, kept in zip(ids, mask, strict=True)]
    return [token for token, is_kept in zip(ids, mask, strict=True) if is_kept]
