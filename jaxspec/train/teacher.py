"""Runs the frozen target, and returns its final hidden state at every position."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.config import CacheConfig, pages_for
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.decoding.step import Models
from jaxspec.drafters.none import NoDrafter
from jaxspec.engine.cache_planner import state_bytes
from jaxspec.engine.engine import Engine
from jaxspec.errors import TrainingError
from jaxspec.layers.weights import SHAPES_ONLY
from jaxspec.sampling_params import UNFILTERED, SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.train.progress import MIN_TOKENS

TEMPERATURE, CONTEXT = 0.8, 1024
CPU_BATCH, CPU_CHUNK, CPU_CACHE_BYTES = 48, 48, 2**31
# This turns off the checkpoint's default filters, penalties and stop strings.
SAMPLING: dict[str, Any] = UNFILTERED | {"temperature": TEMPERATURE, "stop": ()}


class Task(NamedTuple):
    """One request for the target."""

    tokens: list[int]
    new_tokens: int  # The target generates at most this many tokens. With 0, it only prefills.
    ignore_eos: bool = False


class Trace(NamedTuple):
    """The tokens that the target ran for one task, and its hidden state at each."""

    tokens: np.ndarray  # [length]
    states: np.ndarray  # float16 [length, hidden], after the final norm


def engine_sizes(model: Checkpoint, request_tokens: int) -> dict[str, int]:
    """Returns a `Teacher`'s engine options. On a CPU, its KV cache is kept small to leave memory for training."""
    context = min(CONTEXT, model.max_context)
    if jax.default_backend() != "cpu":
        return {"max_context": context, "max_batch": 256}
    cache_config = CacheConfig(pages_for(request_tokens), 1, context, CPU_CHUNK)
    bytes_per_request = state_bytes(Models(model.abstract_model(SHAPES_ONLY), NoDrafter()), cache_config)
    batch = max(1, min(CPU_BATCH, CPU_CACHE_BYTES // bytes_per_request))
    cache_tokens = max(batch * request_tokens, context)
    return {"max_context": context, "max_batch": batch, "cache_tokens": cache_tokens, "chunk_tokens": CPU_CHUNK}


class Teacher:
    """Runs the target with plain decoding to produce training data."""

    def __init__(self, model: Any, **options: Any):
        engine = Engine(model, None, **options)
        self.target, self.max_batch, self.max_context = engine.loaded.target, engine.max_batch, engine.max_context
        self._core, self._input_processor = engine.core, engine.input_processor
        self._core.buckets.min_batch = self.max_batch  # Padding is nearly free, and compiling more programs is not.

    def run(self, tasks: Sequence[Task], first_seed: int, deadline: float) -> list[Trace]:
        """Runs the tasks until they end or the `time.monotonic` deadline passes.

        A trace leaves out any prefix that its task shares with an earlier one, since the prefix cache supplies that.
        """
        params = [
            SamplingParams(max_tokens=max(task.new_tokens, 1), ignore_eos=task.ignore_eos, seed=seed, **SAMPLING)
            for seed, task in enumerate(tasks, first_seed)
        ]
        requests = [one for (one,) in self._input_processor.make_requests([task.tokens for task in tasks], params)]
        try:
            for request in requests:
                request.return_hidden_states = True
                self._core.add_request(request)
            while not all(request.finish_reason for request in requests):
                if time.monotonic() > deadline and sum(map(len, map(_states, requests))) > 2 * MIN_TOKENS:
                    break
                self._core.step()
            return [*map(_trace, requests)]
        finally:
            for request in requests:
                self._core.abort(request)
            # This frees the KV cache for training, and makes each call's result independent of the calls before it.
            self._core.reset()


def _states(request: Request) -> dict[int, np.ndarray]:
    """Returns the hidden states by position. A preempted request has run some positions twice."""
    states: dict[int, np.ndarray] = {}
    length = len(request.prompt)
    for output in request.outputs:
        if output.hidden_states is not None:
            states |= enumerate(output.hidden_states, length - 1 if output.chunk_start is None else output.chunk_start)
        length += len(output.token_ids)
    return states


def _trace(request: Request) -> Trace:
    if request.finish_reason == "error":
        raise TrainingError(f"The target failed on the training data: {request.outputs[-1].error}")
    positions = sorted(states := _states(request))
    return Trace(np.array(request.tokens, np.int32)[positions], np.array([states[at] for at in positions], np.float16))
