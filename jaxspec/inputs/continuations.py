"""Turns the continuations that users pass into the token ids that follow a prompt's."""

from typing import Any

from jaxspec.errors import PromptError, brief
from jaxspec.inputs.chats import AudioPlaceholder
from jaxspec.inputs.text import Tokenizer, encode_chat
from jaxspec.utils.validation import is_integer, to_python

TAIL_TOKENS = 32  # A continuation is tokenized after the text of this many of the prompt's last tokens.
# Where it would merge with that text, it follows one of these. On its own, SentencePiece would add a space before it.
SEPARATORS = ("\n", "a")


def as_list(continuations: Any) -> list[Any]:
    if not isinstance(listed := to_python(continuations), list):
        raise PromptError(f"The continuations must be a list, even if there is only one, not {brief(continuations)}.")
    return listed


def encode(
    continuation: Any,
    prompt: list[int],
    tokenizer: Tokenizer | None,
    vocab_size: int,
    placeholder: AudioPlaceholder | None,
    max_context: int,
) -> list[int]:
    """Returns the token ids of a string or a list of ids, as they follow the prompt's, which never change."""
    audio_id = placeholder.token_id if placeholder else None
    if isinstance(continuation, str):
        if tokenizer is None:
            raise PromptError("This model has no tokenizer files, so its continuations must be lists of token ids.")
        tail = [token for token in prompt[-TAIL_TOKENS:] if token != audio_id]
        continuation = _encode_after(tail, continuation, tokenizer, max_context)
    if not isinstance(listed := to_python(continuation), list):
        raise PromptError(f"A continuation is a string or a list of token ids, not {brief(continuation)}.")
    if not listed:
        raise PromptError("It is empty, and its logprob of 0 would beat any other. Give at least one token.")
    tokens = [to_python(token) for token in listed]
    for index, token in enumerate(tokens):
        if not is_integer(token) or not (0 <= token < vocab_size or token == audio_id):
            raise PromptError(f"Token {index} is {brief(token)}. Token ids are integers from 0 to {vocab_size - 1}.")
    if audio_id in tokens:
        raise PromptError("It holds the audio token, but only a prompt can have clips.")
    return tokens


def _encode_after(tail: list[int], text: str, tokenizer: Tokenizer, max_context: int) -> list[int]:
    for before in filter(None, (tokenizer.decode(tail, clean_up_tokenization_spaces=False), *SEPARATORS)):
        head, joined = (encode_chat(one, tokenizer, max_context, False) for one in (before, before + text))
        if joined[: len(head)] == head:
            return joined[len(head) :]
    raise PromptError("The tokenizer merges it with any text before it. Pass its token ids instead.")
