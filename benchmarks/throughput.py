"""Output tokens per second on a batch of mixed lengths, beside transformers, and llama.cpp if it is given.

Prompts are random tokens and every request runs to its own limit, so all contestants generate as many tokens, and no
prefix is shared. The time includes the prompts, and leaves out jaxspec's compilation.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llama_server
import numpy as np
import torch
import transformers
from contestants import LLAMA_CPP_SETTINGS

import jaxspec
from jaxspec.cpu_kernels.library import thread_count

Work = list[tuple[list[int], int]]  # Each request has a prompt and an output length.
CONTEXT = 512


class Contestant(NamedTuple):
    run: Callable[[Work], list[int]]  # It returns how many tokens each request got.
    clock: Callable[[], float] = time.perf_counter


def mixed_work(count: int, outputs: tuple[int, int]) -> Work:
    random = np.random.default_rng(0)
    prompt_lengths = random.permutation(np.geomspace(16, 256, count).round().astype(int))
    output_lengths = random.permutation(np.linspace(*outputs, count).round().astype(int)).tolist()
    prompts = [random.integers(1000, 20000, length).tolist() for length in prompt_lengths]
    return list(zip(prompts, output_lengths, strict=True))


@contextlib.contextmanager
def ours(model: str, **options: Any) -> Iterator[Contestant]:
    engine = jaxspec.Engine(model, **options)

    def run(work: Work) -> list[int]:
        params = [jaxspec.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True) for _, count in work]
        return [len(out.token_ids) for out in engine.generate([prompt for prompt, _ in work], params, progress=False)]

    yield Contestant(run, engine.core.runner.clock)


@contextlib.contextmanager
def padded_batches(model: str, dtype: str, batch: int) -> Iterator[Contestant]:
    """Prompts of similar length share a batch, which runs until its longest output ends."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def run(work: Work) -> list[int]:
        order, counts = sorted(range(len(work)), key=lambda index: len(work[index][0])), [0] * len(work)
        for rows in (order[start : start + batch] for start in range(0, len(work), batch)):
            prompts, longest = [torch.tensor(work[row][0]) for row in rows], max(work[row][1] for row in rows)
            ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
            out = loaded.generate(ids, attention_mask=ids > 0, max_new_tokens=longest, eos_token_id=None)
            for row in rows:
                counts[row] = min(out.shape[1] - ids.shape[1], work[row][1])
        return counts

    yield Contestant(run)


@contextlib.contextmanager
def continuous_batching(model: str, dtype: str, batch_tokens: int) -> Iterator[Contestant]:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    settings = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=512, max_batch_tokens=batch_tokens, allow_block_sharing=False
    )
    with loaded.continuous_batching_context_manager(generation, continuous_batching_config=settings) as manager:

        def run(work: Work) -> list[int]:
            names = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in work]
            results = {result.request_id: result for result in (manager.get_result(timeout=3600) for _ in names)}
            return [len(results[name].generated_tokens) for name in names]

        yield Contestant(run)


@contextlib.contextmanager
def parallel_slots(server: Path, gguf: Path, slots: int, setting: str) -> Iterator[Contestant]:
    options = "-np", slots, "-c", slots * CONTEXT, "--cache-ram", 0, *LLAMA_CPP_SETTINGS[setting].split()
    with (
        llama_server.serve(server, gguf, *options) as complete,
        concurrent.futures.ThreadPoolExecutor(slots) as pool,
    ):
        yield Contestant(lambda work: [*pool.map(lambda one: complete(*one, ignore_eos=True)["predicted_n"], work)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--outputs", type=int, nargs=2, default=(16, 128), metavar=("SHORTEST", "LONGEST"))
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="for transformers")
    parser.add_argument("--llama-cpp", type=Path, nargs=2, metavar=("SERVER", "GGUF"))
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the contestants to run")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(thread_count())

    bind = functools.partial
    contestants = {"jaxspec, default settings": bind(ours, args.model)}
    contestants["jaxspec, plain, max_batch=32"] = bind(ours, args.model, draft=None, max_batch=32)
    for dtype in args.dtypes:
        name, model = f"transformers, {dtype}", (args.model, dtype)
        contestants |= {f"{name}, batches of {size}": bind(padded_batches, *model, size) for size in (16, 32, 64)}
        for size in 64, 256:
            contestants[f"{name}, continuous, {size} tokens a pass"] = bind(continuous_batching, *model, size)
    if args.llama_cpp:
        for size, setting in itertools.product((8, 32), ("plain", "n-gram")):
            contestants[f"llama.cpp, {setting}, {size} slots"] = bind(parallel_slots, *args.llama_cpp, size, setting)

    work = mixed_work(args.requests, args.outputs)
    wanted = [count for _, count in work]
    seconds: dict[str, list[float]] = {name: [] for name in contestants if any(part in name for part in args.only)}
    for name in [*seconds] * args.rounds:
        with contestants[name]() as (run, clock):
            run([(prompt[:-17:-1], 4) for prompt, _ in work[:2]])
            start = clock()
            if run(work) != wanted:
                raise SystemExit(f"{name} did not generate what was asked for.")
            seconds[name].append(clock() - start)
        print(f"{name}: {seconds[name][-1]:.1f} s", flush=True)

    print(f"\n{sum(len(prompt) for prompt, _ in work)} prompt tokens, {sum(wanted)} output tokens\n")
    print("| | Seconds | Output tokens/s |\n|---|---|---|")
    for name, samples in seconds.items():
        print(f"| {name} | {statistics.median(samples):.0f} | {sum(wanted) / statistics.median(samples):.1f} |")


if __name__ == "__main__":
    main()
