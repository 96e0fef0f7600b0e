"""Measures the time from a process's start to its first token, with warm caches, against transformers."""

import argparse
import collections
import os
import statistics
import subprocess
import sys
import time

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
OURS = """
import jaxspec
print(next(jaxspec.Engine({model!r}).stream({chat}, temperature=0)).token_ids[0], flush=True)
"""
THEIRS = """
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained({model!r}).apply_chat_template({chat}, add_generation_prompt=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained({model!r}, dtype="DTYPE")
print(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item(), flush=True)
"""  # noqa: E501
PROGRAMS = {
    "jaxspec, without PyTorch": "import sys; sys.modules['torch'] = None" + OURS,
    "jaxspec, with PyTorch installed": OURS,
    **{f"transformers, {dtype}": THEIRS.replace("DTYPE", dtype) for dtype in ("bfloat16", "float32")},
}


def first_token(program: str) -> tuple[float, str]:
    command, env = [sys.executable, "-c", program], os.environ | {"HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env, text=True) as process:
        token, seconds = process.stdout.readline(), time.perf_counter() - began
    if process.returncode:
        raise SystemExit(f"This failed. The model must be in the hub's cache already.\n{program}")
    return seconds, token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = {name: program.format(model=args.model, chat=CHAT) for name, program in PROGRAMS.items()}
    if len({first_token(program)[1] for program in programs.values()}) > 1:
        raise SystemExit("The first tokens differ.")
    times = collections.defaultdict(list)
    for name in [*programs] * args.rounds:
        times[name].append(first_token(programs[name])[0])
    print("| | Median, s | Range, s |\n|---|---|---|")
    for name, samples in times.items():
        print(f"| {name} | {statistics.median(samples):.1f} | {min(samples):.1f} to {max(samples):.1f} |")


if __name__ == "__main__":
    main()
