"""The engine's core: token ids go in, and token ids come out. It has no files, tokenizer or threads."""

import collections
import functools
import logging
from collections.abc import Callable

import jax

from jaxspec.config import PAGE_SIZE, EngineConfig
from jaxspec.decoding.programs import sampling_settings, with_final_drafter
from jaxspec.decoding.step import Models
from jaxspec.distributed.devices import Devices
from jaxspec.engine.cache_planner import plan_cache
from jaxspec.engine.model_runner import AudioEncodingError, Future, ModelRunner
from jaxspec.ops import recurrence
from jaxspec.scheduler.buckets import Buckets
from jaxspec.scheduler.depth import DepthController, candidate_depths
from jaxspec.scheduler.request import Request
from jaxspec.scheduler.scheduler import Scheduler
from jaxspec.utils.jax_settings import default_jax_settings

logger = logging.getLogger("jaxspec")


class EngineCore:
    """Steps a scheduler and a model runner, and recovers from device errors and Ctrl-C.

    Results are appended to each request's `outputs` and not returned, so an interrupted caller loses none of them.
    """

    @default_jax_settings()
    def __init__(self, models: Models, config: EngineConfig, devices: Devices, engines: int = 1):
        """A default KV cache leaves room for this many `engines` with equal caches."""
        target, drafter = models
        platform, padding_is_free = devices.local[0].platform, target.head.compute.kernels.are_native
        # Several hosts must dispatch the same programs, and their clocks would lead them to different depths.
        depths = candidate_depths(config.depth, drafter.max_depth, may_vary=devices.local == devices.all)
        self._with_final_drafter = functools.partial(with_final_drafter, deepest=depths[-1], adapts=len(depths) > 1)
        models = self._with_final_drafter(models)
        max_context = config.max_context or target.max_context
        chunk_tokens = min(config.chunk_tokens or (128 if platform == "cpu" else 512), max_context)
        longest_write = max(chunk_tokens, depths[-1] + 1)

        self.cache_config, prefix_cache = plan_cache(models, config, max_context, longest_write, devices, engines)
        # A recurrent layer runs the rows of a packed chunk in turn, and on a GPU each turn costs many launches.
        row_width = recurrence.BLOCK if target.recurrent and platform != "cpu" else PAGE_SIZE
        packed_width = row_width if models.drafter.observes_packed_chunks else None
        max_batch = self.cache_config.max_batch
        may_pad = padding_is_free and models.drafter.stops_early and len(depths) > 1
        self.buckets = Buckets(max_batch, target.vocab_size, chunk_tokens, padding_is_free, packed_width, may_pad)
        self.depths = DepthController(depths, platform, padding_is_free=padding_is_free, may_pad=may_pad)
        self.scheduler = Scheduler(self.cache_config, prefix_cache, self.buckets, self.depths, models.drafter.rests)
        sampling = sampling_settings(config, target.vocab_size, max_context)
        self.runner = ModelRunner(models, self.cache_config, self.buckets, depths, devices, sampling)
        self._in_flight: collections.deque[Future] = collections.deque()
        self._interrupt: KeyboardInterrupt | None = None
        self._needs_reset = False  # This is set while the state is changing, so it stays set if that is interrupted.

    def add_request(self, request: Request) -> None:
        self.scheduler.add_request(request)

    def abort(self, request: Request) -> None:
        self._guard(lambda: self.scheduler.abort(request))

    def step(self, idle_seconds: float = 0) -> None:
        """Dispatches one batch, and then fetches the one before it, so the device never waits for the host.

        `idle_seconds` is how long the caller has paused since its last step, which must not count as a step's cost.
        """

        def dispatch_and_fetch() -> None:
            if batch := self.scheduler.schedule(self.runner.slowest_compile):
                self._in_flight.append(self.runner.dispatch(batch))
            while self._in_flight and not (batch and self._may_stay_in_flight(self._in_flight[0])):
                self._fetch(idle_seconds)

        self._guard(dispatch_and_fetch)

    def warmup(self, *, with_audio: bool) -> None:
        def fetch_and_compile() -> None:
            while self._in_flight:
                self._fetch(idle_seconds=float("inf"))
            if not self._interrupt:
                self.runner.warmup(with_audio=with_audio)
                self.depths.ignores_compile_time = True

        self._guard(fetch_and_compile)

    def sleep(self) -> None:
        self._guard(self.reset)
        self.runner.release()

    def set_weights(self, models: Models) -> None:
        """Replaces the weights, and frees the KV cache, since the old weights computed all of it."""

        def reset_and_replace() -> None:
            self.reset()
            self.runner.set_weights(self._with_final_drafter(models))

        self._guard(reset_and_replace)

    def reset(self) -> None:
        """Frees the KV cache. Unfinished requests keep their tokens, and are prefilled again."""
        self._in_flight.clear()
        self.scheduler.reset()
        self.runner.reset()

    @default_jax_settings()
    def _guard(self, work: Callable[[], None]) -> None:
        """Resets if `work` raises, since neither the scheduler's state nor the device's can then be trusted."""
        if self._needs_reset:  # A second Ctrl-C may have interrupted the reset below.
            self.reset()
        self._interrupt, self._needs_reset = None, True
        try:
            work()
            if not self.scheduler.running:  # All requests of the batch in flight have left, so it is never fetched.
                self._in_flight.clear()
            self._needs_reset = False
        except BaseException:
            self.reset()
            self._needs_reset = False
            raise
        if self._interrupt:
            raise self._interrupt

    def _may_stay_in_flight(self, future: Future) -> bool:
        """Returns whether this is the newest batch, and can wait until the next one has been dispatched."""
        if len(self._in_flight) > 1 or future.error or future.batch.has_grammar:
            return False
        # The first tokens of a call should not wait while its decode step compiles.
        is_alone = self.scheduler.running == future.batch.rows and not self.scheduler.waiting
        return not is_alone or not future.batch.spans or future.batch.rows[-1].is_prefilling

    def _fetch(self, idle_seconds: float) -> None:
        future = self._in_flight.popleft()
        try:
            try:
                self.runner.wait_for(future)
            except KeyboardInterrupt as interrupt:  # Ctrl-C mostly lands here. Raising it later saves the KV cache.
                self._interrupt = interrupt
            self.scheduler.update(future.batch, self.runner.fetch(future), idle_seconds)
        except AudioEncodingError as error:
            self.scheduler.fail(future.batch.rows[0].request, str(error))
        except jax.errors.JaxRuntimeError as error:  # The usual cause is that one bucket does not fit in memory.
            logger.warning("A batch of %d request(s) failed on the device: %s", len(future.batch.rows), error)
            self.scheduler.isolate(future.batch, f"The device could not run it: {error}")
            self.reset()
