"""Acceptance and speed of trained heads, in greedy decoding of Spec-Bench questions at batch 1.

The contestants take turns on each question, so a machine whose speed drifts treats them alike.
"""

import argparse
import collections
import functools
import json
from pathlib import Path

import numpy as np

import jaxspec
from jaxspec.bench.timing import as_if_warm


def depth_flag(text: str) -> int | str:
    return text if text == "auto" else int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("heads", nargs="+", help="folders that `jaxspec train` wrote")
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--every", type=int, default=1, help="take every nth question")
    parser.add_argument("--depths", type=depth_flag, nargs="+", default=[1, 2, "auto"])
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    load = functools.partial(jaxspec.Engine, args.model, reuse_prefixes=False, max_batch=1, max_context=4096)
    engines = {"Plain": load(None)}
    engines |= {
        f"{head}, depth {depth}": as_if_warm(load(head, depth=depth)) for head in args.heads for depth in args.depths
    }
    rows = [json.loads(line) for line in args.questions.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    runs = collections.defaultdict(list)
    for row in rows[:: args.every]:
        chat = [{"role": "user", "content": row["turns"][0]}]
        for name, engine in engines.items():
            runs[name].append(engine.generate(chat, max_tokens=args.tokens, temperature=0))
            engine._runner.wait()  # A step that was dispatched ahead must not run in the next one's turn.

    def speed(outs: list[jaxspec.Completion]) -> float:
        return sum(sum(out.stats.tokens_by_step) for out in outs) / sum(out.stats.decode_seconds for out in outs)

    print("| | Acceptance by position | Tokens per step | Tokens/s | Against plain | Outputs equal to plain's |")
    print("|---" * 6 + "|")
    for name, outs in runs.items():
        accepted, drafted = (np.sum([getattr(out.stats, of) for out in outs], axis=0) for of in ("accepted", "drafted"))
        per_step = np.mean([count for out in outs for count in out.stats.tokens_by_step])
        equal = sum(out.token_ids == plain.token_ids for out, plain in zip(outs, runs["Plain"], strict=True))
        acceptance = ", ".join(f"{share:.3f}" for share in accepted[drafted > 0] / drafted[drafted > 0])
        print(
            f"| {name} | {acceptance} | {per_step:.2f} "
            f"| {speed(outs):.1f} | {speed(outs) / speed(runs['Plain']):.2f} | {equal} of {len(outs)} |"
        )


if __name__ == "__main__":
    main()
