"""The flags that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jaxspec.config import ENGINE_OPTIONS, EngineConfig
from jaxspec.inputs.chats import CHAT_OPTIONS, ChatOptions
from jaxspec.sampling_params import SAMPLING_OPTIONS, SamplingParams
from jaxspec.utils.options import options_of


def add_engine_options(command: argparse.ArgumentParser) -> None:
    _add_options(command, EngineConfig, ENGINE_OPTIONS, "engine")


def add_sampling_options(command: argparse.ArgumentParser) -> None:
    _add_options(command, SamplingParams, SAMPLING_OPTIONS, "sampling (defaults come from the checkpoint)")


def add_chat_options(command: argparse.ArgumentParser) -> None:
    _add_options(command, ChatOptions, CHAT_OPTIONS, "chat")


def _add_options(command: argparse.ArgumentParser, options_class: type, names: Sequence[str], title: str) -> None:
    group = command.add_argument_group(title)
    for name in names:
        option = options_of(options_class)[name]
        flags = [f"--{name.replace('_', '-')}", *[f"-{name}"] * (len(name) == 1)]
        if option.kind.flag is not None:
            group.add_argument(*flags, help=option.help, **option.kind.flag)


def add_measurement_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a hub id or a folder")
    add("--prompts", type=Path, metavar="FILE", help="JSONL, CSV, Parquet, or one per line (default: built in)")
    add("--limit", type=int, help="take only this many of the prompts")
    add("--json", action="store_true", help="print JSON in place of the report")
    add("--progress", action=argparse.BooleanOptionalAction, help="show progress (default: in a terminal)")
