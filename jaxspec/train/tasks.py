"""Turns records into token ids for the target to answer or to read."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jaxspec.errors import PromptError, TrainingError
from jaxspec.inputs import prompts
from jaxspec.inputs.data_files import PIECE
from jaxspec.inputs.records import Record, as_prompt
from jaxspec.train.seed_prompts import opening
from jaxspec.train.teacher import Task

WRITTEN_TOKENS = 288  # The length of a text that the target writes itself, and the most that it adds to a prompt.
LONGEST_CHAT = 2**20  # Characters. A tokenizer takes hundreds of bytes for each.


def self_written(seed: int, tokenizer: Any, vocab_size: int, context: int) -> Iterator[Task]:
    """They run on past EOS, into the answer and further turns, and all end together, so the batch stays full."""
    length = min(WRITTEN_TOKENS, context)
    for index in itertools.count():
        tokens = opening(index, seed, tokenizer, vocab_size)[-(context // 2) :]
        yield Task(tokens, min(max(length - len(tokens), length // 2), context - len(tokens)), ignore_eos=True)


def check(records: Iterable[Record], tokenizer: Any, vocab_size: int) -> None:
    """Finds now what would stop a run half way. Tokenizing takes long, so chats of one form are tried only once."""
    forms = set()
    for content, _, place in records:
        if isinstance(content, list) and isinstance(content[0], dict):
            content = [one | {"content": "."} if isinstance(one["content"], str) else one for one in content]
            if (form := hash(repr(content))) in forms:
                continue
            forms.add(form)
        _encode("." if isinstance(content, str) else content, place, tokenizer, vocab_size)


def from_records(records: Iterable[Record], tokenizer: Any, vocab_size: int, context: int) -> Iterator[Task]:
    """A long prompt keeps its end. A long text is cut into pieces."""
    answer = min(WRITTEN_TOKENS, context // 2)
    for content, is_prompt, place in records:
        pieces: list[Any] = [content]
        if isinstance(content, str):
            pieces = [content[start : start + 2 * PIECE] for start in range(0, len(content), 2 * PIECE)]
        for tokens in (_encode(piece, place, tokenizer, vocab_size) for piece in pieces):
            if is_prompt:
                yield Task(tokens[answer - context :], answer)
            else:
                yield from (Task(tokens[at : at + context - 1], 0) for at in range(0, len(tokens), context - 1))


def _encode(content: Any, place: str, tokenizer: Any, vocab_size: int) -> list[int]:
    if isinstance(content[0], dict):
        each = LONGEST_CHAT // len(content) + 1
        if sum(len(one["content"] or "") for one in content) > LONGEST_CHAT:
            content = [one | {"content": one["content"] and one["content"][-each:]} for one in content]
    try:
        return prompts.encode(as_prompt(content, tokenizer), [], tokenizer, vocab_size, None)[0]
    except PromptError as error:
        raise TrainingError(f"{place} cannot be used. {error}") from None
