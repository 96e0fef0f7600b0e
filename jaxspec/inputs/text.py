"""Tokenizes a prompt's text, unless it is far too long."""

from typing import Any

from jaxspec.errors import PromptError

Tokenizer = Any  # This is a transformers tokenizer.
PIECE = 2**16  # A long text is counted in pieces of this many characters.
TOKENS_PER_CUT = 64  # A cut between pieces splits a word or a special token, which adds fewer tokens than this.


def encode_string(text: str, tokenizer: Tokenizer, max_context: int, add_special_tokens: bool = True) -> list[int]:
    """Adds the tokenizer's BOS token, unless the text starts with it, as a rendered chat does."""
    check_length(text, tokenizer, max_context)
    tokens = _encode(text, tokenizer, add_special_tokens=add_special_tokens)
    repeats_bos = add_special_tokens and tokens[:1] == tokens[1:2] == tokenizer.encode("")[:1]
    return tokens[1:] if repeats_bos else tokens


def encode_chat(text: str, tokenizer: Tokenizer, max_context: int, is_marked: bool) -> list[int]:
    """Adds no special tokens, because a chat template writes its own. Marked control tokens are encoded as text."""
    check_length(text, tokenizer, max_context)
    return _encode(text, tokenizer, add_special_tokens=False, sanitize_control_tokens=is_marked)


def with_special_tokens(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """Adds what the tokenizer puts around a text, but no second BOS. transformers cannot do so for a marked chat."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = sample["input_ids"], sample["special_tokens_mask"]
    before, after = ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]
    return [*([] if tokens[: len(before)] == before else before), *tokens, *after]


def check_length(text: str, tokenizer: Tokenizer, max_context: int) -> None:
    """Refuses a long text that surely has more than `max_context` tokens. The exact check comes after tokenizing.

    A tokenizer needs hundreds of bytes for each character, so this reads only as much of the text as it must.
    """
    if len(text) <= max(max_context, PIECE):
        return
    count = 0
    for start in range(0, len(text), PIECE):
        count += len(_encode(text[start : start + PIECE], tokenizer, add_special_tokens=False)) - TOKENS_PER_CUT
        if count > max_context:
            raise too_long(f"over {max_context}", max_context)


def too_long(count: int | str, max_context: int) -> PromptError:
    return PromptError(
        f"The prompt has {count} tokens, which leaves no room for output within max_context ({max_context}). "
        "Shorten it, or raise max_context if the model allows."
    )


def _encode(text: str, tokenizer: Tokenizer, **options: bool) -> list[int]:
    try:
        text.encode()
        return tokenizer.encode(text, verbose=False, **options)
    except UnicodeEncodeError as error:
        raise PromptError(f"The prompt is not valid Unicode ({error}). Check how it was decoded.") from None
    except ValueError as error:  # Some tokenizers cannot spell a control token as text.
        raise PromptError(f"The prompt cannot be tokenized: {error}") from None
