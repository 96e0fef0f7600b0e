"""Pads batches to a few fixed shapes, because each shape is a compiled program."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.sampling_params import SamplerMode
from jaxspec.scheduler.request import Request

FEWEST_TOP_LOGPROBS = 32
NARROW_CHUNK = 128  # Up to about this width, a pass on an H100 takes only as long as reading the weights.


class BatchShape(NamedTuple):
    """All that selects a batch's program, except its depth or the width of its rows."""

    rows: int
    mode: SamplerMode = SamplerMode.FUSED
    top_logprobs: int = 0
    hidden_states: bool = False


@dataclasses.dataclass
class Buckets:
    max_batch: int
    vocab_size: int
    chunk_tokens: int
    padding_is_free: bool  # The CPU kernels skip padding, so they need only one chunk width.
    packed_width: int | None = None  # The rows of a packed chunk have this width. With None, no chunk is packed.
    serve_lower_depths: bool = False  # If true, a decode program takes a limit on its drafts, and pads the rest.
    min_batch: int = 1  # Raising this saves compiling the programs for small batches.

    def chunk_shapes(self, *, packed: bool) -> list[tuple[int, int]]:
        """Returns the (rows, width) that a prompt chunk may have, from the smallest to the largest."""
        sizes = [NARROW_CHUNK] * (not self.padding_is_free and self.chunk_tokens > NARROW_CHUNK) + [self.chunk_tokens]
        if not packed:
            return [(1, size) for size in sizes]
        return [(size // width, width) for size in sizes if (width := self.packed_width) and size >= 2 * width]

    def chunk_shape(self, lengths: Sequence[int], *, packed: bool = False) -> tuple[int, int]:
        """Returns the smallest (rows, width) that holds these many tokens of each of one or more prompts."""
        shapes = self.chunk_shapes(packed=packed or len(lengths) > 1)
        return next((rows, width) for rows, width in shapes if _rows_for(lengths, width) <= rows)

    def room_beside(self, lengths: Sequence[int]) -> int:
        """Returns how many tokens of a further prompt fit in a chunk that has these many tokens of earlier ones."""
        shapes = self.chunk_shapes(packed=True)
        return max([0, *((rows - _rows_for(lengths, width)) * width for rows, width in shapes)])

    def shape_of(self, requests: Sequence[Request]) -> BatchShape:
        mode = max(request.sampler_mode for request in requests)
        shape = self.shape(len(requests), mode, max(request.params.logprobs or 0 for request in requests))
        return shape._replace(hidden_states=any(request.return_hidden_states for request in requests))

    def shape(self, rows: int, mode: SamplerMode, top_logprobs: int = 0) -> BatchShape:
        rows = min(_next_power_of_two(max(rows, self.min_batch)), self.max_batch)
        return BatchShape(rows, mode, self.top_width(top_logprobs) if mode == SamplerMode.FULL else 0)

    def top_width(self, top_logprobs: int) -> int:
        return min(_next_power_of_two(max(top_logprobs, FEWEST_TOP_LOGPROBS)), self.vocab_size)


def _rows_for(lengths: Sequence[int], width: int) -> int:
    return sum(-(-length // width) for length in lengths)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
