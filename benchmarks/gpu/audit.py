"""Compiles a Qwen3-8B step for an H100, and counts its launches and memory traffic. It needs no GPU."""

import collections
import importlib.util
import math
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks import shapes
from benchmarks.gpu import compiler
from benchmarks.gpu.report import Figures, Report, Skipped
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec import SamplingParams
from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.decoding import programs, step
from jaxspec.drafters.none import NoDrafter
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import pallas_kernels
from jaxspec.sampling_params import sampler_mode
from jaxspec.scheduler.buckets import FEWEST_TOP_LOGPROBS

CONTEXT = 1024
CACHE_CONFIG = CacheConfig(pages=8192, slots=32, max_context=40960, longest_write=512)
OPTIONS = {
    "greedy": SamplingParams(temperature=0),
    "top-k 20 and top-p 0.95": SamplingParams(temperature=0.6, top_k=20, top_p=0.95),
    "top-p with logprobs": SamplingParams(temperature=0.6, top_p=0.9, logprobs=5),
}
FREE_OPERATIONS = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*?)\)(?:, |$)", re.MULTILINE)


def array_bytes(types: str) -> list[int]:
    """Returns the size of each array in an HLO type, which may be a tuple."""
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return [int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays]


def measure(report: Report, setup: Setup) -> None:
    model = shapes.TARGETS["Qwen3-8B"] | ({"num_hidden_layers": 1} if setup.is_rehearsal else {})
    greedy, default, full = OPTIONS
    cases = [(None, greedy), (None, default), ("EAGLE-3", greedy), ("EAGLE-3", default), ("EAGLE-3", full)]
    for drafter, options in cases[: 1 if setup.is_rehearsal else None]:
        name = f"{drafter} at depth {DEPTH}" if drafter else "plain"
        report.run(f"{name}, {options}", audit, abstract_models(model, drafter), OPTIONS[options])


def abstract_models(model: shapes.Fields, drafter: str | None) -> step.Models:
    draft = shapes.eagle3(model) | {"eagle_aux_hidden_state_layer_ids": [model["num_hidden_layers"] // 2] * 3}
    target, eagle3 = shapes.plans(model, draft, Compute(pallas_kernels(interpret=False), jnp.dtype("bfloat16")))
    drafters = {None: NoDrafter(), "EAGLE-3": compiler.abstract(eagle3)}
    return step.Models(compiler.abstract(target), drafters[drafter])


def audit(models: step.Models, params: SamplingParams) -> Figures:
    """Compiles the batch-1 step that an engine would run for a request with these options."""
    if not importlib.util.find_spec("jax_plugins"):
        raise Skipped("JAX's CUDA plugin is not installed; `make gpu-check` installs it")
    width = 1 if isinstance(models.drafter, NoDrafter) else DEPTH + 1
    (structure, weights), state = (
        programs.flatten(models),
        jax.eval_shape(lambda: step.init_state(models, CACHE_CONFIG)),
    )
    batch = step.Batch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(1,), (1, CACHE_CONFIG.table_width)]))
    bucket = step.Bucket(width, sampler_mode(params), FEWEST_TOP_LOGPROBS)
    with tempfile.TemporaryDirectory() as dump:
        jitted, args = (
            programs.jitted(step.decode, structure, None, bucket=bucket),
            [weights, programs.FlatState.of(state), batch],
        )
        compiled, spilled, _ = compiler.build("NVIDIA H100", jitted, args, Path(dump))
        figures = structure_of(compiled, Path(dump)) | {"spilled_bytes": sum(spilled.values())}
    if figures["conditionals"]:  # The bytes then depend on the branches taken.
        return figures

    pools, table_bytes = jax.tree.leaves(state.cache), 2 * math.prod(models.target.head.weight.shape)
    cache = sum(2 * pool.size // len(pool) for pool in pools) * CONTEXT // PAGE_SIZE
    # The LM head and the embedding have the same size, but only the LM head is read in full.
    min_bytes = (
        sum(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves(models.target)) - table_bytes + cache
    )
    sparsely_read = {
        table_bytes,
        *(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state) if leaf.size > 2**20),
    }
    moved = traffic(compiled.as_text(), sparsely_read) + table_bytes + cache
    return figures | {"gigabytes_moved": moved / 1e9, "against_the_least_of_a_plain_step": moved / min_bytes}


def structure_of(compiled: jax.stages.Compiled, dump: Path) -> Figures:
    """Counts XLA's thunks, which are the units that it launches. A command buffer runs as one CUDA graph."""
    (listing,) = dump.glob("*thunk_sequence_after_thunk_passes.txt")
    thunks = re.findall(r"^([ \t]*)\d+: k(\w+)", listing.read_text(), re.MULTILINE)
    counts = collections.Counter(kind for _, kind in thunks)
    return {
        "command_buffers": counts["CommandBuffer"],
        "outside_them": sum(not indent and kind != "CommandBuffer" for indent, kind in thunks),
        "launches": len(thunks) - counts["CommandBuffer"],
        "loops": counts["While"],
        "conditionals": counts["Conditional"],
        "sorts": len(re.findall(r' sort\(|custom_call_target="[^"]*(?i:sort|topk)', compiled.as_text())),
    }


def traffic(hlo: str, sparsely_read: set[int]) -> int:
    """Returns the bytes of all launches' operands and results. Sizes in `sparsely_read` count only in a copy."""
    sizes, moved = {}, 0
    for name, types, operation, operands in INSTRUCTION.findall(hlo[hlo.index("\nENTRY") :]):
        sizes[name] = array_bytes(types)
        if operation not in FREE_OPERATIONS:
            touched = [size for array in [name, *re.findall(r"%([\w.-]+)", operands)] for size in sizes[array]]
            is_copy = bool(re.search("copy|transpose", f"{operation} {name}"))
            moved += sum(size for size in touched if is_copy or size not in sparsely_read)
    return moved
