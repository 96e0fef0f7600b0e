"""Turns an output into a chat message, with transformers' response parser where there is a response template."""

import bisect
import contextlib
import copy
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.engine.harmony import Harmony
from jaxspec.errors import OptionError
from jaxspec.inputs import chat_warnings, chats
from jaxspec.inputs.chats import ChatOptions
from jaxspec.inputs.text import Tokenizer
from jaxspec.structured.compiler import THOUGHT_MARKERS, GrammarCompiler

EMPTY_MESSAGE = {"role": "assistant", "content": "", "reasoning_content": None, "tool_calls": None}
OTHER_REASONING_NAMES = ("thinking", "reasoning")  # Some response templates give reasoning_content these names.
PROMPT_END = 32  # The search for the start of the assistant's turn reads this many prompt tokens at first.


class Output(NamedTuple):
    text: str  # This is the content if nothing is parsed.
    token_ids: list[int]
    dropped: str  # The tokens' text ends with this, and the message leaves it out: a stop string or a stop token.
    is_cut_short: bool  # Something other than the model's own EOS ended the output.


class MessageParsers:
    """Makes the `MessageParser` for each prompt of one model."""

    def __init__(self, tokenizer: Tokenizer | None, grammars: GrammarCompiler | None = None):
        self._tokenizer: Tokenizer = tokenizer
        self._grammars = grammars
        self._loaded: tuple[Any, Any] = (None, None)  # These are the latest response template and its compiled form.

    def for_prompt(
        self, prompt: Any, tokens: list[int], options: ChatOptions, grammar: Mapping[str, Any] | None = None
    ) -> "MessageParser | None":
        if self._tokenizer is None:
            if options.response_template:
                raise OptionError("response_template needs a tokenizer, and this model has none.")
            return None
        given = options.response_template or getattr(self._tokenizer, "response_template", None)
        if grammar and self._harmony:
            self._harmony.check_grammar(grammar, tokens)
        template, is_chat = self._load(given), chats.is_chat(prompt)
        if options.tools and is_chat and not given:
            chat_warnings.warn(
                'This model has no response template, so its tool calls stay in message["content"]. '
                "Pass response_template to have them parsed."
            )
        parser = MessageParser(template, self._decoder if template else None, options.tools, tokens)
        if grammar:
            parser = dataclasses.replace(parser, split_thought=functools.partial(self._split_thought, tokens))
            if options.tools and "grammar" not in grammar:
                chat_warnings.warn(
                    "The whole output must match structured_outputs, so the model cannot call its tools in its usual "
                    'way. To constrain a call, describe it with {"grammar": ...}.'
                )
        if is_chat and options.continue_final_message:
            field = "content" if options.continue_final_message is True else options.continue_final_message
            start = self._start_of_message(chats.final_message(prompt), field, tokens)
            template = template if start["role"] == "assistant" else None
            return dataclasses.replace(parser, template=template, start=start, field=field)
        # Without a generation prompt, the prompt's last assistant turn is an earlier one.
        return dataclasses.replace(parser, prompt=[]) if is_chat and options.add_generation_prompt is False else parser

    @functools.cached_property
    def _harmony(self) -> Harmony | None:
        return Harmony.of(self._tokenizer)

    @functools.cached_property
    def _decoder(self) -> Any:
        """This takes milliseconds to build for a model with many special tokens, so all outputs share it."""
        from transformers.utils.chat_parsing.token_ids import TokenIdDecoder

        return TokenIdDecoder(self._tokenizer) if self._tokenizer.is_fast else _PlainDecoder(self._tokenizer)

    def _split_thought(self, prompt: list[int], output: Output) -> dict[str, str]:
        """Returns the fields of a constrained output that has a thought. Its grammar has fixed where that ends."""
        if not self._grammars or not (length := self._grammars.thought_length(prompt, output.token_ids)):
            return {}
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        thought, answer = decode(output.token_ids[:length]), decode(output.token_ids[length:])
        for marker in itertools.chain(*THOUGHT_MARKERS):
            thought = thought.lstrip().removeprefix(marker).removesuffix(marker)
        return {"reasoning_content": thought.strip(), "content": answer.removesuffix(output.dropped).lstrip()}

    def _load(self, template: Any) -> Any:
        if not template:
            return None
        from transformers.utils.chat_parsing.response_templates import load_response_template

        if template != (loaded := self._loaded)[0]:
            try:
                self._loaded = loaded = copy.deepcopy(template), load_response_template(template)
            except (ValueError, TypeError) as error:  # A model with a bad template can still generate.
                chat_warnings.warn(f"The model's response template is not valid, so messages are not parsed: {error}")
                return None
        return loaded[1]

    def _start_of_message(self, message: Mapping[str, Any], field: str, tokens: list[int]) -> dict[str, Any]:
        # A template may trim the message, and the model then writes the space itself.
        is_trimmed = not self._tokenizer.decode(tokens[-PROMPT_END:], clean_up_tokenization_spaces=False)[-1:].isspace()
        start = {key: value for key, value in message.items() if value is not None}
        return start | {field: start[field].rstrip() if is_trimmed else start[field]}


@dataclasses.dataclass(frozen=True)
class MessageParser:
    """Parses the outputs of one prompt. Without a template, their text is the content."""

    template: Any = None  # This is a compiled response template.
    decoder: Any = None
    tools: Sequence[Any] | None = None  # Their schemas give the types of a call's arguments.
    prompt: Sequence[int] = ()
    start: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The output continues this message.
    field: str = "content"  # The output continues this field of `start`.
    split_thought: Callable[[Output], dict[str, str]] | None = None  # With a grammar, this needs no template.

    def parse(self, output: Output) -> dict[str, Any]:
        """Never raises: an output that does not fit the template becomes the content."""
        if self.template:
            with contextlib.suppress(Exception):  # A template's content parsers can raise anything.
                return self._parse_tokens(output)
        if self.split_thought and not self.start and (fields := self.split_thought(output)):
            return EMPTY_MESSAGE | fields
        return EMPTY_MESSAGE | dict(self.start) | {self.field: self.start.get(self.field, "") + output.text}

    def _parse_tokens(self, output: Output) -> dict[str, Any]:
        """A call that is unfinished or malformed goes to the content as text, with all that follows it."""
        from transformers.utils.chat_parsing.token_ids import strip_markers

        whole = self._decode_turn(output.token_ids)
        end = _start_of_ending(whole, output.dropped)
        field = self.template.fields.get("tool_calls")
        calls = [*field.open_re.finditer(whole, 0, end)] if field and field.open_re else []
        is_unfinished = False
        if calls and field.close_re:
            closing = field.close_re.search(whole, calls[-1].end())
            end = max(end, closing.end()) if closing else end  # The stop string may be what closes the call.
            is_unfinished = output.is_cut_short and not closing

        cut, parsed = end, self._try_parsing(whole[:end])
        # Some formats of call parse even when their last arguments are missing.
        if not parsed or (is_unfinished and parsed.last_field == "tool_calls"):
            good = bisect.bisect(calls, False, key=lambda call: not self._try_parsing(whole[: call.start()]))
            cut = calls[good - 1].start() if good else 0
            parsed = self._try_parsing(whole[:cut])
        if not parsed:
            raise ValueError("The output lacks a field that the template requires.")
        message = EMPTY_MESSAGE | parsed.message
        if rest := whole[cut:end].lstrip():
            message["content"] = "\n".join(filter(None, [message["content"], rest]))
        for name in OTHER_REASONING_NAMES:
            if not message["reasoning_content"]:
                message["reasoning_content"] = message.pop(name, None)
        return strip_markers(message)

    def _decode_turn(self, token_ids: list[int]) -> str:
        """Returns the assistant's turn, which the prompt may have begun. Spelt-out control tokens are marked."""
        count = PROMPT_END
        while True:
            decoder = copy.copy(self.decoder)
            decoder.flush()  # This gives the copy a state of its own.
            prefix = decoder.feed(list(self.prompt[-count:]))
            anchors = [*self.template.start_anchor_re.finditer(prefix)]
            if anchors:
                return prefix[anchors[-1].end() :] + decoder.feed(token_ids) + decoder.flush()
            if count >= len(self.prompt):
                decoder.flush()  # The decoder may still hold the prompt's last characters.
                return self.start.get(self.field, "") + decoder.feed(token_ids) + decoder.flush()
            count *= 8

    def _try_parsing(self, text: str) -> "_Parsed | None":
        from transformers.utils.chat_parsing import ResponseParser

        parser = ResponseParser(self.template, prefix="", tools=self.tools)
        try:
            events = parser.feed(text)
            message, last_events = parser.finalize()
            if calls := message.get("tool_calls"):
                message["tool_calls"] = _checked_calls(calls)
        except (ValueError, TypeError, KeyError):
            return None
        regions = [event for event in events + last_events if event["type"] == "region_close"]
        for name, field in self.template.fields.items():
            # The parser keeps only a field's last region, which would lose the text before a call.
            values = [region["value"] for region in regions if region["field"] == name and region["value"]]
            if values and not field.repeats and all(isinstance(value, str) for value in values):
                message[name] = "\n".join(values)
        return _Parsed(message, regions[-1]["field"] if regions else None)


class _Parsed(NamedTuple):
    message: dict[str, Any]
    last_field: str | None  # The text ends in this field.


class _PlainDecoder(NamedTuple):
    """Stands in for transformers' `TokenIdDecoder`, which needs a fast tokenizer."""

    tokenizer: Tokenizer

    def feed(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def flush(self) -> str:
        return ""


def _checked_calls(calls: Any) -> list[dict[str, Any]]:
    """A model may write any value where a call belongs, but the next turn's template needs a call with a name."""
    calls = json.loads(json.dumps(calls if isinstance(calls, list) else [calls]))
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("A call has no name.")
    return calls


def _start_of_ending(text: str, ending: str) -> int:
    """The text may hold markers between the characters of its `ending`, and an unfinished character after them."""
    start = len(text)
    for character in reversed(ending):
        if (found := text.rfind(character, 0, start)) >= 0:
            start = found
    return start
