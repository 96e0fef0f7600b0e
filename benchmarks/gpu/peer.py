"""Times transformers on random weights of the same shape, with a static cache and `torch.compile`."""

import itertools
import statistics
import time
from typing import Any

import torch
import transformers

from benchmarks.gpu.report import Figures, Report
from benchmarks.gpu.setup import Setup

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def measure(report: Report, setup: Setup) -> None:
    transformers.logging.set_verbosity_error()
    with torch.device("cpu" if setup.is_rehearsal else "cuda"):
        config = transformers.AutoConfig.for_model(**setup.model)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # transformers compiles by itself only on a GPU. The rehearsal traces the model too, but generates no C++.
    compile_config = transformers.CompileConfig(**{"backend": "eager", "mode": None} if setup.is_rehearsal else {})
    compile_config._compile_all_devices = True
    static = {"cache_implementation": "static", "compile_config": compile_config}
    for batch in 1, setup.batch:
        report.run(f"compiled, greedy, at batch {batch}", _time_step, setup, model, batch, static)
        report.run(
            f"compiled, with top-k and top-p, at batch {batch}", _time_step, setup, model, batch, static | SAMPLING
        )
    report.run("eager, greedy, at batch 1", _time_step, setup, model, 1, {})


def _time_step(setup: Setup, model: Any, batch: int, options: dict[str, Any]) -> Figures:
    """Times a decode step. A stopping criterion records when each token arrives, so prefill is not counted."""
    prompts, times = torch.randint(model.config.vocab_size, (batch, setup.context), device=model.device), []

    def record_time(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        tokens[0, -1].item()  # This waits for the device, as `generate` does after each token anyway.
        times.append(time.perf_counter())
        return torch.zeros(batch, dtype=torch.bool, device=tokens.device)

    def generate() -> float:
        times.clear()
        began, mask = time.perf_counter(), torch.ones_like(prompts)
        model.generate(
            prompts, attention_mask=mask, max_new_tokens=setup.steps + 1, stopping_criteria=[record_time], **options
        )
        assert len(times) == setup.steps + 1
        return time.perf_counter() - began

    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    first, _, last = generate(), generate(), generate()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs_before
    seconds = statistics.median(after - before for before, after in itertools.pairwise(times))
    return {"step_ms": 1e3 * seconds, "new_compiled_graphs": graphs, "compile_seconds": max(first - last, 0.0)}
