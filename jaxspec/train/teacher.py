"""The frozen target: an engine that also hands back its final state at every position that it runs."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.decoding.step import Models
from jaxspec.drafters.base import Context, DraftState, Verified
from jaxspec.drafters.none import NoDrafter
from jaxspec.engine import memory
from jaxspec.engine.engine import Engine
from jaxspec.errors import TrainingError
from jaxspec.layers.kv_cache import CacheConfig, pages_for
from jaxspec.layers.weights import SHAPES_ONLY
from jaxspec.models.base import Target
from jaxspec.numerics import noise
from jaxspec.sampling_params import UNFILTERED, SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.scheduler.scheduler import Scheduler
from jaxspec.train.progress import FEWEST_TOKENS

TEMPERATURE, CONTEXT = 0.8, 1024
CPU_BATCH, CPU_CHUNK, CPU_CACHE_BYTES = 48, 48, 2**31
OWN_DISTRIBUTION: dict[str, Any] = UNFILTERED | {"temperature": TEMPERATURE, "stop": ()}


class Task(NamedTuple):
    tokens: list[int]
    new_tokens: int  # The most that the target adds. With 0 it only reads.
    ignore_eos: bool = False


class Trace(NamedTuple):
    tokens: np.ndarray  # [length]
    states: np.ndarray  # float16 [length, hidden]: after the final norm, at each of the tokens


class Recorder(NoDrafter):
    """Proposes nothing, and passes on what it observes. So the states cost no second pass over the text."""

    def __init__(self, note: Callable[..., None]):
        self.note = note

    def observe(self, state: DraftState, context: Context, verified: Verified) -> DraftState:
        view = verified.view
        jax.debug.callback(self.note, context.rows.key, view.starts, view.counts, verified.features.hidden)
        return state


def engine_sizes(model: Checkpoint, usual_tokens: int) -> dict[str, int]:
    """Options for a `Teacher` whose cache, for requests of the usual length, leaves memory for training."""
    context = min(CONTEXT, model.max_context)
    if jax.default_backend() != "cpu":
        return {"max_context": context, "max_batch": 256}
    layout = CacheConfig(pages_for(usual_tokens), 1, context, CPU_CHUNK)
    each = memory.state_bytes(Models(model.abstract_model(SHAPES_ONLY), NoDrafter()), layout)
    batch = max(1, min(CPU_BATCH, CPU_CACHE_BYTES // each))
    cache_tokens = max(batch * usual_tokens, context)
    return {"max_context": context, "max_batch": batch, "cache_tokens": cache_tokens, "chunk_tokens": CPU_CHUNK}


class Teacher(Engine):
    def __init__(self, model: Any, **options: Any):
        # By a request's noise key, which is all that names it on the device: its states by position.
        noted: dict[bytes, dict[int, np.ndarray]] = {}

        def note(*arrays: jax.Array) -> None:
            for key, start, count, states in zip(*map(np.asarray, arrays), strict=True):
                noted.get(key.tobytes(), {}).update(enumerate(states[:count].astype(np.float16), start))

        super().__init__(model, Recorder(note), **options)
        self._noted = noted
        self._dispatcher.fewest_rows = self.max_batch  # One program. Padding is nearly free, and compiling is not.

    @property
    def target(self) -> Target:
        return self._runner.models().target

    def run(self, tasks: Sequence[Task], first_seed: int, deadline: float) -> list[Trace]:
        """What each task comes to by the `time.monotonic` deadline, without a beginning shared with an earlier one."""
        seeds = range(first_seed, first_seed + len(tasks))
        params = [
            SamplingParams(
                max_tokens=max(task.new_tokens, 1), ignore_eos=task.ignore_eos, seed=seed, **OWN_DISTRIBUTION
            )
            for task, seed in zip(tasks, seeds, strict=True)
        ]
        requests = [request for (request,) in self._intake.requests([task.tokens for task in tasks], params, None, {})]
        self._noted.update({noise.request_key(seed, 0).tobytes(): {} for seed in seeds})
        try:
            self._turns.take(lambda scheduler: scheduler.submit(requests))
            while not all(request.finish_reason for request in requests):
                if time.monotonic() > deadline and sum(map(len, self._noted.values())) > 2 * FEWEST_TOKENS:
                    break
                self._turns.take(Scheduler.advance)
            jax.effects_barrier()
            return [*map(_trace, requests, self._noted.values())]
        finally:
            self._noted.clear()
            self._turns.cancel(requests)
            # This frees the pool for training, and makes each call's result independent of the calls before it.
            self._turns.take(Scheduler.start_afresh)


def _trace(request: Request, states: dict[int, np.ndarray]) -> Trace:
    if request.finish_reason == "error":
        raise TrainingError(f"The target failed on the training data: {request.completion().error}")
    positions = [position for position in sorted(states) if position < len(request.tokens)]
    return Trace(np.array(request.tokens, np.int32)[positions], np.array([states[position] for position in positions]))
