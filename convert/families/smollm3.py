"""Says how SmolLM3 writes its reasoning and its tool calls, which its tokenizer's files leave out."""

from typing import Any

from jaxspec.convert.files.tokenizer import Overrides

RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {},
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


def tokenizer(config: Any) -> Overrides:
    return Overrides(response_template=RESPONSE_TEMPLATE)
