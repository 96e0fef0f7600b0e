"""Converts between the scheduler's Python objects and the arrays of the device's programs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxspec.config import NULL_PAGE, CacheConfig
from jaxspec.decoding.step import FINISH_REASONS, Batch, StepOutput
from jaxspec.numerics import noise
from jaxspec.sampling import bad_words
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
        "serial": np.int32(0),  # The device fills this in.
        "key": noise.request_key(request.seed, request.sample_index),
        "wants_logprobs": np.bool_(params.logprobs is not None),
        "is_stop": token_mask(stop_token_ids if params.ignore_eos else stops_and_eos, vocab_size),
        "is_held_back": token_mask(stops_and_eos, vocab_size),
        "bad_words": bad_words.as_array(request.bad_words),
        "options": sampler_arrays(params, vocab_size),
    }
    return Sequences(**fields)


def pack_rows(
    rows: Sequence[RunningRequest], size: int, cache_config: CacheConfig, most_drafts: int | None = None
) -> Batch:
    """Returns the slots and page tables of these requests, padded to `size` rows. See `Batch.most_drafts`."""
    slots = np.full(size, cache_config.slots, np.int32)
    page_table = np.full((size, cache_config.table_width), NULL_PAGE, np.int32)
    for index, running in enumerate(rows):
        slots[index], page_table[index, : len(running.pages)] = running.slot, running.pages
    arrays: list[Any] = [slots, page_table, None if most_drafts is None else np.int32(most_drafts)]
    return Batch(*arrays)


def pack_chunk(batch: SchedulerOutput, cache_config: CacheConfig) -> tuple[Batch, np.ndarray]:
    """Returns a prompt chunk's rows, and the position [rows] at which each starts."""
    pairs = zip(batch.rows, batch.spans, strict=True)
    rows, starts = zip(*((running, start) for running, span in pairs for start in span[:: batch.width]), strict=True)
    padded_starts = np.pad(np.array(starts, np.int32), (0, batch.shape.rows - len(starts)))
    return pack_rows(rows, batch.shape.rows, cache_config), padded_starts


def last_rows(batch: SchedulerOutput) -> list[int]:
    """Returns the row of a prompt chunk in which each request ends. That row has its first output token."""
    return [(offset + len(span) - 1) // batch.width for span, offset in zip(batch.spans, _offsets(batch), strict=True)]


def following_tokens(batch: SchedulerOutput) -> np.ndarray:
    """Returns the token that follows each scored position of a chunk, as [1, rows * width]."""
    following = np.zeros((1, batch.shape.rows * batch.width), np.int32)
    for running, span, offset in zip(batch.rows, batch.spans, _offsets(batch), strict=True):
        for position in running.request.scored_in(span):
            following[0, offset + position - span.start] = running.request.token_after(position)
    return following


def unpack(batch: SchedulerOutput, output: StepOutput, scores: Logprobs | None, seconds: float) -> list[RequestOutput]:
    """Splits a batch's results by request. `scores` [1, rows * width] are for a chunk's `following_tokens`."""
    tokens, counts, drafted, accepted, finishes = (array.tolist() for array in output[:5])
    offsets, chunk_rows, results = _offsets(batch), last_rows(batch), []
    for index, request in enumerate(running.request for running in batch.rows):
        extras: dict[str, Any] = {"seconds": seconds}
        if batch.spans:
            span, offset, row = batch.spans[index], offsets[index], chunk_rows[index]
            extras["chunk_start"], states = span.start, (0, slice(offset, offset + len(span)))
            extras["seconds"] *= len(span) / sum(map(len, batch.spans))  # Prompts that share a chunk share its time.
            if scores is not None:
                extras["prompt_logprobs"] = _prompt_logprobs(request, span, offset, scores)
        else:
            row, states = index, (index, slice(0, counts[index]))
        count, reason = counts[row], FINISH_REASONS[finishes[row]]
        if request.continuation:  # Its sampled token is dropped, so a logits processor that bans all cannot fail it.
            count, reason = 0, "length" if span.stop == len(request.prompt) else None
        if output.logprobs is not None and (top := request.params.logprobs) is not None:
            extras["logprobs"] = [_logprobs_at(output.logprobs, (row, column), top) for column in range(count)]
        if output.hidden_states is not None and request.return_hidden_states:
            extras["hidden_states"] = output.hidden_states[states]
        error = NO_TOKEN if reason == "error" else None
        if request.constraint:
            extras["forced"], error = request.constraint.forced[:count], error and (request.constraint.error or error)
        results.append(RequestOutput(tokens[row][:count], reason, error, drafted[row], accepted[row], **extras))
    return results


def _offsets(batch: SchedulerOutput) -> list[int]:
    """Returns where each request begins among a chunk's rows * width tokens."""
    sizes = [len(span[:: batch.width]) * batch.width for span in batch.spans]
    return [*itertools.accumulate(sizes, initial=0)][:-1]


def _prompt_logprobs(
    request: Request, span: range, offset: int, scores: Logprobs
) -> dict[int, dict[int, float] | None]:
    entries: dict[int, dict[int, float] | None] = {}
    for position in request.scored_in(span):
        own, likeliest = _logprobs_at(scores, (0, offset + position - span.start), request.params.prompt_logprobs or 0)
        is_audio = request.audio and position + 1 in request.audio.positions
        entries[position + 1] = None if is_audio else {request.token_after(position): own, **likeliest}
    return entries


def _logprobs_at(logprobs: Logprobs, where: tuple[int, int], top: int) -> tuple[float, dict[int, float]]:
    ids, values = logprobs.top_ids[where][:top], logprobs.top_values[where][:top]
    is_possible = values != -np.inf  # Processed logprobs leave out the tokens that a filter or a ban has removed.
    likeliest = zip(ids[is_possible].tolist(), values[is_possible].tolist(), strict=True)
    return float(logprobs.chosen[where]), dict(likeliest)
