"""Talk with a model, turn by turn."""

import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import Any

from jaxspec.cli.printing import print_legend, print_stream, print_summary, report
from jaxspec.cli.settings import add_settings, read_settings
from jaxspec.errors import OptionError, PromptError

CLEAR = "/clear"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = f"Each line is a message. {CLEAR} starts a new chat, Ctrl-C drops an answer, and Ctrl-D quits."
    command.add_argument("model", help="a hub id or a folder")
    add_settings(command)


def run(args: dict[str, Any]) -> int:
    settings = read_settings(args)
    params = settings.params
    if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        raise OptionError("chat prints the text of one answer. For --n or logprobs, use jaxspec generate.")
    if settings.chat_options.get("continue_final_message"):
        raise OptionError("chat answers each message, so it cannot take --continue-final-message.")
    settings.check_options(engine := settings.load_engine())
    if not settings.uses_template(engine):
        raise PromptError("This model has no chat template. Use its instruction-tuned version, or jaxspec generate.")
    history: list[dict[str, Any]] = []
    has_failed = has_legend = False
    for line in _lines():
        if line.strip() == CLEAR:
            history = []
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            completion = print_stream(engine.stream(settings.with_system(messages), params, **settings.chat_options))
        except PromptError as error:
            report(f"{error} The message was dropped. {CLEAR} starts a new chat.")
            has_failed = True
            continue
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print("\n[interrupted, so this turn is dropped]", file=sys.stderr)
            continue
        has_legend = has_legend or print_legend([completion], params)
        print_summary(completion)
        if completion.finish_reason == "error":
            has_failed = True
        else:
            history = [*messages, {key: one for key, one in (completion.message or {}).items() if one is not None}]
    return int(has_failed)


def _lines() -> Iterator[str]:
    """Yields the lines that are not blank. Only a terminal gets a prompt, so piped output holds the answers alone."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # Invalid bytes then fail their own message, and not the chat.
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_interactive := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # This gives `input` line editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if is_interactive else "")).strip():
                yield line
    if is_interactive:
        print()
