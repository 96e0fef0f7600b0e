"""Confirm that the output equals plain decoding's, and explain poor acceptance."""

import argparse
from typing import Any

from jaxspec.bench.diagnosis.api import check
from jaxspec.cli.options import add_engine_options, add_measurement_options
from jaxspec.outputs.terminal import escape_controls


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "The exit status is 1 if an output differs from plain decoding's by more than rounding explains."
    add_measurement_options(command)
    add = command.add_argument
    add("--raw", action="store_true", help="continue the prompts as they are, without the chat template")
    add("--max-tokens", type=int, help="tokens to generate for each prompt (default: 48)")
    add("--temperature", type=float, help="default: 0, which is greedy")
    add("--seed", type=int, help="the seed for sampling")
    add_engine_options(command)


def run(args: dict[str, Any]) -> int:
    as_json = args.pop("json", False)
    result = check(**args)
    print(result.to_json() if as_json else escape_controls(str(result)))
    return int(not result.agreement.holds)
