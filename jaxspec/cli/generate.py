"""Answer a prompt, or each row of a file."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from jaxspec.audio.clips import read_clip
from jaxspec.cli import file_job
from jaxspec.cli.printing import print_legend, print_stream, print_summary
from jaxspec.cli.settings import Settings, add_settings, read_settings
from jaxspec.errors import OptionError, PromptError
from jaxspec.outputs.terminal import marked

MAX_INPUT_BYTES = 2**26  # No model's context holds this much text.


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a hub id or a folder")
    prompt = add(
        "prompt", help="a user message if the model has a chat template, else text to continue; - reads standard input"
    )
    prompt.required = False  # With nargs="?", argparse would refuse a prompt that follows a flag.
    add("--input", metavar="FILE", help="in place of the prompt: JSONL, CSV, Parquet, or one prompt per line")
    add("--output", metavar="FILE", help="gets a line of JSON for each row of --input; a job goes on where it stopped")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a bar for --input (default: in a terminal)")
    add("--audio", action="append", metavar="FILE", help="a clip for a speech model; may be repeated")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--json", action="store_true", help="print each completion as a line of JSON; asking for logprobs implies it")
    add_settings(command)


def run(args: dict[str, Any]) -> int:
    settings, given = read_settings(args), args.keys() & {"prompt", "input", "output"}
    if given == {"prompt"}:
        if "progress" in args:
            raise OptionError("--progress is for --input. One prompt's answer is streamed instead.")
        return _answer_prompt(settings, args)
    if given != {"input", "output"}:
        raise OptionError("Give either a prompt, or both --input and --output.")
    if "audio" in args:
        raise OptionError("--audio cannot go with --input. Put the clips in each row's messages.")
    return file_job.run(settings, args["input"], args["output"], args.get("progress"))


def _answer_prompt(settings: Settings, args: dict[str, Any]) -> int:
    params, chat_options = settings.params, settings.chat_options
    prompt: Any = _read_standard_input() if args["prompt"] == "-" else args["prompt"]
    audio = [read_clip(path) for path in args.get("audio", [])]  # A bad file fails before the weights load.
    if not prompt and not audio:
        raise PromptError("The prompt is empty. Give some text.")

    engine = settings.load_engine()
    if engine.audio_token and engine.audio_token not in prompt:
        prompt = " ".join(filter(None, [prompt, *[engine.audio_token] * len(audio)]))
    if settings.uses_template(engine):
        prompt = settings.with_system([{"role": "user", "content": prompt}])
    as_json = "json" in args or params.logprobs is not None or params.prompt_logprobs is not None
    if as_json or params.n > 1:
        result = engine.generate(prompt, params, audio=audio, **chat_options)
        completions = result if params.n > 1 else [result]
        if as_json:
            print(*(json.dumps(dataclasses.asdict(one)) for one in completions), sep="\n")
        else:
            print(*(marked(one.spans, sys.stdout) for one in completions), sep="\n---\n")
    else:
        completions = [print_stream(engine.stream(prompt, params, audio=audio, **chat_options))]
    if not as_json:
        print_legend(completions, params)
    for completion in completions:
        print_summary(completion)
    return int(any(completion.finish_reason == "error" for completion in completions))


def _read_standard_input() -> str:
    if len(content := sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) > MAX_INPUT_BYTES:
        raise PromptError(f"Standard input holds more than {MAX_INPUT_BYTES} bytes. Shorten the prompt.")
    return content.decode("utf-8-sig", errors="surrogateescape")
