"""Times an engine on one batch of prompts."""

from collections.abc import Sequence

from jaxspec.bench.result import Round
from jaxspec.engine.engine import Engine
from jaxspec.errors import PromptError
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import SamplingParams


def ignore_compile_time(engine: Engine) -> Engine:
    """Makes the engine choose depths without regard to compile time, as it does after a warm-up, and returns it."""
    engine.core.depths.ignores_compile_time = True
    return engine


def timed_round(engine: Engine, batch: list[list[int]], params: SamplingParams) -> Round:
    began = engine.core.runner.clock()
    completions = engine.generate(batch, params, progress=False)
    seconds = engine.core.runner.clock() - began
    engine.core.runner.synchronize()  # A step that is still in flight must not run while another engine is timed.
    if error := next(filter(None, (out.error for out in completions)), None):
        raise PromptError(f"A request failed, so the figures would mislead. {error}")
    return Round(completions, sum(map(len, batch)), seconds)


def require_steps(*runs: Sequence[Completion]) -> None:
    if not all(any(out.stats.tokens_by_step for out in outs) for outs in runs):
        raise PromptError("Every output ended at its first token, so there is nothing to time. Give other prompts.")
