"""Measures a depth-3 step against a plain step, and the cost of idle experts, on random bfloat16 weights.

The models have real shapes. The engines alternate, so any drift in the machine's speed affects them equally. A second
run counts the weight bytes that each step reads, including the experts that its tokens were routed to.
"""

import argparse
import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import shapes
from flax import nnx

from jaxspec import SamplingParams
from jaxspec.config import EngineConfig
from jaxspec.convert.files.upstream import read_config
from jaxspec.convert.names import Plan
from jaxspec.decoding import step
from jaxspec.distributed.devices import Devices
from jaxspec.drafters import mtp
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.engine.core import EngineCore
from jaxspec.layers.weights import Compute, Matrix, TokenIds
from jaxspec.models import configs, qwen3
from jaxspec.ops.kernels import Kernels, choose_kernels
from jaxspec.scheduler.request import Request

DEPTH, CHUNK, CONTEXT, BUSY_EXPERTS = 3, 128, 1024, 32
QWEN3 = shapes.TARGETS["Qwen3-0.6B"]
SMALL_QWEN3_5 = shapes.qwen3_5(24, 1024, 3584, 8, 2, 256, value_heads=16, tie_word_embeddings=True)
SMALL_MOE = shapes.qwen3(24, 1024, 0, 16, 4, 128, model_type="qwen3_moe", num_experts=64, moe_intermediate_size=512)
CASES: dict[str, tuple[Any, Any]] = {
    "Qwen3-0.6B, an MTP head of one Qwen3 layer": (QWEN3, "qwen3 head"),
    "Qwen3-0.6B, EAGLE-3": (QWEN3, shapes.eagle3(QWEN3)),
    "Gemma 4 E2B, its assistant": (shapes.TARGETS["Gemma 4 E2B"], shapes.DRAFTS["Gemma 4 E2B assistant"]),
    "Qwen3.5, 24 layers of width 1024, its head": (SMALL_QWEN3_5, "mtp"),
    "Qwen3-MoE, 24 layers of width 1024, 8 of 64 experts, EAGLE-3": (SMALL_MOE, shapes.eagle3(QWEN3)),
    "Qwen3.5-35B-A3B cut to 8 layers of 128 experts, its head": (shapes.qwen3_5_moe(8, 128), "mtp"),
}


class RandomWeights:
    """Fills modules with random weights. Modules with the same paths and shapes share their arrays."""

    def __init__(self, kernels: Kernels, busy_experts: int | None = None):
        self._kernels, self._busy_experts, self._arrays = kernels, busy_experts, {}
        self._random = np.random.default_rng(0)
        # The length is odd, so that no two rows of a matrix are equal.
        self._noise = self._random.standard_normal(2**24 + 1, np.float32)

    def fill(self, module: Any) -> Any:
        for path, variable in nnx.iter_graph(module):
            if isinstance(variable, nnx.Variable):
                key = type(module), path, variable.shape
                if key not in self._arrays:
                    self._arrays[key] = jax.device_put(self._draw(path, variable))
                variable.set_value(self._arrays[key])
        return module

    def _draw(self, path: tuple, variable: nnx.Variable) -> np.ndarray:
        shape = variable.shape
        if isinstance(variable, TokenIds):
            return self._random.permutation(variable.vocab_size)[: shape[0]].astype(np.int32)
        if not isinstance(variable, Matrix):
            return self._random.uniform(0.5, 1, shape).astype(np.float32)
        noise = np.roll(self._noise, self._random.integers(len(self._noise)))[: math.prod(shape)]
        values = np.resize((noise / shape[-1] ** 0.5).astype(jnp.bfloat16), shape)
        if self._busy_experts and path[-2:] == ("gate", "weight"):
            values[self._busy_experts :] = 0  # A logit of 0 is hardly ever among the top 8 of 32.
        return self._kernels.pack(values)


def byte_counting_kernels(kernels: Kernels, read: list[int]) -> Kernels:
    """Returns kernels that append to `read` the weight bytes of each matmul whose input is not all padding."""

    def counted(run: Callable, matrices: Callable[..., int]) -> Callable:
        def counted_run(x: jax.Array, weight: jax.Array, *args: Any, **options: Any) -> Any:
            size = math.prod(weight.shape[-3:]) * weight.dtype.itemsize
            jax.debug.callback(lambda x, *rest: read.append(size * matrices(np.asarray(x), *rest)), x, *args[:1])
            return run(x, weight, *args, **options)

        return counted_run

    return dataclasses.replace(
        kernels,
        matmul=counted(kernels.matmul, lambda x, _: int(x.any())),
        local_argmax=counted(kernels.local_argmax, lambda x, _: int(x.any())),
        expert_matmul=counted(kernels.expert_matmul, lambda x, experts: len({*np.asarray(experts)[x.any(axis=1)]})),
    )


def build(target: Any, draft: Any, kernels: Kernels, weights: RandomWeights) -> dict[int, EngineCore]:
    """Returns an engine core for plain decoding and one with the drafter, by depth."""
    compute = Compute(kernels, jnp.dtype("float32"))
    target_plan, draft_plan = shapes.plans(target, draft, compute)
    models = step.Models(weights.fill(target_plan.module), weights.fill(_drafter(draft_plan, target, compute)))
    sizes = {"max_batch": 1, "max_context": CONTEXT, "chunk_tokens": CHUNK, "reuse_prefixes": False}
    return {depth: EngineCore(models, EngineConfig(depth=depth, **sizes), Devices()) for depth in (0, DEPTH)}


def _drafter(plan: Plan | None, target: Any, compute: Compute) -> Drafter:
    if plan is not None:
        return plan.module
    config = read_config(target)  # Qwen3 is published without a head.
    layer, hidden = qwen3.layer(config, configs.FULL, compute), config.hidden_size
    head = mtp.Step(hidden, [layer], configs.norm(config, compute), compute, state_first=False)
    return mtp.MTP(hidden, [head], Vocabulary(), compute)


def start(core: EngineCore, prompt_tokens: int) -> Request:
    """Returns a request whose prompt has run. It samples, since a random model's greedy output loops on few experts."""
    prompt = np.random.default_rng(0).integers(0, 100_000, prompt_tokens).tolist()
    core.add_request(request := Request(prompt, SamplingParams(temperature=1), CONTEXT))
    while len(request.tokens) < prompt_tokens + 2:
        core.step()
    return request


def run_steps(core: EngineCore, request: Request, steps: int) -> float:
    """Returns seconds per step. The first step is left out: it was dispatched before the other engine ran."""
    for _ in range(1 + steps):
        core.step()
    core.runner.synchronize()
    assert not request.finish_reason, request.finish_reason
    return statistics.mean(output.seconds for output in request.outputs[-steps:])


def time_alternately(cores: dict[Any, EngineCore], args: argparse.Namespace) -> dict[Any, list[float]]:
    requests = {name: start(core, args.prompt_tokens) for name, core in cores.items()}
    rounds = [{name: run_steps(cores[name], requests[name], 4) for name in cores} for _ in range(args.rounds + 1)]
    return {name: [times[name] for times in rounds[1:]] for name in cores}


def median_ratio(times: list[float], baseline: list[float]) -> float:
    return statistics.median(ours / theirs for ours, theirs in zip(times, baseline, strict=True))


def step_costs(target: Any, draft: Any, kernels: Kernels, args: argparse.Namespace) -> str:
    weights, read, bytes_per_step = RandomWeights(kernels), [], {}
    times = time_alternately(build(target, draft, kernels, weights), args)
    for depth, core in build(target, draft, byte_counting_kernels(kernels, read), weights).items():
        request = start(core, args.prompt_tokens)
        run_steps(core, request, 1)
        jax.effects_barrier()
        read.clear()
        run_steps(core, request, 15)
        jax.effects_barrier()
        bytes_per_step[depth] = sum(read) / 16
    plain, deep = (1e3 * statistics.median(times[depth]) for depth in (0, DEPTH))
    ratios = median_ratio(times[DEPTH], times[0]), bytes_per_step[DEPTH] / bytes_per_step[0]
    return f"{plain:.0f} | {deep:.0f} | {ratios[0]:.2f} | {ratios[1]:.2f}"


def idle_experts(kernels: Kernels, args: argparse.Namespace) -> None:
    """Prints step times with 32 and with 256 experts. The routers choose only among the first 32 in both cases."""
    weights, counts = RandomWeights(kernels, BUSY_EXPERTS), (32, 256)
    cores = {
        (count, depth): core
        for count in counts
        for depth, core in build(shapes.qwen3_5_moe(4, count), "mtp", kernels, weights).items()
    }
    times = time_alternately(cores, args)
    print("| Depth | 32 experts, ms | 256 experts, ms | Ratio |\n" + "|---" * 4 + "|")
    for depth in (0, DEPTH):
        few, many = (times[count, depth] for count in counts)
        medians = f"{1e3 * statistics.median(few):.0f} | {1e3 * statistics.median(many):.0f}"
        print(f"| {depth} | {medians} | {median_ratio(many, few):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='run the cases whose name contains this text; the last is "idle"')
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    kernels = choose_kernels("cpu", jax.devices()[0])
    print("| Target and drafter | Plain step, ms | Depth 3, ms | Time ratio | Byte ratio |\n" + "|---" * 5 + "|")
    for name, (target, draft) in CASES.items():
        if args.only in name:
            print(f"| {name} | {step_costs(target, draft, kernels, args)} |", flush=True)
    if args.only in "idle":
        print()
        idle_experts(kernels, args)


if __name__ == "__main__":
    main()
