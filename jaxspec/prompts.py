"""From what users pass as a prompt to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from jaxspec.checks import is_integer, plain
from jaxspec.errors import PromptError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Tokenizer = Any  # One of transformers'.


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts in an argument, and whether it was a list of them."""
    prompts = plain(prompts)
    is_batch = isinstance(prompts, list) and bool(prompts) and isinstance(plain(prompts[0]), str | list)
    return (prompts if is_batch else [prompts]), is_batch


def encode(prompt: Any, tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    prompt = plain(prompt)
    if not isinstance(prompt, str | list):
        raise PromptError(
            f"A prompt is a string, a list of chat messages or a list of token ids, not {type(prompt).__name__}."
        )
    if prompt and (isinstance(prompt, str) or isinstance(prompt[0], Mapping)):
        if tokenizer is None:
            raise PromptError("This model has no tokenizer files, so its prompts must be lists of token ids.")
        text = prompt if isinstance(prompt, str) else _render_chat(prompt, tokenizer)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"The prompt is not valid Unicode ({error}). Check how it was decoded.") from None
        # A chat template writes its own special tokens.
        prompt = tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
    if not prompt:
        raise PromptError("The prompt is empty. Give at least one token.")
    tokens = [plain(token) for token in prompt]
    for index, token in enumerate(tokens):
        if not is_integer(token) or not 0 <= token < vocab_size:
            raise PromptError(f"Prompt token {index} is {token!r}. Token ids are integers from 0 to {vocab_size - 1}.")
    return tokens


def _render_chat(messages: list[Any], tokenizer: Tokenizer) -> str:
    if not tokenizer.chat_template:
        raise PromptError("This model has no chat template. Pass a string, or use its instruction-tuned version.")
    messages = [_text_message(index, message) for index, message in enumerate(messages)]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise PromptError(f"The model's chat template refused the messages: {error}") from error


def _text_message(index: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f'Message {index} must be a dict with a "role" and a "content", not {message!r}.')
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return {**message, "content": "".join(part["text"] for part in content)}
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise PromptError(f'The "content" of message {index} must be text: this model takes nothing else.')
    return dict(message)
