"""On a GPU: the kernels against their definitions, their tile sizes, and whole steps of Qwen3-8B's shape.

Without one, it audits the step as compiled for an H100. Nothing is downloaded.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import gpu_audit
import gpu_timing
import jax
import shapes

from jaxspec.ops.kernels import pallas_kernels

ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="check this script: a tiny model, in the interpreter")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The tests and transformers need the same card.
    fields = shapes.qwen3(1, 64, 128, 4, 2, 16, vocab_size=1024) if args.rehearse else shapes.TARGETS["Qwen3-8B"]
    if args.rehearse:
        gpu_audit.report(shapes.TARGETS["Qwen3-8B"] | {"num_hidden_layers": 1})  # Only its shapes are needed.
        trial = gpu_timing.Trial(fields, pallas_kernels(interpret=True), prompt_tokens=8, repeats=1, most_tilings=2)
    elif jax.default_backend() == "gpu":
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "not exhaustive", "tests/test_kernels.py"]
        if subprocess.run(tests, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cuda"}).returncode:
            raise SystemExit("A kernel differs from its definition, so its speed is of no interest.")
        trial = gpu_timing.Trial(fields, pallas_kernels(interpret=False))
    else:
        print("JAX sees no GPU, so this audits the step as compiled for an H100.\n")
        return gpu_audit.report(fields)
    for part in trial.sweep, trial.steps:
        print()
        part()


if __name__ == "__main__":
    main()
