"""Wraps jaxspec, llama.cpp and transformers in one function signature, for decoding at batch 1."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llama_server

import jaxspec
from jaxspec.bench.timing import timed_round
from jaxspec.cpu_kernels.library import thread_count
from jaxspec.sampling_params import UNFILTERED


class Timing(NamedTuple):
    """The timing of one generation. `tokens`, `steps` and `seconds` exclude prefill and the tokens that it gives."""

    tokens: int
    steps: int
    seconds: float
    prompt_seconds: float


Backend = Callable[[list[int], int], Timing]  # A backend takes a prompt and a limit on new tokens.
DRAFT = "--spec-type draft-simple --spec-draft-n-max {} --spec-draft-p-min {}"
LLAMA_CPP_SETTINGS = {
    "plain": "",
    "n-gram": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4",
    "draft, 3 tokens": DRAFT.format(3, 0),
    "draft, up to 7 above p = 0.5": DRAFT.format(7, 0.5),
}
TRANSFORMERS_SETTINGS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "plain": lambda draft: {},
    "n-gram": lambda draft: {"prompt_lookup_num_tokens": 4},
    "draft": lambda draft: {"assistant_model": draft},
}


def jaxspec_backend(engine: jaxspec.Engine, temperature: float) -> Backend:
    def run(prompt: list[int], tokens: int) -> Timing:
        params = jaxspec.SamplingParams(max_tokens=tokens, temperature=temperature, seed=0, **UNFILTERED)
        stats = timed_round(engine, [prompt], params).completions[0].stats
        return Timing(sum(stats.tokens_by_step), len(stats.tokens_by_step), stats.decode_seconds, stats.prompt_seconds)

    return run


@contextlib.contextmanager
def llama_cpp_backend(server: Path, model: Path, draft: Path, setting: str) -> Iterator[Backend]:
    options = [*LLAMA_CPP_SETTINGS[setting].split(), *(["-md", draft] if "draft" in setting else [])]
    with llama_server.serve(server, model, "-c", 2048, "-np", 1, "--cache-ram", 0, *options) as complete:

        def run(prompt: list[int], tokens: int) -> Timing:
            timings = complete(prompt, tokens)
            decoded = timings["predicted_n"] - 1
            steps = decoded - timings.get("draft_n_accepted", 0)
            return Timing(decoded, steps, timings["predicted_ms"] / 1e3, timings["prompt_ms"] / 1e3)

        yield run


class TimingStreamer:
    """A transformers streamer that records when tokens arrive: first the prompt, and then those of each step."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


def transformers_backend(model: Any, draft: Any, setting: str) -> Backend:
    import torch

    torch.set_num_threads(thread_count())

    def run(prompt: list[int], tokens: int) -> Timing:
        streamer, ids, options = TimingStreamer(), torch.tensor([prompt]), TRANSFORMERS_SETTINGS[setting](draft)
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, streamer=streamer, **options)
        began, first, last = *streamer.times[:2], streamer.times[-1]
        return Timing(sum(streamer.counts[2:]), len(streamer.counts[2:]), last - first, first - began)

    return run
