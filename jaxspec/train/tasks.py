"""Turns records or seed prompts into tasks: token ids that the target continues, or only prefills."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jaxspec.errors import PromptError, TrainingError
from jaxspec.inputs.data_files import PIECE
from jaxspec.inputs.records import Record, encode
from jaxspec.train.seed_prompts import seed_prompt
from jaxspec.train.teacher import Task

# A text from a seed prompt has this many tokens, and an answer to a user's prompt has at most this many.
GENERATED_TOKENS = 288
# A longer chat is truncated, because a tokenizer needs hundreds of bytes of memory for each character.
MAX_CHAT_CHARACTERS = 2**20


def from_seed_prompts(seed: int, tokenizer: Any, vocab_size: int, context: int) -> Iterator[Task]:
    """Yields endless tasks that continue seed prompts.

    They ignore EOS, so the target also generates the answer and further turns. They normally end at the same length, so
    the batch stays full.
    """
    length = min(GENERATED_TOKENS, context)
    for index in itertools.count():
        tokens = seed_prompt(index, seed, tokenizer, vocab_size)[-(context // 2) :]
        yield Task(tokens, min(max(length - len(tokens), length // 2), context - len(tokens)), ignore_eos=True)


def check(records: Iterable[Record], tokenizer: Any, vocab_size: int) -> None:
    """Raises now for any record that would stop the run halfway.

    Tokenizing is slow, so text is replaced by a placeholder, and chats with the same structure are tried only once.
    """
    seen_structures = set()
    for record in records:
        content = record.content
        if isinstance(content, list) and isinstance(content[0], dict):
            content = [
                message | {"content": "."} if isinstance(message["content"], str) else message for message in content
            ]
            if (structure := hash(repr((content, record.tools, record.chat_template_kwargs)))) in seen_structures:
                continue
            seen_structures.add(structure)
        _encode("." if isinstance(content, str) else content, record, tokenizer, vocab_size)


def from_records(records: Iterable[Record], tokenizer: Any, vocab_size: int, context: int) -> Iterator[Task]:
    """Yields the records' tasks. A prompt that is too long loses its start, and a long text is split into pieces."""
    answer_tokens = min(GENERATED_TOKENS, context // 2)
    for record in records:
        pieces: list[Any] = [record.content]
        if isinstance(content := record.content, str):
            pieces = [content[start : start + 2 * PIECE] for start in range(0, len(content), 2 * PIECE)]
        for tokens in (_encode(piece, record, tokenizer, vocab_size) for piece in pieces):
            if record.is_prompt:
                yield Task(tokens[answer_tokens - context :], answer_tokens)
            else:
                yield from (Task(tokens[at : at + context - 1], 0) for at in range(0, len(tokens), context - 1))


def _encode(content: Any, record: Record, tokenizer: Any, vocab_size: int) -> list[int]:
    """`content` stands for the record's own, of which it may be a piece."""
    if isinstance(content[0], dict):
        per_message = MAX_CHAT_CHARACTERS // len(content) + 1
        if sum(len(message["content"] or "") for message in content) > MAX_CHAT_CHARACTERS:
            content = [
                message | {"content": message["content"] and message["content"][-per_message:]} for message in content
            ]
    try:
        return encode(record._replace(content=content), tokenizer, vocab_size)
    except PromptError as error:
        raise TrainingError(f"{record.location} cannot be used. {error}") from None
