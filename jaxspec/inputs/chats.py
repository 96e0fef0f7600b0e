"""Turns a chat into tokens with the model's template. The options that shape a chat's prompt are here too."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.errors import OptionError, PromptError, brief
from jaxspec.inputs import chat_kinds
from jaxspec.inputs.text import Tokenizer, check_length, encode_chat, with_special_tokens
from jaxspec.inputs.tool_calls import CallFormat
from jaxspec.utils.options import BOOLEAN, Options, option, options_of
from jaxspec.utils.validation import as_dict, to_python

NO_AUDIO = "This model takes only text. For audio, load a NeMo SpeechLM export."
# The application writes these messages, and may use any control token in them, such as Gemma 4's <|think|>.
TRUSTED_ROLES = ("system", "developer")
READS_PARTS = re.compile(r"""\.text\b|\[["']text["']\]""")  # This matches a template that reads a part's text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """The options that go beside a prompt, and decide how a chat becomes tokens and how its reply is read."""

    tools: Sequence[Any] | None = option(
        None, chat_kinds.TOOLS, "The tools that the model may call, as JSON schemas or Python functions."
    )
    chat_template: str | None = option(
        None, chat_kinds.TEMPLATE, "Jinja text to use as the chat template, or the name of one of the model's."
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, chat_kinds.KEYWORDS, 'Variables for the chat template, such as {"enable_thinking": false}.'
    )
    add_generation_prompt: bool | None = option(
        None, BOOLEAN, "Whether the prompt opens a new assistant message. It does unless a message is continued."
    )
    continue_final_message: bool | str | None = option(
        None, chat_kinds.CONTINUED_FIELD, "Whether the output continues the chat's last message."
    )
    add_special_tokens: bool | None = option(
        None, BOOLEAN, "Whether the tokenizer adds tokens such as BOS. By default it does for a string, not for a chat."
    )
    response_template: Mapping[str, Any] | None = option(
        None, chat_kinds.RESPONSE_TEMPLATE, "How to find reasoning and tool calls in the output, in transformers' form."
    )
    sanitize_control_tokens: bool = option(
        True, BOOLEAN, "Whether a control token that a message spells out stays text, so that it cannot start a turn."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.add_generation_prompt and self.continue_final_message:
            raise OptionError(
                "add_generation_prompt starts a new message, and continue_final_message continues the last. Pass one."
            )


CHAT_OPTIONS = tuple(options_of(ChatOptions))


class AudioPlaceholder(NamedTuple):
    """The token that marks where an audio clip goes in a prompt. Its id may be outside the vocabulary."""

    tag: str
    token_id: int
    template_options: Mapping[str, Any] = {}  # These keywords are passed to the chat template.
    follows_text: bool = False  # This is True if the model was trained with a message's clips after its text.


def is_message(value: Any) -> bool:
    return isinstance(as_dict(value), Mapping)


def is_chat(prompt: Any) -> bool:
    """Takes a prompt that is known to be valid."""
    return not isinstance(prompt, str) and is_message(to_python(prompt[:1])[0])


def final_message(messages: Sequence[Any]) -> dict[str, Any]:
    """Returns the last message of a valid chat, with its text parts joined."""
    message = dict(as_dict(to_python(messages)[-1]))
    if not isinstance(content := message.get("content") or "", str):
        content = "".join(as_dict(part).get("text", "") for part in content)
    return message | {"content": content}


def variables_of(template: str) -> frozenset[str]:
    """Returns the names that a chat template reads from its caller."""
    from transformers.utils.chat_template_utils import _get_template_variables  # It knows transformers' Jinja tags.

    return _get_template_variables(template)


def encode(
    messages: Sequence[Any],
    tokenizer: Tokenizer,
    placeholder: AudioPlaceholder | None,
    options: ChatOptions,
    tools: Sequence[Any] | None,
    max_context: int,
) -> tuple[list[int], list[Any]]:
    """Returns the chat's token ids and its clips.

    transformers' own sanitizing would also turn the audio placeholder and the model's earlier <think> into text, so the
    control tokens are marked here, and transformers encodes the marked ones as text.
    """
    from transformers.utils.chat_template_utils import mark_control_tokens  # The import takes seconds.

    if not tokenizer.chat_template and not options.chat_template:
        raise PromptError(
            "This model has no chat template. Pass a string or a chat_template, or use its instruction-tuned version."
        )
    tools, keywords = options.tools if tools is None else tools, options.chat_template_kwargs or {}
    try:
        template = tokenizer.get_chat_template(options.chat_template, tools)
        if options.chat_template and "messages" not in variables_of(template):
            raise PromptError(
                f"chat_template must be Jinja text that reads messages, or the name of one of the model's templates, "
                f"not {brief(options.chat_template)}. For a file, pass its text."
            )
        # The markup of the model's own templates keeps its meaning to the model under any other template.
        templates = f"{template} {_own_templates(tokenizer)}" if options.chat_template else template
        special, control = _control_tokens(tokenizer, templates, placeholder)
        reader = _MessageReader(template, placeholder, control)
        chat = [reader.read(index, message) for index, message in enumerate(messages)]
        for message in chat:  # Marking a huge message takes seconds. A template may drop the assistant's reasoning.
            if message["role"] != "assistant" and isinstance(message["content"], str):
                check_length(message["content"], tokenizer, max_context)
        if options.sanitize_control_tokens:
            for index, message in enumerate(chat):
                if message["role"] not in TRUSTED_ROLES:
                    # The model writes markup such as <think>, but it may also repeat a user's forged turn.
                    chat[index] = mark_control_tokens(message, special if message["role"] == "assistant" else control)
            tools, keywords = mark_control_tokens(tools, special), mark_control_tokens(keywords, control)
        text = tokenizer.apply_chat_template(
            chat,
            tools=tools,
            chat_template=options.chat_template,
            add_generation_prompt=options.add_generation_prompt is not False and not options.continue_final_message,
            continue_final_message=options.continue_final_message or False,
            tokenize=False,
            **{**(placeholder.template_options if placeholder else {}), **keywords},
        )
    except PromptError:
        raise
    except Exception as error:  # A template can raise anything.
        whose = "given" if options.chat_template else "model's"
        raise PromptError(f"The {whose} chat template refused the messages: {error}") from None
    tokens = encode_chat(text, tokenizer, max_context, options.sanitize_control_tokens)
    return with_special_tokens(tokens, tokenizer) if options.add_special_tokens else tokens, reader.clips


def _own_templates(tokenizer: Tokenizer) -> str:
    templates = tokenizer.chat_template or ""
    return " ".join(templates.values()) if isinstance(templates, dict) else templates


def _control_tokens(
    tokenizer: Tokenizer, template: str, placeholder: AudioPlaceholder | None
) -> tuple[re.Pattern, re.Pattern]:
    """Returns a pattern for the special tokens, and one for those and the template's markup, such as <tool_call>.

    Neither matches the audio placeholder, which users write into their messages.
    """
    added = [
        one for one in tokenizer.added_tokens_decoder.values() if not placeholder or one.content != placeholder.tag
    ]
    special = [one.content for one in added if one.special]
    declared = template if tokenizer.chat_control_tokens is None else tokenizer.chat_control_tokens
    markup = [one.content for one in added if one.content in declared and not one.content.isspace()]
    return _any_of(special), _any_of(special + markup)


def _any_of(tokens: Iterable[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class _MessageReader:
    """Checks messages, and brings them into the form that chat templates take. It collects their `clips`."""

    def __init__(self, template: str, placeholder: AudioPlaceholder | None, control_tokens: re.Pattern):
        self.clips: list[Any] = []
        self._placeholder, self._control_tokens = placeholder, control_tokens
        self._template_reads_parts = bool(READS_PARTS.search(template))
        self._template_places_audio = placeholder is not None and placeholder.tag in template
        self._call_format = CallFormat.of(template)

    def read(self, index: int, message: Any) -> dict[str, Any]:
        message = as_dict(message)
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f'Message {index} must be a dict with a "role" and a "content", not {brief(message)}.')
        message = dict(message)
        # OpenAI's clients send an empty list for no calls, and a null content beside calls. Templates fail on both.
        if calls := message.pop("tool_calls", None):
            message["content"] = message.get("content") or ""
        if isinstance(content := message.get("content"), list | tuple):
            message["content"] = self._content([self._part(index, as_dict(part)) for part in content])
        elif not isinstance(content, str):
            raise self._content_error(index)
        return self._call_format.add(message, calls) if calls else message

    def _part(self, index: int, part: Any) -> dict[str, str]:
        if isinstance(part, Mapping) and part.get("type") == "audio":
            if self._placeholder is None:
                raise PromptError(NO_AUDIO)
            if part.keys() <= {"type", "audio", "path"}:
                # A part with neither key takes its clip from audio=.
                self.clips.extend(part[key] for key in ("audio", "path") if key in part)
                return {"type": "audio", "audio": self._placeholder.tag}
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        raise self._content_error(index)

    def _content(self, parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
        """Returns the parts themselves for a template that reads them, and otherwise their joined text."""
        if self._placeholder and self._placeholder.follows_text:
            parts.sort(key=lambda part: "audio" in part)
        texts = [part[part["type"]] for part in parts]
        if self._template_places_audio:
            return parts
        if any("audio" in part for part in parts):
            return " ".join(texts)  # NeMo joins text and placeholders with spaces.
        # A control token that spans two parts can be marked only once they are joined.
        keeps_parts = self._template_reads_parts and len(parts) > 1
        return (
            parts if keeps_parts and not self._control_tokens.search("".join(map(str.strip, texts))) else "".join(texts)
        )

    def _content_error(self, index: int) -> PromptError:
        parts = (
            'or parts like {"type": "audio", "audio": clip}' if self._placeholder else "as this model takes only text"
        )
        return PromptError(f'The "content" of message {index} must be text, {parts}.')
