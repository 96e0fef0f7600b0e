"""Turns the prompts that users pass into token ids and audio clips."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from jaxspec.errors import PromptError
from jaxspec.utils.validation import is_integer, to_python

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Tokenizer = Any  # This is a transformers tokenizer.
NO_AUDIO = "This model takes only text. For audio, load a NeMo SpeechLM export."


class AudioPlaceholder(NamedTuple):
    """The token that marks where an audio clip goes in a prompt. Its id may be outside the vocabulary."""

    tag: str
    token_id: int
    template_options: Mapping[str, Any] = {}  # These keywords are passed to the chat template.
    follows_text: bool = False  # This is True if the model was trained with a message's clips after its text.


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """Returns the argument as a list of prompts, and whether it was a batch rather than a single prompt."""
    prompts = to_python(prompts)
    is_batch = isinstance(prompts, list) and bool(prompts) and isinstance(to_python(prompts[0]), str | list)
    return (prompts if is_batch else [prompts]), is_batch


def clips_per_prompt(audio: Any, prompts: int, is_batch: bool) -> list[list[Any]]:
    """Returns each prompt's list of clips. `audio` is a clip or a list of clips, or for a batch a list of those."""
    if is_batch and audio is not None and (not isinstance(audio, list) or len(audio) != prompts):
        raise PromptError(
            f"audio must be a list with an entry for each of the {prompts} prompts. Use None for a text-only prompt."
        )
    each = audio if is_batch and audio is not None else [audio] * prompts
    return [[] if clips is None else clips if isinstance(clips, list) else [clips] for clips in each]


def encode(
    prompt: Any, clips: list[Any], tokenizer: Tokenizer | None, vocab_size: int, placeholder: AudioPlaceholder | None
) -> tuple[list[int], list[Any]]:
    """Returns the prompt's token ids and its clips, which come either from `clips` or from its chat messages."""
    prompt = to_python(prompt)
    if clips and placeholder is None:
        raise PromptError(NO_AUDIO)
    if not isinstance(prompt, str | list):
        raise PromptError(
            f"A prompt is a string, a list of chat messages or a list of token ids, not {type(prompt).__name__}."
        )
    if prompt and (isinstance(prompt, str) or isinstance(prompt[0], Mapping)):
        if tokenizer is None:
            raise PromptError("This model has no tokenizer files, so its prompts must be lists of token ids.")
        text, inline = (prompt, []) if isinstance(prompt, str) else _render_chat(prompt, tokenizer, placeholder)
        if clips and inline:
            raise PromptError("The clips must be either in the messages or in audio=, not in both.")
        clips = clips or inline
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"The prompt is not valid Unicode ({error}). Check how it was decoded.") from None
        # A chat template writes its own special tokens.
        prompt = tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
    if not prompt:
        raise PromptError("The prompt is empty. Give at least one token.")
    tokens = [to_python(token) for token in prompt]
    for index, token in enumerate(tokens):
        if not is_integer(token) or not (0 <= token < vocab_size or (placeholder and token == placeholder.token_id)):
            raise PromptError(f"Prompt token {index} is {token!r}. Token ids are integers from 0 to {vocab_size - 1}.")
    return tokens, clips


def _render_chat(
    messages: list[Any], tokenizer: Tokenizer, placeholder: AudioPlaceholder | None
) -> tuple[str, list[Any]]:
    if not tokenizer.chat_template:
        raise PromptError("This model has no chat template. Pass a string, or use its instruction-tuned version.")
    clips: list[Any] = []
    # A template that mentions the audio placeholder inserts it itself. For any other, it is written into the text.
    keep_parts = placeholder is not None and placeholder.tag in str(tokenizer.chat_template)
    messages = [
        _prepare_message(index, message, placeholder, clips, keep_parts) for index, message in enumerate(messages)
    ]
    options = placeholder.template_options if placeholder else {}
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options), clips
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise PromptError(f"The model's chat template refused the messages: {error}") from error


def _prepare_message(
    index: int, message: Any, placeholder: AudioPlaceholder | None, clips: list[Any], keep_parts: bool
) -> dict[str, Any]:
    """Checks a message and returns it in the form that the chat template takes. Appends its clips to `clips`."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f'Message {index} must be a dict with a "role" and a "content", not {message!r}.')
    expected = (
        'text, or parts like {"type": "audio", "audio": clip}' if placeholder else "text, as this model takes only text"
    )
    content_error = PromptError(f'The "content" of message {index} must be {expected}.')

    def checked(part: Any) -> dict[str, str]:
        if isinstance(part, Mapping) and part.get("type") == "audio":
            if placeholder is None:
                raise PromptError(NO_AUDIO)
            if part.keys() <= {"type", "audio", "path"}:
                # A part with neither key takes its clip from audio=.
                clips.extend(part[key] for key in ("audio", "path") if key in part)
                return {"type": "audio", "audio": placeholder.tag}
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        raise content_error

    content = message.get("content")
    if isinstance(content, list):
        parts = [checked(part) for part in content]
        if placeholder and placeholder.follows_text:
            parts.sort(key=lambda part: "audio" in part)
        # NeMo joins text and placeholders with spaces.
        separator = " " if any("audio" in part for part in parts) else ""
        return {**message, "content": parts if keep_parts else separator.join(part[part["type"]] for part in parts)}
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise content_error
    return dict(message)
