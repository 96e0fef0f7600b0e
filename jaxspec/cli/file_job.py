"""Runs `generate --input FILE --output FILE`: it answers each row that the output does not hold yet."""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxspec.cli.results_file import Job, ResultsFile
from jaxspec.cli.settings import Settings
from jaxspec.config import EngineConfig
from jaxspec.engine.engine import Engine
from jaxspec.errors import OptionError, OutputError, PromptError
from jaxspec.inputs.chats import ChatOptions
from jaxspec.inputs.prompt_rows import PromptRows, Row
from jaxspec.inputs.records import without_template
from jaxspec.outputs.terminal import escape_controls
from jaxspec.sampling_params import SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.utils.progress import progress_bar

# A job may go on with other values of these, such as a smaller batch after running out of memory.
SPEED_OPTIONS = "draft depth max_batch cache_tokens chunk_tokens reuse_prefixes tensor_parallel kernels"
SEED_BITS = 53  # A reader that holds JSON numbers as floats keeps this many bits.


def run(settings: Settings, input_name: str, output_name: str, progress: bool | None) -> int:
    source, output = (Path(os.path.expanduser(name)) for name in (input_name, output_name))
    if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(source)):
        raise OutputError(f"--output {output_name} would be read as part of --input. Write it somewhere else.")
    rows = PromptRows(input_name)
    seed = secrets.randbits(SEED_BITS) if settings.params.seed is None else settings.params.seed
    job = Job(rows.digest()[:12], _options_digest(settings)[:12], seed)
    with contextlib.closing(ResultsFile(output, job, rows.count)) as results:
        if (earlier := results.is_done.count(True)) < rows.count:
            with progress_bar(rows.count, " rows", progress, initial=earlier) as bar:
                _answer(settings.load_engine(), settings, rows, results, bar)
    if not rows.digest().startswith(job.input):
        raise PromptError(f"{input_name} changed during the job, so the indices in {output_name} may be wrong.")
    counts = f"{rows.count} rows in {output_name}: {rows.count - earlier} new, {results.errors} with an error"
    print(f"[{escape_controls(counts)}]", file=sys.stderr)
    return int(results.errors > 0)


def row_seed(seed: int, index: int) -> int:
    """Hashes both numbers, so that jobs with neighbouring seeds share no noise."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()) % 2**SEED_BITS


def _answer(engine: Engine, settings: Settings, rows: PromptRows, results: ResultsFile, bar: Any) -> None:
    # A seed makes a greedy checkpoint sample, so the temperature is settled before the rows get theirs.
    params = dataclasses.replace(settings.params, temperature=engine.loaded.defaults.apply(settings.params).temperature)
    settings.check_options(engine)

    def write(index: int, **fields: Any) -> None:
        results.write(index, {"seed": row_seed(results.job.seed, index), **fields})
        bar.update()

    def samples() -> Iterator[tuple[int, list[Request]]]:
        for index, row in zip(range(rows.count), rows, strict=False):
            if not results.is_done[index]:
                seeded = dataclasses.replace(params, seed=row_seed(results.job.seed, index))
                try:
                    yield index, _requests(engine, settings, row, seeded)
                except PromptError as error:
                    write(index, finish_reason="error", error=str(error))

    for index, out in engine.run_requests(samples()):
        write(index, **{"completions": [*map(dataclasses.asdict, out)]} if params.n > 1 else dataclasses.asdict(out))


def _requests(engine: Engine, settings: Settings, row: Row, params: SamplingParams) -> list[Request]:
    prompt, own = row.read()
    is_chat, options = isinstance(prompt[0], dict), settings.chat_options | own
    try:
        if is_chat and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            prompt = prompt if options.get("continue_final_message") else prompt[:-1]
        if is_chat and settings.uses_template(engine):
            prompt = settings.with_system(prompt)
        elif unusable := [*own, *["--system"] * (settings.system is not None)]:
            raise PromptError(f"It goes through no chat template, which {unusable[0]} needs.")
        elif is_chat and any(message.get("tool_calls") for message in prompt):
            raise PromptError("It goes through no chat template, which its tool calls need.")
        else:
            prompt = without_template(prompt)
        if shared := settings.chat_options.get("chat_template_kwargs"):
            options["chat_template_kwargs"] = {**shared, **own.get("chat_template_kwargs", {})}
        return engine.input_processor.make_requests(prompt, params, **options)[0]
    except (PromptError, OptionError) as error:
        raise PromptError(f"{row.location} cannot be used. {error}") from None


def _options_digest(settings: Settings) -> str:
    """Hashes what decides the results. Defaults are left out, so that a release with more options can resume a job."""
    engine_options = {name: one for name, one in settings.engine_options.items() if name not in SPEED_OPTIONS.split()}
    changed = [
        {name: one for name, one in vars(options).items() if one != getattr(type(options)(), name)}
        for options in (settings.params, ChatOptions(**settings.chat_options), EngineConfig(**engine_options))
    ]
    folder = os.path.expanduser(settings.model)
    model = os.path.realpath(folder) if os.path.exists(folder) else settings.model
    return hashlib.sha256(json.dumps([model, changed, settings.system, settings.raw]).encode()).hexdigest()
