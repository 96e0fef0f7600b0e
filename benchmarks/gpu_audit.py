"""What XLA makes of a Qwen3-8B step for an H100, read from the compiled program. It needs no device."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import gpu_compiler
import jax
import jax.numpy as jnp
import shapes

from jaxspec import runner, step
from jaxspec.cache import PAGE_SIZE, Layout
from jaxspec.drafters.ngram import NGram
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import pallas_kernels

CONTEXT = 1024
LAYOUT = Layout(pages=8192, slots=8, max_context=40960, longest_write=512)
FREE = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*?)\)(?:, |$)", re.MULTILINE)


def count_bytes(types: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


def traffic(hlo: str, partly_used: set[int]) -> tuple[int, int, int]:
    """Launches, copies among them, and the bytes of all their operands and results but those of the given sizes."""
    sizes, launches, copies, moved = {}, 0, 0, 0
    for name, types, operation, operands in INSTRUCTION.findall(hlo[hlo.index("\nENTRY") :]):
        if operation in ("while", "conditional"):
            raise SystemExit(f"The step holds a {operation}, whose launches this audit cannot count.")
        sizes[name] = count_bytes(types)
        if operation not in FREE:
            touched = [sizes[name], *(sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands))]
            is_copy = bool(re.search("copy|transpose", f"{operation} {name}"))
            launches, copies = launches + 1, copies + is_copy
            moved += sum(size for size in touched if is_copy or size not in partly_used)
    return launches, copies, moved


def audit(fields: dict[str, Any], depth: int) -> str:
    compute = Compute(pallas_kernels(interpret=False), jnp.dtype("bfloat16"))
    models = step.Models(gpu_compiler.abstract(shapes.plans(fields, None, compute)[0]), NGram())
    (structure, weights), state = runner.flatten(models), jax.eval_shape(lambda: step.init_state(models, LAYOUT))
    batch = step.Batch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(1,), (1, LAYOUT.table_width)]))
    jitted = runner.jitted(step.decode, structure, None, bucket=step.Bucket(depth + 1, None))
    with tempfile.TemporaryDirectory() as dump:
        args = [weights, runner.FlatState.of(state), batch]
        compiled, spilled = gpu_compiler.build("NVIDIA H100", jitted, args, Path(dump))

    pools, table = jax.tree.leaves(state.cache), 2 * fields["vocab_size"] * fields["hidden_size"]
    launches, copies, moved = traffic(compiled.as_text(), {2 * pools[0].size, table})
    cache = sum(2 * pool.size // len(pool) for pool in pools) * CONTEXT // PAGE_SIZE
    least = sum(weight.size * weight.dtype.itemsize for weight in weights) - table + cache
    moved += table + cache  # The LM head is read whole. The embedding, of the same size, is not.
    return (
        f"| {depth} | {launches} | {copies} | {sum(spilled.values())} | {moved / 1e9:.2f} | {least / 1e9:.2f} "
        f"| {moved / least:.3f} |"
    )


def report(fields: dict[str, Any]) -> None:
    print("| Depth | Launches | Copies | Bytes spilled by Pallas kernels | GB moved | The least GB | Ratio |")
    print("|---" * 7 + "|")
    for depth in 0, 4:
        print(audit(fields, depth), flush=True)
