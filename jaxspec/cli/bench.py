"""Measure speculative against plain decoding."""

import argparse
from pathlib import Path
from typing import Any

from jaxspec.bench.api import benchmark
from jaxspec.cli.options import add_engine_options, add_sampling_options
from jaxspec.cli.terminal import inert


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "By default it decodes 64 tokens greedily, a prompt at a time, and reuses no prefix."
    add = command.add_argument
    add("model", help="a hub id or a folder")
    add("--prompts", type=Path, metavar="FILE", help="JSONL, JSON, or text with one a line (default: built-in ones)")
    add("--limit", type=int, help="take only this many of the prompts")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on in a terminal")
    add_engine_options(command)
    add_sampling_options(command)


def run(args: dict[str, Any]) -> int:
    as_json = args.pop("json", False)
    result = benchmark(**args)
    print(result.to_json() if as_json else inert(str(result)))
    return 0
