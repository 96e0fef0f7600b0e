"""Checks that a grammar fits Harmony, the chat format of gpt-oss, in which each message begins with a header."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.errors import OptionError
from jaxspec.inputs.text import Tokenizer

MARKERS = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"


class Harmony(NamedTuple):
    marker_ids: frozenset[int]
    message_id: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Harmony | None":
        """Returns None for a tokenizer of another format."""
        added = tokenizer.get_added_vocab()
        if not all(marker in added for marker in MARKERS):
            return None
        return cls(frozenset(added[marker] for marker in MARKERS), added["<|message|>"])

    def check_grammar(self, option: Mapping[str, Any], prompt: Sequence[int]) -> None:
        """Refuses a schema, regex or choice where a header must come next. A grammar can describe the headers."""
        last = next((token for token in reversed(prompt) if token in self.marker_ids), self.message_id)
        if last != self.message_id and "grammar" not in option:
            raise OptionError(
                "The whole output must match structured_outputs, but this model's Harmony format needs a header and "
                'its reasoning before the answer. To skip those, end the chat with {"role": "assistant", "content": '
                '""} and pass continue_final_message=True. Or describe the headers too, with {"grammar": ...}.'
            )
