"""Measures mid-sized random audio encoders: their time against transformers', and their time and memory by length."""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.audio.limits import RATE
from jaxspec.convert.audio.perception import plan
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.weights import load_weights
from jaxspec.distributed.devices import Devices
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import choose_kernels

HIDDEN, BINS = 1024, 128
# These have the published window, cache and chunk sizes, with narrower and fewer layers.
TRANSCRIBE = {
    "asr_encoder_cfg": {"d_model": 640, "n_heads": 5, "n_layers": 8, "ff_expansion": 4},
    "diarization_model_cfg": {
        "encoder": {"d_model": 256, "n_heads": 4, "n_layers": 8, "ff_expansion": 4},
        "sortformer_modules": {"num_spks": 8, "fc_d_model": 256, "tf_d_model": 192},
    },
    "online_inference_length": 500,
    "chunk_left_context": 50,
    "chunk_right_context": 50,
    "diar_fifo_len": 40,
    "diar_spkcache_update_period": 300,
    "diar_spkcache_len": 188,
}
CONFORMER = {"d_model": 512, "n_heads": 4, "n_layers": 8, "ff_expansion_factor": 4, "subsampling_conv_channels": 256}


def load(folder: Path, kernels: str) -> AudioEncoder:
    compute = Compute(choose_kernels(kernels, jax.devices()[0]), jnp.dtype("float32"))
    fields, tensors = json.loads((folder / "config.json").read_text()), read_tensors(Source(folder, None, "model"))
    return AudioEncoder(
        load_weights(plan(fields, tensors.headers, HIDDEN, compute), tensors, compute.kernels, None, Devices())
    )


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(ours: AudioEncoder, theirs: Callable, clip: np.ndarray, rounds: int) -> str:
    """Returns a table row. Each encoder runs once to compile and warm up, and then the two alternate."""
    difference = np.abs(ours(clip) - theirs(clip)).max()
    times = [[timed(partial(encode, clip)) for encode in (ours, theirs)] for _ in range(rounds)]
    own, other = map(statistics.median, zip(*times, strict=True))
    return f"{len(clip) / RATE:g} | {1e3 * own:.0f} | {1e3 * other:.0f} | {other / own:.2f} | {difference:.0e}"


def seconds_and_peak_bytes(work: Callable[[], Any]) -> tuple[float, int]:
    """Returns the time and peak memory of `work`. It polls, because the OS's own peak would be that of loading."""
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds = timed(work)
    done.set()
    return seconds, max([*sizes, process.memory_info().rss])


def scaling_rows(folder: Path, kernels: str, minute: np.ndarray, lengths: list[int]) -> list[str]:
    """Returns table rows of time and peak memory, for clips that last each of `lengths` minutes."""
    encoder, rows = load(folder, kernels), []
    for count in lengths:
        clip = np.tile(minute, count)
        # A minute is a whole number of windows plus half of one. So a clip of one minute, or of two for an even count,
        # compiles every bucket that the full clip needs.
        encoder(clip[: (2 - count % 2) * len(minute)])
        seconds, peak = seconds_and_peak_bytes(partial(encoder, clip))
        rows.append(f"{count} | {seconds:.2f} | {seconds / count:.2f} | {peak / 1e6:.0f}")
    return rows


def print_table(heading: str, rows: list[str]) -> None:
    print(f"| {heading} |", "|---" * (heading.count("|") + 1) + "|", *(f"| {row} |" for row in rows), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, nargs="*", default=[5, 30, 60], help="clip lengths to compare on")
    parser.add_argument(
        "--minutes", type=int, nargs="*", default=[1, 2, 5, 10], help="clip lengths for the memory table"
    )
    args = parser.parse_args()
    # These are imported here, so that the process whose memory is measured does not load PyTorch.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.oracles import checkpoints, perception

    towers = {
        "Transcribe": partial(perception.transcribe, HIDDEN, bins=BINS, **TRANSCRIBE),
        "FastConformer": partial(perception.conformer, HIDDEN, bins=BINS, encoder_chunk_size_seconds=30, **CONFORMER),
    }
    comparisons, scaling = [], []
    for kind, build in towers.items():
        fields, tensors = build()
        name = f"{kind}, {sum(tensor.numel() for tensor in tensors.values()) / 1e6:.0f}M"
        theirs = partial(perception.embed, perception.tower(fields, tensors), fields, tensors)
        with tempfile.TemporaryDirectory() as temporary:
            folder = checkpoints.write(Path(temporary), fields, tensors, with_tokenizer=False)
            ours = load(folder, args.kernels)
            comparisons += [
                f"{name} | {compare(ours, theirs, perception.speech(s), args.rounds)}" for s in args.seconds
            ]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                rows = fresh.submit(scaling_rows, folder, args.kernels, perception.speech(60), args.minutes).result()
            scaling += [f"{name} | {row}" for row in rows]
    print_table("Tower | Audio, s | jaxspec, ms | transformers, ms | Speed-up | Largest difference", comparisons)
    print_table("Tower | Audio, min | Time, s | Time per minute, s | Peak memory of the process, MB", scaling)


if __name__ == "__main__":
    main()
