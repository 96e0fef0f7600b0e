"""Maps the tensor names of gpt-oss, and describes its chat format, Harmony, which its tokenizer's files leave out.

A reply is a series of messages, such as `<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>`. The channel
`analysis` holds the reasoning and `final` the answer. A message with a recipient, as in `to=functions.f`, is a call.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.files.tokenizer import Overrides
from jaxspec.convert.names import WeightMapping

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


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    """The names are Llama's, but the stacks of experts are [experts, inputs, outputs]."""
    return dataclasses.replace(llama.names(config, stored), transposed=r".*\.experts\.(gate_up|down)_proj")


def tokenizer(config: Any) -> Overrides:
    """A call ends the reply, since the tool must answer it. The published config.json lists only <|return|>."""
    return Overrides(eos_tokens=("<|call|>",), response_template=RESPONSE_TEMPLATE)
