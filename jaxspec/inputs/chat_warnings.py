"""Warns where a chat option has no effect on a prompt, or where a chat's meaning is unclear."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxspec.errors import JaxspecWarning, brief
from jaxspec.inputs import chats
from jaxspec.inputs.chats import ChatOptions
from jaxspec.inputs.text import Tokenizer

FOR_CHATS_ONLY = ("tools", "chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


def check(prompt: Any, tokenizer: Tokenizer, options: ChatOptions) -> None:
    """Takes a prompt that has been encoded without an error."""
    for message in _for_chat(prompt, tokenizer, options) if chats.is_chat(prompt) else _for_other(prompt, options):
        warn(message)


def warn(message: str) -> None:
    """Names the caller's own line, at whatever depth it is, so that Python shows the warning once for a batch."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = [*itertools.takewhile(lambda module: module.startswith("jaxspec."), modules)]
    warnings.warn(message, JaxspecWarning, stacklevel=len(ours) + 1)


def _for_other(prompt: Any, options: ChatOptions) -> Iterator[str]:
    if given := [name for name in FOR_CHATS_ONLY if getattr(options, name) is not None]:
        yield f"A prompt that is not a chat ignores {', '.join(given)}. Pass a list of messages."
    if options.add_special_tokens and not isinstance(prompt, str):
        yield "A prompt of token ids ignores add_special_tokens. Put the special tokens among the ids."


def _for_chat(messages: Sequence[Any], tokenizer: Tokenizer, options: ChatOptions) -> Iterator[str]:
    is_undecided = options.add_generation_prompt is None and options.continue_final_message is None
    if is_undecided and chats.final_message(messages)["role"] == "assistant":
        yield (
            "The chat ends with an assistant message, and the model will start another. Pass "
            "continue_final_message=True to continue that message, or add_generation_prompt=True to start a new one."
        )
    names = [*["tools"] * bool(options.tools), *(options.chat_template_kwargs or ())]
    if options.add_generation_prompt is False and not options.continue_final_message:
        names.append("add_generation_prompt")
    read = chats.variables_of(tokenizer.get_chat_template(options.chat_template, options.tools)) if names else ()
    for name in names:
        if name not in read:
            yield (
                f"The chat template never reads {brief(name)}, so that has no effect on the prompt. It reads "
                f"{', '.join(sorted(read))}. Check the name, or pass another chat_template."
            )
