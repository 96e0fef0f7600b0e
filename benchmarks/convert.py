"""Times conversion against copying the weight files, and loading the converted folder against loading its source.

It also reports conversion's peak private memory. Each measurement is a new process, so it includes start-up as users
see it. The source is in the page cache throughout. The script needs Linux, and disk space for one more copy of the
model.
"""

import argparse
import collections
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxspec.convert.files.source import Source

LOAD = """
import sys, time, jaxspec
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
open_model(Source(sys.argv[1], None, "model")).tokenizer  # This keeps slow imports out of the timing.
began = time.perf_counter()
jaxspec.Engine(sys.argv[1], None)
print(time.perf_counter() - began)
"""


def private_bytes(pid: int) -> int:
    """Returns a process's anonymous memory. Mapped files are left out, because the OS can reclaim their pages."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * int(fields.get("RssAnon", "0").split()[0])


def run(*command: object) -> tuple[float, int]:
    """Runs a command, and returns its seconds and its peak private memory."""
    os.sync()
    began, peak = time.perf_counter(), 0
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - began, peak


def copy(source: Path, out: Path) -> float:
    out.mkdir()
    seconds, _ = run("cp", "--reflink=never", *source.glob("*.safetensors"), out)
    shutil.rmtree(out)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    source = Path(args.model)
    if not source.is_dir():
        (fetched := Source(args.model, None, "model")).fetch(["*.safetensors"])
        source = fetched.folder

    times, peaks = collections.defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out"
        convert = sys.executable, "-m", "jaxspec.convert", source, out
        for _ in range(args.rounds):
            # A virtual machine may return free memory to its host within seconds, and is slow to get it back. The
            # converter writes only after its start-up, so the dry run gives the first copy the same delay.
            times["Start-up (--dry-run)"].append(run(*convert, "--dry-run")[0])
            times["Copy"].append(copy(source, out))
            times["Copy again, into memory that was just freed"].append(copy(source, out))
            seconds, peak = run(*convert)
            times["Convert, flushed to disk"].append(seconds)
            peaks.append(peak)
            loads = {"Load the result, at its first reading": out, "Load the source": source, "Load the result": out}
            for name, model in loads.items():
                times[name].append(float(subprocess.check_output([sys.executable, "-c", LOAD, model])))
            shutil.rmtree(out)

    print("| | Median, s | Range, s |\n|---|---|---|")
    for name, samples in times.items():
        print(f"| {name} | {statistics.median(samples):.2f} | {min(samples):.2f} to {max(samples):.2f} |")
    print(f"\nConverting peaks at {max(peaks) / 1e9:.2f} GB of private memory.")


if __name__ == "__main__":
    main()
