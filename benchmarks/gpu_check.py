"""Checks and times jaxspec on a GPU, from a bare checkout. It installs, builds and downloads nothing.

Each part runs in a process of its own, so a crash or a hang stops no other part. Without a GPU, only the audit runs.
"""

import argparse
import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.gpu.report import Report  # noqa: E402


class Part(NamedTuple):
    function: str  # The module in benchmarks/gpu, and the function in it.
    help: str
    xla_flags: str = ""
    workers: int = 1  # A part that mostly compiles spreads its cases over this many processes.


NO_TUNING = "--xla_gpu_autotune_level=0"  # Parts that time nothing compile much faster without it.
QUICK_CODEGEN = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"  # For the rehearsal.
PARTS = {
    "kernels": Part("kernels.compare", "each kernel against its definition, at real sizes", NO_TUNING),
    "engines": Part("engines.compare", "a bfloat16 engine for each kind of drafter against transformers", NO_TUNING, 8),
    "agreement": Part("agreement.measure", "how often speculation and batching give plain decoding's tokens"),
    "greedy": Part("speed.greedy", "steps, prompt chunks and compile times at Qwen3-8B's size"),
    "sampling": Part("speed.sampling", "the same steps with Qwen3's top-k and top-p"),
    "transformers": Part("peer.measure", "the same model with a static cache and torch.compile"),
    "backends": Part("sweep.compare", "each kernel's time with Mosaic GPU, Triton and XLA"),
    "attention": Part("sweep.compare_other_attention", "the same for attention with sinks and for latent attention"),
    "sweep": Part("sweep.measure", "the kernels' tile sizes, on more data than the L2 cache holds"),
    "kernel-tests": Part("kernels.run_tests", "the test suite's random and edge cases for the kernels", NO_TUNING),
    "audit": Part("audit.measure", "graphs, launches and bytes of the step as compiled for an H100; needs no GPU"),
}


def main() -> int:
    listing = "\n".join(f"  {name:14}{part.help}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all, in the order below")
    add("--rehearse", action="store_true", help="run on the CPU at tiny sizes, with the kernels in the interpreter")
    add("--only", action="append", default=[], metavar="TEXT", help="run the cases whose name holds this; repeatable")
    add("--skip", action="append", default=[], metavar="TEXT", help="leave such cases out; repeatable")
    add("--without", action="append", default=[], choices=["mosaic", "triton"], help="leave out a Pallas backend")
    add("--output", type=Path, default=ROOT / "build/gpu-check.jsonl", help="the file that results are appended to")
    add("--time-limit", type=float, default=470, metavar="SECONDS", help="for each part (default: %(default)s)")
    add("--worker", type=int, nargs=2, help=argparse.SUPPRESS)  # Its index and the count of workers.
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    if args.worker:
        return max(run_here(name, args) for name in args.parts)

    if not args.parts and not args.rehearse and not shutil.which("nvidia-smi"):
        print("This machine has no NVIDIA driver, so only the audit runs. --rehearse runs every part on the CPU.")
        args.parts = ["audit"]
    failed = [name for name in args.parts or PARTS if not run_in_children(name, args)]
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'No part failed'}. The results are in {args.output}.")
    return int(bool(failed))


def run_in_children(name: str, args: argparse.Namespace) -> bool:
    """Returns whether the part passed. This process never imports JAX, so it holds none of the card."""
    on_cpu = args.rehearse or name == "audit"
    quick_codegen = QUICK_CODEGEN if args.rehearse and name != "audit" else ""
    env = os.environ | {
        "JAX_PLATFORMS": "cpu" if on_cpu else "cuda,cpu",  # Host callbacks need the CPU backend too.
        "XLA_FLAGS": f"{PARTS[name].xla_flags} {quick_codegen} {os.environ.get('XLA_FLAGS', '')}".strip(),
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-u", __file__, name, "--output", str(args.output)]
    command += ["--rehearse"] * args.rehearse
    command += [f"--{flag}={text}" for flag in ("only", "skip", "without") for text in getattr(args, flag)]
    print(f"\n== {name}: {PARTS[name].help}", flush=True)
    workers, began = min(PARTS[name].workers, os.cpu_count() or 1), time.monotonic()
    if workers > 1:  # They share the card, so none may take JAX's usual 75% of it.
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    commands = ([*command, "--worker", str(index), str(workers)] for index in range(workers))
    children = [subprocess.Popen(one, env=env, start_new_session=True) for one in commands]
    try:
        statuses = [child.wait(began + args.time_limit - time.monotonic()) for child in children]
        problem = f"it ended with status {next(filter(None, statuses))}" if any(statuses) else None
    except subprocess.TimeoutExpired:
        problem = f"it was stopped after {args.time_limit:g} s"
    finally:
        for child in children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # Its own children may hold the card too.
                child.wait()
    summary = {"seconds": round(time.monotonic() - began)} | ({"reason": problem} if problem else {})
    Report(name, args.output).write("whole part", "failed" if problem else "ok", summary)
    return problem is None


def run_here(name: str, args: argparse.Namespace) -> int:
    if name == "audit":  # `make` keeps XLA's GPU compiler here on a machine without a GPU.
        sys.path.append(str(ROOT / ".venv/cuda-compiler"))
    from benchmarks.gpu import setup

    module, function = PARTS[name].function.split(".")
    report = Report(name, args.output, args.only, args.skip, *args.worker)
    chosen = setup.choose(args.rehearse, args.without)
    versions = setup.versions() | {"backends": " ".join(chosen.backends)}
    if report.worker == 0:
        report.write("versions", "ok", versions)
    if versions["device"] == "cpu" and not args.rehearse and name != "audit":
        sys.exit("JAX sees no GPU. --rehearse runs this part on the CPU.")
    getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(report, chosen)
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
