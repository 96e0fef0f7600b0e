"""Describes Harmony, the chat format of gpt-oss, whose tokenizer comes with no response template.

A reply is a series of messages, such as `<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>`. The channel
`analysis` holds the reasoning and `final` the answer. A message with a recipient, as in `to=functions.f`, is a call.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.errors import OptionError
from jaxspec.inputs.text import Tokenizer

MARKERS = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
START, CHANNEL, MESSAGE, ANY_END = r"<\|start\|>", r"<\|channel\|>", r"<\|message\|>", r"<\|(?:end|return|call)\|>"
HEADER_TEXT = r"(?:[^<]|<\|(?:channel|constrain)\|>)*"
RECIPIENT = r" to=(?:functions\.)?(?P<name>[^\s<]+)"
# These are the two parts of any header. The output may be cut short inside either.
ROLE_PART = rf"{START}(?:assistant(?: to(?:=[^\s<]*)?\Z)?|[a-z]*\Z)"
CHANNEL_PART = rf"(?: to=[^\s<]*)?{CHANNEL}{HEADER_TEXT}(?:{MESSAGE}|\Z)"
RESPONSE_TEMPLATE = {
    # The reply begins after the prompt's last whole message, unless that is the reply's own reasoning.
    "start_anchor_pattern": rf"{START}(?!assistant{CHANNEL}analysis)(?:(?!{START}).)*?{ANY_END}",
    "fields": {
        "reasoning_content": {"open_pattern": rf"{CHANNEL}analysis\s*{MESSAGE}", "close_pattern": ANY_END},
        "tool_calls": {
            # The recipient may come before the channel or after it.
            "open_pattern": rf"(?:{RECIPIENT}\s*{CHANNEL}|{CHANNEL}\w+{RECIPIENT}){HEADER_TEXT}{MESSAGE}",
            "close_pattern": ANY_END,
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        # The content is what remains without the headers: the answer, and any commentary for the user.
        "content": {"close_pattern": f"{ROLE_PART}|{CHANNEL_PART}|{ANY_END}"},
    },
}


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
