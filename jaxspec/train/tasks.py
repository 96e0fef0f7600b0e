"""Turns records into token ids for the target to answer or to read."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jaxspec import prompts
from jaxspec.errors import PromptError, TrainingError
from jaxspec.records import PIECE, Record
from jaxspec.train.openings import opening
from jaxspec.train.teacher import Task

WRITTEN_TOKENS = 288  # The length of a text that the target writes itself, and the most that it adds to a prompt.


def self_written(seed: int, tokenizer: Any, vocab_size: int, context: int) -> Iterator[Task]:
    """They run on past EOS, into the answer and further turns, and all end together, so the batch stays full."""
    length = min(WRITTEN_TOKENS, context)
    for index in itertools.count():
        tokens = opening(index, seed, tokenizer, vocab_size)[-(context // 2) :]
        yield Task(tokens, min(max(length - len(tokens), length // 2), context - len(tokens)), ignore_eos=True)


def from_records(records: Iterable[Record], tokenizer: Any, vocab_size: int, context: int) -> Iterator[Task]:
    """A long prompt keeps its end. A long text is cut into pieces."""
    answer = min(WRITTEN_TOKENS, context // 2)
    for content, is_prompt, place in records:
        pieces: list[Any] = [content]
        if isinstance(content, str):
            pieces = [content[start : start + 2 * PIECE] for start in range(0, len(content), 2 * PIECE)]
        elif isinstance(content[0], dict) and tokenizer is not None and not tokenizer.chat_template:
            pieces = ["\n\n".join(str(message["content"]) for message in content)]
        for piece in pieces:
            try:
                tokens, _ = prompts.encode(piece, [], tokenizer, vocab_size, None)
            except PromptError as error:
                raise TrainingError(f"{place} cannot be used. {error}") from None
            if is_prompt:
                yield Task(tokens[answer - context :], answer)
            else:
                yield from (
                    Task(tokens[start : start + context - 1], 0) for start in range(0, len(tokens), context - 1)
                )
