"""The flags that several commands share."""

import argparse
import json
from pathlib import Path

from jaxspec.convert.weights import DTYPES
from jaxspec.loader import QUANTIZE
from jaxspec.ops.kernels import CHOICES


def add_engine_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("engine").add_argument
    add("--draft", help="none, mtp, ngram, or a draft's hub id or folder (default: the model's own, else ngram)")
    add("--depth", type=_depth, help="draft tokens per step (default: auto)")
    add("--dtype", choices=DTYPES, help="of the weights (default: as stored)")
    add("--quantize", choices=QUANTIZE, help="auto: a 16-bit drafter, where that is faster; int8: the model too")
    add("--max-context", type=int, help="the most tokens in prompt and output together")
    add("--max-batch", type=int, help="the most samples that run at once")
    add("--cache-tokens", type=int, help="positions in the page pool")
    add("--chunk-tokens", type=int, help="prompt tokens per forward pass")
    add("--reuse-prefixes", action=argparse.BooleanOptionalAction, help="let samples share their prompt")
    add("--tensor-parallel", type=int, metavar="N", help="devices that share the model")
    add("--kernels", choices=CHOICES, help="default: the fastest that run")
    add("--revision", help="the model's branch, tag or commit on the hub")


def add_sampling_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("sampling (defaults come from the checkpoint)").add_argument
    add("--max-tokens", type=int, help="the most tokens to generate")
    add("--min-tokens", type=int, help="tokens before any stop")
    add("--temperature", type=float, help="0 is greedy")
    add("--top-k", type=int, help="keep this many of the likeliest tokens")
    add("--top-p", type=float, help="keep the fewest tokens with this total probability")
    add("--min-p", type=float, help="keep tokens with this share of the best one's probability")
    add("--seed", type=int, help="fixes the sample")
    add("--n", "-n", type=int, help="samples")
    add("--stop", action="append", help="a string that ends the output; may be repeated")
    add("--stop-token-ids", type=int, nargs="+", action="extend", metavar="ID", help="tokens that end the output")
    add("--ignore-eos", action="store_true", help="go on past EOS")
    add("--repetition-penalty", type=float, help="above 1 discourages tokens of the prompt and the output")
    add("--presence-penalty", type=float, help="subtracted from tokens in the output")
    add("--frequency-penalty", type=float, help="the same, for each occurrence")
    add("--logit-bias", type=json.loads, metavar="JSON", help="such as '{\"42\": -100}'")
    add("--logprobs", type=int, metavar="K", help="report each token's logprob and the K likeliest")
    add("--prompt-logprobs", type=int, metavar="K", help="the same for the prompt")


def add_measurement_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a hub id or a folder")
    add("--prompts", type=Path, metavar="FILE", help="JSONL, JSON, or text with one a line (default: built-in ones)")
    add("--limit", type=int, help="take only this many of the prompts")
    add("--json", action="store_true", help="print JSON in place of the report")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: on in a terminal")


def _depth(word: str) -> int | str:
    return int(word) if word.isdecimal() else word
