"""Reads the prompts for `benchmark` and `check`, and holds the built-in ones."""

import itertools
from collections.abc import Iterator
from typing import Any

from jaxspec.engine.engine import Engine
from jaxspec.errors import PromptError
from jaxspec.inputs import records
from jaxspec.inputs.data_files import are_paths
from jaxspec.inputs.records import Data, Record, as_prompt
from jaxspec.sampling_params import SamplingParams

NOTICE = (
    "The town library will close for repairs from 3 March until 21 April. A storm in January damaged the roof above "
    "the children's room, and the council has approved 48,000 pounds for the work. While the building is closed, a van "
    "will stop at the market square on Tuesdays and Saturdays, where readers can collect the books that they have "
    "reserved. No fines will be charged for late returns in that time. The homework club moves to the primary school, "
    "and the local history archive can be seen by appointment at the town hall."
)
# Acceptance depends on the kind of text, so each prompt is of a different kind.
BUILT_IN = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
    f"Summarise this notice.\n\n{NOTICE}",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Translate into French: The bakery opens at six, and the bread is usually gone by noon.",
)


def read_questions(given: Any, limit: int | None, *, strings_are_text: bool = False) -> list[Record]:
    """Returns up to `limit` prompts, or the built-in ones if `given` is None.

    The formats are those of training data, except that a text file holds one prompt on each line, and that a chat's
    final assistant message is dropped. With `strings_are_text`, a string in a list is text to continue and not a user's
    message.
    """
    if strings_are_text and isinstance(given, list | tuple) and not are_paths(given):
        given = [{"text": one} if isinstance(one, str) else one for one in given]
    questions = [*itertools.islice(_questions(BUILT_IN if given is None else given), limit)]
    if not questions:
        raise PromptError("There are no prompts. Give at least one, or leave the option out to use the built-in ones.")
    return questions


def encode(engine: Engine, question: Record, params: SamplingParams) -> list[int]:
    """Returns a prompt's token ids. It raises for a bad prompt, so callers can check them all before timing any."""
    try:
        if question.is_chat and (question.tools or question.chat_template_kwargs):
            prompt = records.encode(question, engine.tokenizer, engine.loaded.target.vocab_size)
        else:
            prompt = as_prompt(question.content, engine.tokenizer, question.tools)
        ((request,),) = engine.input_processor.make_requests(prompt, params)
        if request.audio:
            raise PromptError("benchmark and check do not accept audio.")
    except PromptError as error:
        raise PromptError(f"{question.location} cannot be used. {error}") from None
    return request.tokens


def _questions(given: Any) -> Iterator[Record]:
    for record in Data(given, lines_are_prompts=True):
        content: Any = record.content
        is_answered = record.is_chat and len(content) > 1 and content[-1]["role"] == "assistant"
        yield record._replace(content=content[:-1] if is_answered else content, is_prompt=True)
