"""Runs batches on the device. The runner alone owns the weights, the device state, the programs and the clock."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.config import CacheConfig
from jaxspec.decoding import programs, step
from jaxspec.distributed.devices import Devices, check_not_donated
from jaxspec.distributed.memory import Reservation
from jaxspec.drafters.base import Proposal
from jaxspec.engine import grammar_masks
from jaxspec.engine.batch_arrays import following_tokens, last_rows, pack_chunk, pack_request, pack_rows, unpack
from jaxspec.engine.cache_planner import state_bytes
from jaxspec.models.base import Audio
from jaxspec.sampling.sampler import Logprobs
from jaxspec.sampling_params import SamplerMode, SamplingParams
from jaxspec.scheduler.buckets import BatchShape, Buckets
from jaxspec.scheduler.kv_cache_manager import RunningRequest
from jaxspec.scheduler.request import Request, RequestOutput
from jaxspec.scheduler.scheduler import SchedulerOutput
from jaxspec.utils.progress import status_message

CATCH_UP_TOKENS = 32


class AudioEncodingError(Exception):
    """A request's clips could not be encoded. The device state is intact."""


class Future(NamedTuple):
    """A batch that is in flight. If dispatching it failed, `fetch` raises the error."""

    batch: SchedulerOutput
    dispatched_at: float = 0.0
    results: tuple[step.StepOutput, Logprobs | None] | None = None
    encoding_seconds: float = 0.0
    error: Exception | None = None


class ModelRunner:
    def __init__(
        self,
        models: step.Models,
        cache_config: CacheConfig,
        buckets: Buckets,
        depths: Sequence[int],
        devices: Devices,
        sampling: Mapping[str, Any] | None = None,
    ):
        """`sampling` has the fields that all of the engine's buckets share."""
        self._cache_config, self._buckets, self._depths, self._devices = cache_config, buckets, depths, devices
        self._bucket: Callable[..., step.Bucket] = functools.partial(step.Bucket, **sampling or {})
        self._structure = self.set_weights(models)
        self._state: programs.FlatState | None = None  # The first program allocates it.
        self._reservation = Reservation(devices, state_bytes(models, cache_config))
        self._compiled: dict[Hashable, Any] = {}
        self._paused_seconds = self.slowest_compile = self._fetched_at = 0.0

    @property
    def models(self) -> step.Models:
        return self._structure.merge(self._weights)

    @property
    def state(self) -> step.State | None:
        return self._state.unflatten() if self._state else None

    def set_weights(self, models: step.Models) -> programs.Structure:
        """Takes the weights of `models`, which must have the shapes and types of any earlier ones."""
        structure, weights = programs.flatten(models)
        devices, cache_config = self._devices, self._cache_config
        placed = zip(weights, structure.specs, strict=True)
        self._weights = [weight if spec else devices.replicate(weight) for weight, spec in placed]
        self._init_state = lambda: devices.shard(lambda _: programs.donatable_state(models, cache_config, weights))
        return structure

    def dispatch(self, batch: SchedulerOutput) -> Future:
        """Queues a batch on the device, and returns without waiting for it."""
        try:
            for running in batch.admitted:
                self._admit(running.slot, running.request, running.reused)
            for source, destination in batch.slot_copies:
                self.run(step.copy_slot, np.int32(source), np.int32(destination))
            encoding_seconds, began = self._encode_audio(batch), self.clock()
            for running in batch.catching_up:
                self._catch_up([running])
            if batch.spans:
                results = self._prefill(batch)
            elif batch.has_grammar:
                results = self._decode_with_grammars(batch), None
            else:
                results = self._decode(batch.rows, batch.shape, batch.width, batch.depth), None
            return Future(batch, began, jax.copy_to_host_async(results), encoding_seconds)
        except (jax.errors.JaxRuntimeError, AudioEncodingError) as error:
            return Future(batch, error=error)

    def wait_for(self, future: Future) -> None:
        jax.block_until_ready(future.results and future.results[0].tokens)

    def fetch(self, future: Future) -> list[RequestOutput]:
        if future.error:
            raise future.error
        output, scores = jax.tree.map(np.asarray, future.results)
        began, self._fetched_at = max(future.dispatched_at, self._fetched_at), self.clock()
        return unpack(future.batch, output, scores, self._fetched_at - began + future.encoding_seconds)

    def warmup(self, *, with_audio: bool) -> None:
        """Compiles every bucket by running it on padding rows, which changes no request."""
        config, buckets = self._cache_config, self._buckets
        self._admit(config.slots, Request([0], SamplingParams(), max_length=1), reused=0)
        if config.spare_slots:
            self.run(step.copy_slot, np.int32(0), np.int32(0))
        chunk_shapes = buckets.chunk_shapes(packed=False) + buckets.chunk_shapes(packed=True)
        for mode, (rows, width) in itertools.product(SamplerMode, chunk_shapes):
            chunk = step.prefill, pack_rows([], rows, config), np.zeros(rows, np.int32)
            bucket = self._bucket(width, mode, buckets.shape(1, mode).top_logprobs)
            hidden = self.run(*chunk, None, bucket=bucket).hidden_states
            self.run(step.score_prompt, hidden, np.zeros(hidden.shape[:2], np.int32), top=buckets.top_width(0))
            if with_audio and rows == 1:
                frames: Any = np.zeros((1, width + 1, hidden.shape[2]), np.float32), np.zeros((1, width + 1), bool)
                self.run(*chunk, Audio(*frames), bucket=bucket)
        shapes = {buckets.shape(rows, mode) for rows in range(1, config.max_batch + 1) for mode in SamplerMode}
        for shape, depth in itertools.product(sorted(shapes), self._depths):
            self._decode([], shape, depth + 1, depth)
        if len(self._depths) > 1 and self.models.drafter.rests:
            self._catch_up([])
        self.synchronize()

    def run(self, program: programs.Program, *args: Any, **static: Hashable) -> Any:
        """Queues one program of `step` on the state, compiling it if need be, and returns its other results."""
        if self._state is None:
            self._reservation.is_released = False
            self._state, self._reservation.is_allocated = programs.FlatState.of(self._init_state()), True
        key = program, *static.values(), *[leaf.shape for leaf in jax.tree.leaves(args)]
        if (compiled := self._compiled.get(key)) is None:
            paused_before = self._paused_seconds
            with self._pause_clock(), status_message(f"Compiling {program.__name__}"):
                function = programs.jitted(program, self._structure, self._devices.mesh, **static)
                compiled = self._compiled[key] = function.lower(self._weights, self._state, *args).compile()
            self.slowest_compile = max(self.slowest_compile, self._paused_seconds - paused_before)
        try:
            self._state, results = compiled(self._weights, self._state, *args)
        except (RuntimeError, ValueError):
            check_not_donated(self._weights)
            raise
        return results

    def synchronize(self) -> None:
        jax.block_until_ready(self._state)

    def reset(self) -> None:
        """Frees the device state, which an interrupted call may have donated and lost."""
        state, self._state, self._reservation.is_allocated = self._state, None, False
        for array in jax.tree.leaves(state):
            array.delete()  # A traceback may still refer to the array, and there may be no room for two KV caches.

    def release(self) -> None:
        """Lets others plan with the memory of the freed state, until the next program allocates it again."""
        self._reservation.is_released = True

    def clock(self) -> float:
        """Returns the seconds on a clock that stops while a program compiles or audio is encoded."""
        return time.perf_counter() - self._paused_seconds

    @contextlib.contextmanager
    def _pause_clock(self) -> Iterator[None]:
        self.synchronize()  # The batch in flight would otherwise run while the clock is stopped, and seem to be free.
        began = time.perf_counter()
        try:
            yield
        finally:
            self._paused_seconds += time.perf_counter() - began

    def _admit(self, slot: int, request: Request, reused: int) -> None:
        row = pack_request(request, reused, self._cache_config.max_context, self._buckets.vocab_size)
        self.run(step.admit, np.int32(slot), row)

    def _encode_audio(self, batch: SchedulerOutput) -> float:
        """Encodes a request's clips before the first chunk that needs them. Returns the seconds that this took."""
        audio = batch.rows[0].request.audio  # A request with audio has its chunks to itself.
        if not batch.spans or not audio or not audio.needs_encoding(batch.spans[0].start):
            return 0.0
        with self._pause_clock():
            try:
                return audio.encode()
            except Exception as error:
                raise AudioEncodingError(f"Its audio could not be encoded: {error!r}") from error

    def _prefill(self, batch: SchedulerOutput) -> tuple[step.StepOutput, Logprobs | None]:
        requests, width, shape = [running.request for running in batch.rows], batch.width, batch.shape
        audio = requests[0].audio.window(batch.spans[0].start, width + 1) if requests[0].audio else None
        bucket, scores = self._bucket(width, shape.mode, shape.top_logprobs), None
        rows, starts = pack_chunk(batch, self._cache_config)
        if batch.has_grammar:
            masks: Any = grammar_masks.first_masks(requests, last_rows(batch), shape.rows, self._buckets.vocab_size)
            rows = rows._replace(masks=masks)
        output = self.run(step.prefill, rows, starts, audio, bucket=bucket)
        scored = [request for request, span in zip(requests, batch.spans, strict=True) if request.scored_in(span)]
        if tops := [request.params.prompt_logprobs or 0 for request in scored]:
            top = self._buckets.top_width(max(tops))
            scores = self.run(step.score_prompt, output.hidden_states, following_tokens(batch), top=top)
        return output if shape.hidden_states else output._replace(hidden_states=None), scores

    def _decode(self, rows: Sequence[RunningRequest], shape: BatchShape, width: int, depth: int) -> step.StepOutput:
        bucket = self._bucket(width, shape.mode, shape.top_logprobs, self._depths[-1], shape.hidden_states)
        most_drafts = depth if self._buckets.serve_lower_depths else None
        return self.run(step.decode, pack_rows(rows, shape.rows, self._cache_config, most_drafts), bucket=bucket)

    def _decode_with_grammars(self, batch: SchedulerOutput) -> step.StepOutput:
        """Runs a step in two halves, between which the host checks the drafts and makes a mask for each position."""
        shape, depth, deepest = batch.shape, batch.depth, self._depths[-1]
        bucket = self._bucket(batch.width, shape.mode, shape.top_logprobs, deepest, shape.hidden_states)
        rows, proposal = pack_rows(batch.rows, shape.rows, self._cache_config), None
        requests = [running.request for running in batch.rows]

        def walk(proposal: Proposal | None, depth: int) -> tuple[Any, ...]:
            return grammar_masks.walk_drafts(requests, proposal, shape.rows, depth, self._buckets.vocab_size)

        if depth:  # The drafter gets the masks that are known by now: up to the first token that is not forced.
            most_drafts: Any = np.int32(depth)
            masked = rows._replace(masks=walk(None, batch.width - 1)[1], most_drafts=most_drafts)
            proposal = jax.device_get(self.run(step.propose, masked, bucket=bucket))
        # A forced draft is always accepted, so where padding is free, such drafts may exceed the step's depth.
        width = deepest + 1 if self._buckets.padding_is_free else batch.width
        proposal, masks, own_drafts = walk(proposal, width - 1)
        bucket = dataclasses.replace(bucket, width=width, proposed=depth > 0)
        return self.run(step.verify, rows._replace(masks=masks, own_drafts=own_drafts), proposal, bucket=bucket)

    def _catch_up(self, rows: Sequence[RunningRequest]) -> None:
        bucket = step.Bucket(min(CATCH_UP_TOKENS, self._cache_config.longest_write))
        self.run(step.catch_up, pack_rows(rows, 1, self._cache_config), bucket=bucket)
