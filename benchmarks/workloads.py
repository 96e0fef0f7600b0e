"""Measures the host's share of a step, a second chat turn, a long batch and a long prompt.

Each runs in its own process, because the OS records only one memory peak for a process.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time

import numpy as np
from footprint import peak_bytes

import jaxspec

SHARED_TOKENS = 2000


def host_share(model: str) -> None:
    """Prints the host's share of a step. The model runs on other threads, so this thread's CPU time is the host's."""
    print("| Draft | Step, ms | Host, ms | Share |\n|---|---|---|---|")
    for draft in None, "ngram":
        engine = jaxspec.Engine(model, draft, depth=4)
        for _ in range(2):  # The first run compiles.
            pieces = engine.stream("The history of the city of Rome", max_tokens=200, ignore_eos=True)
            wall, host = np.diff([(time.perf_counter(), time.thread_time()) for _ in pieces], axis=0).mean(axis=0)
        print(f"| {draft} | {1e3 * wall:.1f} | {1e3 * host:.2f} | {host / wall:.1%} |")


def second_turn(model: str) -> None:
    engine = jaxspec.Engine(model)
    engine.generate("Compile this.", max_tokens=4)

    def first_token(chat: list[dict[str, str]]) -> tuple[float, jaxspec.Completion]:
        start = time.perf_counter()
        arrivals = [(time.perf_counter(), piece) for piece in engine.stream(chat, max_tokens=24, temperature=0)]
        return arrivals[0][0] - start, arrivals[-1][1].completion

    log = "".join(f"On day {day} the ship sailed {day * 37 % 200} miles.\n" for day in range(SHARED_TOKENS))
    log = engine.tokenizer.decode(engine.tokenizer.encode(log)[:SHARED_TOKENS])
    chat = [{"role": "user", "content": f"{log}\nHow far did the ship sail on day 3?"}]
    chat += [{"role": "assistant", "content": first_token(chat)[1].text}]
    chat += [{"role": "user", "content": "And how far did it sail on the day after that?"}]
    warm, out = first_token(chat)
    engine = jaxspec.Engine(model)
    engine.generate("Compile this.", max_tokens=4)
    cold, again = first_token(chat)
    assert (again.token_ids, again.stats.reused_tokens) == (out.token_ids, 0)
    print(f"Second turn: {cold:.2f} s cold, {warm:.2f} s reusing {out.stats.reused_tokens} tokens: {cold / warm:.0f}x")


def long_batch(model: str) -> None:
    """Times thousands of requests, on a random model that is so small that the host's work dominates."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, max_position_embeddings=128, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        engine = jaxspec.Engine(folder)
    engine.warmup()
    random = np.random.default_rng(0)

    def seconds(count: int) -> float:
        prompts = [random.integers(0, 512, length).tolist() for length in random.integers(4, 64, count)]
        start = time.perf_counter()
        engine.generate(prompts, max_tokens=32, ignore_eos=True, progress=False)
        return time.perf_counter() - start

    seconds(50)
    print("| Requests | Seconds | Peak memory, MB |\n|---|---|---|")
    for count in 500, 5000:
        print(f"| {count} | {statistics.median(seconds(count) for _ in range(3)):.2f} | {peak_bytes() / 1e6:.0f} |")


def long_prompt(model: str) -> None:
    engine = jaxspec.Engine(model, reuse_prefixes=False)
    print("| Prompt tokens | Seconds | Peak memory, MB |\n|---|---|---|")
    for length in (engine.max_context // part - 1 for part in (8, 4, 2, 1)):
        stats = engine.generate(np.random.default_rng(0).integers(1000, 20000, length).tolist(), max_tokens=1).stats
        print(f"| {length} | {stats.prompt_seconds:.1f} | {peak_bytes() / 1e6:.0f} |")


def main() -> None:
    reports = {report.__name__: report for report in (host_share, second_turn, long_batch, long_prompt)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", nargs="+", choices=reports, default=reports)
    args = parser.parse_args()
    for name in args.only:
        process = multiprocessing.get_context("spawn").Process(target=reports[name], args=(args.model,))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
        print(flush=True)


if __name__ == "__main__":
    main()
