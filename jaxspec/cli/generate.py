"""Answer a prompt."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from jaxspec.audio.clips import read_clip
from jaxspec.cli.options import add_engine_options, add_sampling_options
from jaxspec.config import ENGINE_OPTIONS
from jaxspec.engine.engine import Engine
from jaxspec.errors import PromptError
from jaxspec.outputs.completion import Completion, summary
from jaxspec.outputs.terminal import LEGEND, escape_controls, marked, shows_marks
from jaxspec.sampling_params import SAMPLING_OPTIONS, SamplingParams


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a hub id or a folder")
    add("prompt", help="a user message if the model has a chat template, else text to continue; - reads standard input")
    add("--audio", action="append", metavar="FILE", help="a clip for a speech model; may be repeated")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--json", action="store_true", help="print each completion as a line of JSON; asking for logprobs implies it")
    add_engine_options(command)
    add_sampling_options(command)


def run(args: dict[str, Any]) -> int:
    params = SamplingParams(**{name: args[name] for name in SAMPLING_OPTIONS if name in args})
    options = {name: args[name] for name in ENGINE_OPTIONS if name in args}
    prompt = args["prompt"]
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape")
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
        result = engine.generate(prompt, params, audio=audio)
        completions = result if params.n > 1 else [result]
        if as_json:
            print(*(json.dumps(dataclasses.asdict(one)) for one in completions), sep="\n")
        else:
            print(*(marked(one.spans, sys.stdout) for one in completions), sep="\n---\n")
    else:
        completions = [_stream(engine, prompt, params, audio)]
    if not as_json and shows_marks(sys.stdout) and any(any(one.stats.drafted) for one in completions):
        print(f"[{marked(LEGEND, sys.stderr, ', ')}]", file=sys.stderr)
    for completion in completions:
        print(f"[{escape_controls(summary(completion))}]", file=sys.stderr)
    return int(any(completion.finish_reason == "error" for completion in completions))


def _stream(engine: Engine, prompt: Any, params: SamplingParams, audio: list[Any]) -> Completion:
    for piece in engine.stream(prompt, params, audio=audio):
        print(marked(piece.spans, sys.stdout), end="", flush=True)
    print()
    assert piece.completion is not None
    return piece.completion
