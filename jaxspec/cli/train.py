"""Train an MTP head for a model."""

import argparse
from pathlib import Path
from typing import Any

from jaxspec.outputs.terminal import escape_controls
from jaxspec.train.api import train_head


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a hub id or a folder")
    add("--out", required=True, help="the head's folder")
    add("--data", nargs="+", action="extend", metavar="PATH", help="JSONL, CSV, Parquet or text (default: generated)")
    add("--minutes", type=float, help="the total budget in minutes (default: 30)")
    add("--steps", type=int, help="the budget in steps, which makes a run repeatable")
    add("--init", nargs="?", const="mtp", metavar="HEAD", help="start from the model's own head, or from a trained one")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--depth", type=int, help="consecutive draft tokens to train (default: 3)")
    add("--draft-vocab-size", type=int, help="tokens that the head can draft (default: 8192)")
    add("--batch-size", type=int, help="rows of 256 tokens in a step (default: 4 on a CPU, else 16 for each device)")
    add("--feature-gb", type=float, help="the most disk space for the model's hidden states (default: 2)")
    add("--seed", type=int, help="fixes the data and the initial weights (default: 0)")
    add("--revision", help="the model's branch, tag or commit on the hub")
    add("--progress", action=argparse.BooleanOptionalAction, help="show progress (default: on)")


def run(args: dict[str, Any]) -> int:
    data = [Path(path) for path in args.pop("data", [])] or None
    print(escape_controls(str(train_head(data=data, **{"progress": True, **args}))))
    return 0
