"""Measure speculative against plain decoding."""

import argparse
from typing import Any

from jaxspec.bench.api import benchmark
from jaxspec.cli.options import add_engine_options, add_measurement_options, add_sampling_options
from jaxspec.outputs.terminal import escape_controls


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "By default it decodes 64 tokens greedily, one prompt at a time, and reuses no prefix."
    add_measurement_options(command)
    add_engine_options(command)
    add_sampling_options(command)


def run(args: dict[str, Any]) -> int:
    as_json = args.pop("json", False)
    result = benchmark(**args)
    print(result.to_json() if as_json else escape_controls(str(result)))
    return 0
