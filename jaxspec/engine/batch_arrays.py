"""Converts between the scheduler's Python objects and the arrays of the device's programs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxspec.config import NULL_PAGE, CacheConfig
from jaxspec.decoding.step import FINISH_REASONS, Batch, StepOutput
from jaxspec.numerics import noise
from jaxspec.sampling.sampler import Logprobs
from jaxspec.sampling.sequences import Sequences
from jaxspec.sampling_params import sampler_arrays, token_mask
from jaxspec.scheduler.kv_cache_manager import RunningRequest
from jaxspec.scheduler.request import Request, RequestOutput
from jaxspec.scheduler.scheduler import SchedulerOutput

NO_TOKEN = "The model's logits held a NaN, or every token was banned."


def pack_request(request: Request, reused: int, max_context: int, vocab_size: int) -> Sequences:
    """Returns the request as `step.admit` takes it, without a row axis."""
    params, stop_token_ids = request.params, request.params.stop_token_ids or ()
    stops_and_eos = (*stop_token_ids, *request.eos_token_ids)
    fields: dict[str, Any] = {
        "tokens": np.pad(np.array(request.tokens, np.int32), (0, max_context - len(request.tokens))),
        "length": np.int32(len(request.tokens)),
        "finished": np.False_,
        "prompt_length": np.int32(len(request.prompt)),
        "reused": np.int32(reused),
        "max_length": np.int32(request.max_length),
        "key": noise.request_key(request.seed, request.sample_index),
        "wants_logprobs": np.bool_(params.logprobs is not None),
        "is_stop": token_mask(stop_token_ids if params.ignore_eos else stops_and_eos, vocab_size),
        "is_held_back": token_mask(stops_and_eos, vocab_size),
        "options": sampler_arrays(params, vocab_size),
    }
    return Sequences(**fields)


def pack_rows(rows: Sequence[RunningRequest], size: int, cache_config: CacheConfig) -> Batch:
    """Returns the slots and page tables of these requests, padded to `size` rows."""
    slots = np.full(size, cache_config.slots, np.int32)
    page_table = np.full((size, cache_config.table_width), NULL_PAGE, np.int32)
    for index, running in enumerate(rows):
        slots[index], page_table[index, : len(running.pages)] = running.slot, running.pages
    return Batch._make([slots, page_table])


def unpack(batch: SchedulerOutput, output: StepOutput, scores: Logprobs | None, seconds: float) -> list[RequestOutput]:
    """Splits a batch's results by request. `scores` [1, width] are for the tokens that follow a prompt chunk's."""
    tokens, counts, drafted, accepted, finishes = (array.tolist() for array in output[:5])
    start, results = batch.chunk_start, []
    for row, request in enumerate(running.request for running in batch.rows):
        count, reason = counts[row], FINISH_REASONS[finishes[row]]
        extras: dict[str, Any] = {}
        if output.logprobs is not None and (top := request.params.logprobs) is not None:
            extras["logprobs"] = [_logprobs_at(output.logprobs, (row, index), top) for index in range(count)]
        if scores is not None and start is not None:
            extras["prompt_logprobs"] = _prompt_logprobs(request, start, scores)
        if output.hidden_states is not None and request.return_hidden_states:
            extras["hidden_states"] = output.hidden_states[
                row, : count if start is None else len(request.tokens) - start
            ]
        error = NO_TOKEN if reason == "error" else None
        results.append(
            RequestOutput(tokens[row][:count], reason, error, start, drafted[row], accepted[row], seconds, **extras)
        )
    return results


def _prompt_logprobs(request: Request, start: int, scores: Logprobs) -> dict[int, dict[int, float] | None]:
    entries: dict[int, dict[int, float] | None] = {}
    for position in range(start + 1, min(start + 1 + scores.chosen.shape[1], len(request.prompt))):
        own, likeliest = _logprobs_at(scores, (0, position - start - 1), request.params.prompt_logprobs or 0)
        is_audio = request.audio and position in request.audio.positions
        entries[position] = None if is_audio else {request.prompt[position]: own, **likeliest}
    return entries


def _logprobs_at(logprobs: Logprobs, where: tuple[int, int], top: int) -> tuple[float, dict[int, float]]:
    ids, values = logprobs.top_ids[where][:top], logprobs.top_values[where][:top]
    return float(logprobs.chosen[where]), dict(zip(ids.tolist(), values.tolist(), strict=True))
