"""Write a checkpoint as a self-contained Orbax folder."""

import argparse
from typing import Any

from jaxspec.config import DTYPES, QUANTIZE_CHOICES
from jaxspec.convert.conversion import convert_checkpoint
from jaxspec.outputs.terminal import escape_controls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a hub id, a folder, or a weight file beside its config; it may be a LoRA adapter")
    add("out", help="the folder to write")
    add("--draft", help="the default draft: none, mtp, self, ngram, or a hub id or folder to bundle")
    add("--dtype", choices=DTYPES, help="the type of the weights (default: as stored)")
    add("--quantize", choices=QUANTIZE_CHOICES, help="store the model in int8 or int4, which changes its output")
    add("--verify", action="store_true", help="compare the result with transformers, layer by layer; needs PyTorch")
    add("--dry-run", action="store_true", help="only print the report, without reading the weights")
    add("--overwrite", action="store_true", help="replace an earlier converted folder")
    add("--base", help="for an adapter, the model to merge it into (default: the one that it names)")
    add("--revision", help="the source's branch, tag or commit on the hub")
    add("--progress", action=argparse.BooleanOptionalAction, help="show progress (default: in a terminal)")


def run(args: dict[str, Any]) -> int:
    print(escape_controls(str(convert_checkpoint(**args))))
    return 0
