"""Answer a prompt."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

from jaxspec.audio.clips import read_clip
from jaxspec.cli.options import add_chat_options, add_engine_options, add_sampling_options
from jaxspec.config import ENGINE_OPTIONS
from jaxspec.engine.engine import Engine
from jaxspec.errors import PromptError
from jaxspec.inputs.chats import CHAT_OPTIONS
from jaxspec.outputs.completion import Completion, Piece, summary
from jaxspec.outputs.terminal import LEGEND, escape_controls, marked, shows_marks
from jaxspec.sampling_params import SAMPLING_OPTIONS, SamplingParams

MAX_INPUT_BYTES = 2**26  # No model's context holds this much text.


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a hub id or a folder")
    add("prompt", help="a user message if the model has a chat template, else text to continue; - reads standard input")
    add("--audio", action="append", metavar="FILE", help="a clip for a speech model; may be repeated")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--json", action="store_true", help="print each completion as a line of JSON; asking for logprobs implies it")
    add_chat_options(command)
    add_engine_options(command)
    add_sampling_options(command)


def run(args: dict[str, Any]) -> int:
    params = SamplingParams(**{name: args[name] for name in SAMPLING_OPTIONS if name in args})
    options = {name: args[name] for name in ENGINE_OPTIONS if name in args}
    chat_options = {name: args[name] for name in CHAT_OPTIONS if name in args}
    prompt: Any = _read_standard_input() if args["prompt"] == "-" else args["prompt"]
    audio = [read_clip(path) for path in args.get("audio", [])]  # A bad file fails before the weights load.
    if not prompt and not audio:
        raise PromptError("The prompt is empty. Give some text.")

    engine = Engine(args["model"], **options)
    if engine.audio_token and engine.audio_token not in prompt:
        prompt = " ".join(filter(None, [prompt, *[engine.audio_token] * len(audio)]))
    if "raw" not in args and engine.tokenizer is not None and engine.tokenizer.chat_template:
        prompt = [{"role": "user", "content": prompt}]
    as_json = "json" in args or params.logprobs is not None or params.prompt_logprobs is not None
    if as_json or params.n > 1:
        result = engine.generate(prompt, params, audio=audio, **chat_options)
        completions = result if params.n > 1 else [result]
        if as_json:
            print(*(json.dumps(dataclasses.asdict(one)) for one in completions), sep="\n")
        else:
            print(*(marked(one.spans, sys.stdout) for one in completions), sep="\n---\n")
    else:
        completions = [_print_stream(engine.stream(prompt, params, audio=audio, **chat_options))]
    if not as_json and shows_marks(sys.stdout) and any(any(one.stats.drafted) for one in completions):
        print(f"[{marked(LEGEND, sys.stderr, ', ')}]", file=sys.stderr)
    for completion in completions:
        print(f"[{escape_controls(summary(completion))}]", file=sys.stderr)
    return int(any(completion.finish_reason == "error" for completion in completions))


def _read_standard_input() -> str:
    if len(content := sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) > MAX_INPUT_BYTES:
        raise PromptError(f"Standard input holds more than {MAX_INPUT_BYTES} bytes. Shorten the prompt.")
    return content.decode("utf-8-sig", errors="surrogateescape")


def _print_stream(pieces: Iterator[Piece]) -> Completion:
    for piece in pieces:
        print(marked(piece.spans, sys.stdout), end="", flush=True)
    print()
    assert piece.completion is not None
    return piece.completion
