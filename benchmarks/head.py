"""Measures the acceptance and speed of trained heads, in greedy decoding of Spec-Bench questions at batch 1.

The engines alternate on each question, so any drift in the machine's speed affects them equally.
"""

import argparse
import collections
import functools
from pathlib import Path

import jaxspec
from jaxspec.bench.questions import encode, read_questions
from jaxspec.bench.result import Figures
from jaxspec.bench.timing import ignore_compile_time, timed_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("heads", nargs="+", help="folders that `jaxspec train` wrote")
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--every", type=int, default=1, help="take every nth question")
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2], help="fixed depths to run beside auto")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    load = functools.partial(jaxspec.Engine, args.model, reuse_prefixes=False, max_batch=1, max_context=4096)
    engines = {"Plain": load(None)}
    for head in args.heads:
        auto = ignore_compile_time(load(head))
        engines |= {f"{head}, depth {depth}": auto.with_depth(depth) for depth in args.depths}
        engines[f"{head}, depth auto"] = auto
    params, rounds = jaxspec.SamplingParams(max_tokens=args.tokens, temperature=0), collections.defaultdict(list)
    for question in read_questions(args.questions, None)[:: args.every]:
        for name, engine in engines.items():
            rounds[name].append(timed_round(engine, [encode(engine, question, params)], params))

    outputs = {name: [one.completions[0].token_ids for one in timed] for name, timed in rounds.items()}
    print("| | Acceptance by position | Tokens per step | Tokens/s | Against plain | Outputs equal to plain's |")
    print("|---" * 6 + "|")
    for name, timed in rounds.items():
        figures, plain = Figures.of(timed), Figures.of(rounds["Plain"])
        equal = sum(ours == theirs for ours, theirs in zip(outputs[name], outputs["Plain"], strict=True))
        print(
            f"| {name} | {', '.join(f'{share:.3f}' for share in figures.acceptance)} | {figures.tokens_per_step:.2f} "
            f"| {figures.tokens_per_second:.1f} | {figures.tokens_per_second / plain.tokens_per_second:.2f} "
            f"| {equal} of {len(timed)} |"
        )


if __name__ == "__main__":
    main()
