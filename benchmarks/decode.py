"""Compares decoding speed at batch 1 with llama.cpp and transformers, in each of their speculative settings.

The backends alternate on each prompt, so any drift in the machine's speed affects them equally.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import contestants
import transformers
from contestants import Backend, Timing

import jaxspec
from jaxspec.bench.questions import BUILT_IN
from jaxspec.bench.timing import ignore_compile_time


def read_questions(path: Path | None) -> list[str]:
    """Returns the first question of each category in a Spec-Bench file, or the built-in prompts."""
    if path is None:
        return list(BUILT_IN)
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return [*{row["category"]: row["turns"][0] for row in reversed(rows)}.values()][::-1]


def backend_factories(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Callable[[], Backend]]:
    """Returns a function that builds each backend, by name, so that only the chosen ones load their weights."""

    @functools.cache
    def engine(quantize: str, draft: str) -> jaxspec.Engine:
        options = {"quantize": quantize, "max_batch": 1, "max_context": 2048, "reuse_prefixes": False}
        return ignore_compile_time(jaxspec.Engine(args.model, draft, **options))

    def ours(quantize: str, draft: str, depth: int | None = None) -> Backend:
        built = engine(quantize, draft)
        return contestants.jaxspec_backend(built if depth is None else built.with_depth(depth), args.temperature)

    def llama_cpp(model: Path, setting: str) -> Backend:
        server, draft = args.llama_cpp
        return stack.enter_context(contestants.llama_cpp_backend(server, model, draft, setting))

    load = functools.cache(transformers.AutoModelForCausalLM.from_pretrained)

    def theirs(dtype: str, setting: str) -> Backend:
        return contestants.transformers_backend(load(args.model, dtype=dtype), load(args.draft, dtype=dtype), setting)

    bind = functools.partial
    settings = {"plain": (args.draft, 0), "n-gram": ("ngram",), "no draft named": ("auto",)}
    settings |= {f"draft, depth {depth}": (args.draft, depth) for depth in args.depths}
    settings["draft, depth auto"] = (args.draft,)
    factories = {}
    for quantize in args.quantize:
        label = "as stored" if quantize == "auto" else quantize
        factories |= {f"jaxspec, {label}, {name}": bind(ours, quantize, *one) for name, one in settings.items()}
    for model in args.ggufs:
        factories |= {
            f"llama.cpp, {model.stem}, {one}": bind(llama_cpp, model, one) for one in contestants.LLAMA_CPP_SETTINGS
        }
    for dtype in args.transformers:
        factories |= {
            f"transformers, {dtype}, {one}": bind(theirs, dtype, one) for one in contestants.TRANSFORMERS_SETTINGS
        }
    return factories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depths", type=int, nargs="+", default=[], help="fixed depths to run beside auto")
    parser.add_argument("--quantize", nargs="+", default=["auto"])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--questions", type=Path, help="Spec-Bench's question.jsonl; by default, the built-in prompts")
    parser.add_argument("--prompt-tokens", type=int, default=0, help="keep only this many at the end of each prompt")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--llama-cpp", type=Path, nargs=2, metavar=("SERVER", "DRAFT_GGUF"))
    parser.add_argument("--ggufs", type=Path, nargs="+", default=[], help="the model in each precision, for llama.cpp")
    parser.add_argument("--transformers", nargs="+", default=[], metavar="DTYPE")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the backends to run")
    args = parser.parse_args()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch gets huge pages, as the others do.
    if bool(args.llama_cpp) != bool(args.ggufs):
        parser.error("--llama-cpp and --ggufs go together.")
    if args.temperature and (args.llama_cpp or args.transformers):
        parser.error("llama.cpp and transformers run only with temperature 0.")

    chats = [[{"role": "user", "content": question}] for question in read_questions(args.questions)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    prompts = [prompt[-args.prompt_tokens :] for prompt in prompts]
    timings = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        chosen = {
            name: build()
            for name, build in backend_factories(args, stack).items()
            if any(part in name for part in args.only)
        }
        if not chosen:
            parser.error(f"No backend's name contains any of {args.only}.")
        for run in chosen.values():
            run(prompts[0][-16:], 4)
        for prompt in prompts * args.rounds:
            for name, run in chosen.items():
                timings[name].append(run(prompt, args.tokens))
                print(f"{name}: {timings[name][-1]}", file=sys.stderr)

    totals = {name: Timing(*map(sum, zip(*samples, strict=True))) for name, samples in timings.items()}
    speeds, prompt_tokens = {name: one.tokens / one.seconds for name, one in totals.items()}, sum(map(len, prompts))
    print(f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens\n")
    print(
        "| | Decode, tokens/s | Against the first | Tokens per step | Step, ms | Prompt, tokens/s |\n"
        + "|---" * 6
        + "|"
    )
    for name, one in totals.items():
        print(
            f"| {name} | {speeds[name]:.1f} | {speeds[name] / next(iter(speeds.values())):.2f} "
            f"| {one.tokens / one.steps:.2f} | {1e3 * one.seconds / one.steps:.0f} "
            f"| {args.rounds * prompt_tokens / one.prompt_seconds:.0f} |"
        )


if __name__ == "__main__":
    main()
