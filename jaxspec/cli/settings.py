"""The flags that `generate` and `chat` share, and the options that they stand for."""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxspec.cli.options import add_chat_options, add_engine_options, add_sampling_options
from jaxspec.config import ENGINE_OPTIONS
from jaxspec.engine.engine import Engine
from jaxspec.errors import OptionError
from jaxspec.inputs.chats import CHAT_OPTIONS, ChatOptions
from jaxspec.sampling_params import SAMPLING_OPTIONS, SamplingParams

# Each of these flags stands for this key of `structured_outputs`.
GRAMMAR_FLAGS = {"json_schema": "json", "regex": "regex", "choice": "choice"}


class Settings(NamedTuple):
    model: str
    params: SamplingParams
    engine_options: dict[str, Any]
    chat_options: dict[str, Any]
    system: str | None
    raw: bool

    def load_engine(self) -> Engine:
        engine = Engine(self.model, **self.engine_options)
        if self.system is not None and not self.uses_template(engine):
            raise OptionError("--system needs a chat template, and this model has none. Put the text in the prompt.")
        return engine

    def check_options(self, engine: Engine) -> None:
        """Raises now for an option that no prompt could use, such as a bad grammar or a file's name as the template."""
        engine.input_processor.check_params(self.params)
        if (template := self.chat_options.get("chat_template")) and self.uses_template(engine):
            engine.input_processor.encode([{"role": "user", "content": "a"}], [], ChatOptions(chat_template=template))

    def uses_template(self, engine: Engine) -> bool:
        has_template = engine.tokenizer is not None and engine.tokenizer.chat_template
        return not self.raw and bool(has_template or self.chat_options.get("chat_template"))

    def with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the messages after that of --system, unless they have a system message of their own."""
        if self.system is None or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.system}, *messages]


def add_settings(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--json-schema", metavar="SCHEMA", help="the output is JSON that matches this schema: a file, or JSON itself")
    add("--regex", help="the output matches this regular expression")
    add("--choice", nargs="+", action="extend", metavar="TEXT", help="the output is one of these")
    add_chat_options(command)
    add_engine_options(command)
    add_sampling_options(command)


def read_settings(args: dict[str, Any]) -> Settings:
    """Checks the flags, so that a bad one fails before the weights load."""
    sampling, engine_options, chat_options = (
        {name: args[name] for name in names if name in args}
        for names in (SAMPLING_OPTIONS, ENGINE_OPTIONS, CHAT_OPTIONS)
    )
    if len(given := [name for name in (*GRAMMAR_FLAGS, "structured_outputs") if name in args]) > 1:
        raise OptionError(f"--{given[0]} cannot go with --{given[1]}. Give one of them.".replace("_", "-"))
    for name in args.keys() & GRAMMAR_FLAGS:
        value = _schema_text(args[name]) if name == "json_schema" else args[name]
        sampling["structured_outputs"] = {GRAMMAR_FLAGS[name]: value}
    if "system" in args and "raw" in args:
        raise OptionError("--system cannot go with --raw, which uses no chat template. Put the text in the prompt.")
    ChatOptions(**chat_options)
    params = SamplingParams(**sampling)
    return Settings(args["model"], params, engine_options, chat_options, args.get("system"), "raw" in args)


def _schema_text(given: str) -> str:
    if given.lstrip().startswith("{"):
        return given
    try:
        return Path(os.path.expanduser(given)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise OptionError(f"--json-schema must be a JSON object or a file that holds one: {error}") from None
