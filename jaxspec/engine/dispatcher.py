"""Turns seats into the arguments of the device's programs, in a few fixed shapes."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxspec.decoding import step
from jaxspec.engine.model_runner import ModelRunner
from jaxspec.layers.kv_cache import NULL_PAGE
from jaxspec.models.base import Audio
from jaxspec.sampling.sampler import Logprobs, SamplerMode
from jaxspec.sampling.sequences import Sequences
from jaxspec.scheduler.depth import BatchShape, DepthController
from jaxspec.scheduler.kv_cache_manager import RunningRequest

FEWEST_TOP_LOGPROBS = 32
CATCH_UP_TOKENS = 32
NARROW_CHUNK = 128  # Up to about this width, an H100's pass takes as long as reading the weights.


class Dispatcher:
    """No method waits for the device."""

    def __init__(
        self, runner: ModelRunner, depths: DepthController, chunk_tokens: int, *, padding_is_free: bool = True
    ):
        self.runner, self.layout, self.depths = runner, runner.layout, depths
        self._chunk_widths = sorted(
            {chunk_tokens, chunk_tokens if padding_is_free else min(chunk_tokens, NARROW_CHUNK)}
        )
        self.fewest_rows = 1  # A step is padded to at least this batch size.

    def admit(self, seat: RunningRequest) -> None:
        row = seat.request.device_row(self.layout.max_context, self.runner.vocab_size, seat.reused)
        self.runner(step.admit, np.int32(seat.slot), row)
        if seat.snapshot is not None:
            self.copy_slot(seat.snapshot, seat.slot)

    def copy_slot(self, source: int, destination: int) -> None:
        self.runner(step.copy_slot, np.int32(source), np.int32(destination))

    def chunk_width(self, remaining: int) -> int:
        """Returns the narrowest compiled width that holds the rest of a prompt, or else the widest."""
        return next((width for width in self._chunk_widths if remaining <= width), self._chunk_widths[-1])

    def prefill(
        self, seat: RunningRequest, start: int, width: int, audio: Audio | None
    ) -> tuple[step.StepOutput, Logprobs | None]:
        """The chunk's outcome, and its prompt logprobs if they are wanted."""
        request, (_, mode, top) = seat.request, self.shape([seat])
        starts, bucket = np.array([start], np.int32), step.Bucket(width, mode, top)
        outcome, hidden = self.runner(step.prefill, self._batch([seat], 1), starts, audio, bucket=bucket)
        if not request.needs_prompt_logprobs:
            return outcome, None
        following = np.array(request.tokens[start + 1 : start + 1 + width], np.int32)
        following = np.pad(following, (0, width - len(following)))[None]
        top = self._top_width(request.params.prompt_logprobs or 0)
        return outcome, self.runner(step.score_prompt, hidden, following, top=top)

    def shape(self, seats: list[RunningRequest]) -> BatchShape:
        mode, asked = max(seat.request.sampler_mode for seat in seats), (seat.request.params.logprobs for seat in seats)
        return self._shape(len(seats), mode, max(count or 0 for count in asked))

    def decode(self, seats: list[RunningRequest], shape: BatchShape, depth: int) -> step.StepOutput:
        bucket = step.Bucket(depth + 1, shape.mode, shape.top_logprobs, self.depths.deepest)
        return self.runner(step.decode, self._batch(seats, shape.rows), bucket=bucket)

    def catch_up(self, seats: list[RunningRequest]) -> None:
        """For one seat, or none."""
        bucket = step.Bucket(min(CATCH_UP_TOKENS, self.layout.longest_write))
        self.runner(step.catch_up, self._batch(seats, 1), bucket=bucket)

    def warm_up(self, *, takes_audio: bool, takes_snapshots: bool) -> None:
        """Runs every bucket on nothing but padding, which changes no request."""
        run, layout = self.runner, self.layout
        empty = jax.eval_shape(lambda: Sequences.empty(1, layout.max_context, run.vocab_size))
        run(step.admit, np.int32(layout.slots), jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), empty))
        if takes_snapshots:
            self.copy_slot(0, 0)
        for mode, width in itertools.product(SamplerMode, self._chunk_widths):
            chunk = step.prefill, self._batch([], 1), np.zeros(1, np.int32)
            bucket = step.Bucket(width, mode, self._shape(1, mode).top_logprobs)
            _, hidden = run(*chunk, None, bucket=bucket)
            run(step.score_prompt, hidden, np.zeros((1, width), np.int32), top=self._top_width(0))
            if takes_audio:
                frames: Any = np.zeros((1, width + 1, hidden.shape[2]), np.float32), np.zeros((1, width + 1), bool)
                run(*chunk, Audio(*frames), bucket=bucket)
        shapes = {self._shape(rows, mode) for rows in range(1, layout.max_batch + 1) for mode in SamplerMode}
        for shape, depth in itertools.product(sorted(shapes), self.depths.ladder):
            self.decode([], shape, depth)
        if run.drafter_rests and len(self.depths.ladder) > 1:
            self.catch_up([])
        self.depths.all_are_ready = True
        run.wait()

    def _shape(self, rows: int, mode: SamplerMode, top_logprobs: int = 0) -> BatchShape:
        return BatchShape(
            self._batch_size(rows), mode, self._top_width(top_logprobs) if mode == SamplerMode.FULL else 0
        )

    def _batch_size(self, rows: int) -> int:
        return min(_next_power_of_two(max(rows, self.fewest_rows)), self.layout.max_batch)

    def _batch(self, seats: list[RunningRequest], size: int) -> step.Batch:
        slots = np.full(size, self.layout.slots, np.int32)
        page_table = np.full((size, self.layout.table_width), NULL_PAGE, np.int32)
        for row, seat in enumerate(seats):
            slots[row], page_table[row, : len(seat.pages)] = seat.slot, seat.pages
        return step.Batch._make([slots, page_table])

    def _top_width(self, asked: int) -> int:
        return min(_next_power_of_two(max(asked, FEWEST_TOP_LOGPROBS)), self.runner.vocab_size)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
