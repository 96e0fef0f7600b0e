"""One engine's timed turn."""

from collections.abc import Sequence

from jaxspec.bench.result import Round
from jaxspec.engine.engine import Engine
from jaxspec.errors import PromptError
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import SamplingParams


def as_if_warm(engine: Engine) -> Engine:
    """It then chooses its depths as after a long run, with no thought of what compiling them costs."""
    engine.core.depths.ignores_compile_time = True
    return engine


def timed_round(engine: Engine, batch: list[list[int]], params: SamplingParams) -> Round:
    began = engine.core.runner.clock()
    completions = engine.generate(batch, params, progress=False)
    seconds = engine.core.runner.clock() - began
    engine.core.runner.synchronize()  # A step that was dispatched ahead must not run in another engine's turn.
    if error := next(filter(None, (out.error for out in completions)), None):
        raise PromptError(f"A request failed, so the figures would mislead. {error}")
    return Round(completions, sum(map(len, batch)), seconds)


def require_steps(*runs: Sequence[Completion]) -> None:
    if not all(any(out.stats.tokens_by_step for out in outs) for outs in runs):
        raise PromptError("Every output ended at its first token, so there is nothing to time. Give other prompts.")
