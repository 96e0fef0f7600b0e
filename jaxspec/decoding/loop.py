"""Generates for a fixed batch with no host in between: the prompt pass, then one loop over the decode step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import NULL_PAGE, PAGE_SIZE, CacheConfig, pages_for
from jaxspec.decoding import step
from jaxspec.sampling.sequences import Sequences
from jaxspec.scheduler.kv_cache_manager import PrefixCacheConfig

CHUNK_TOKENS = 512  # A pass over the prompts runs about this many tokens, which bounds the memory of its activations.


class Rollout(NamedTuple):
    """The outputs for a batch of prompts. Entries past a row's length are 0."""

    token_ids: jax.Array  # int32 [batch, max_tokens]: the output, a closing EOS included
    logprobs: jax.Array  # float32 [batch, max_tokens]
    lengths: jax.Array  # int32 [batch]
    steps: jax.Array  # int32 []: the target's passes after the prompts', which give each row its first token
    drafted: jax.Array  # int32 [batch]: how many drafts were verified
    accepted: jax.Array  # int32 [batch]: how many of the output's tokens are accepted drafts
    truncated: jax.Array  # bool [batch]: the row ended at `max_tokens` or the context limit, and not at a stop token
    failed: jax.Array  # bool [batch]: the row's prompt is invalid, its logits held a NaN, or every token was banned


Carry = tuple[step.State, Rollout]


def generate(
    models: step.Models,
    requests: Sequences,
    longest: int,
    max_tokens: int,
    bucket: step.Bucket,
) -> Rollout:
    """Runs the requests, whose prompts have at most `longest` tokens, to their ends. `steps` is [batch] here.

    Each request has a slot, and pages for its longest output. A request that is `finished` at the start has failed.
    """
    batch, context = requests.tokens.shape
    rows = batch if models.drafter.observes_packed_chunks else 1
    width = min(longest, max(CHUNK_TOKENS // rows // PAGE_SIZE, 1) * PAGE_SIZE)
    config = CacheConfig(batch * pages_for(context), batch, context, max(width, bucket.width), reuse_prefixes=True)
    prompt_lengths = jnp.where(requests.finished, 0, requests.prompt_length)
    page_table, reused = _share_prefixes(requests.tokens, prompt_lengths, step.prefix_cache_config(models, config))
    everyone = step.Batch(jnp.arange(batch), page_table)
    caches = models.target.init_cache(config), models.drafter.init_state(config)
    state = step.State(requests._replace(reused=reused), *caches)
    # A row starts in the chunk that completes its shared pages, since each layer writes all rows' keys before it reads.
    first_chunks = jnp.maximum(reused + models.drafter.lag - 1, 0) // width * (reused > 0)
    end_chunks = first_chunks + -(-(prompt_lengths - reused) // width)

    def prefill_rows(group: jax.Array, carry: Carry) -> Carry:
        slots = group * rows + jnp.arange(rows)

        def prefill_chunk(chunk: jax.Array, carry: Carry) -> Carry:
            runs = (first_chunks[slots] <= chunk) & (chunk < end_chunks[slots])  # The others become padding rows.
            chunk_rows = step.Batch(
                jnp.where(runs, slots, batch), jnp.where(runs[:, None], page_table[slots], NULL_PAGE)
            )
            starts = runs * (reused[slots] + (chunk - first_chunks[slots]) * width)
            chunk_bucket = dataclasses.replace(bucket, width=width, deepest=0)
            state, output = step.prefill(models, carry[0], chunk_rows, starts, bucket=chunk_bucket)
            return state, _append(carry[1], chunk_rows.slots, output)

        return lax.fori_loop(first_chunks[slots].min(), end_chunks[slots].max(), prefill_chunk, carry)

    def decode(carry: Carry) -> Carry:
        state, output = step.decode(models, carry[0], everyone, bucket=bucket)
        return state, _append(carry[1], everyone.slots, output)._replace(steps=carry[1].steps + 1)

    zeros, per_token = jnp.zeros(batch, jnp.int32), jnp.zeros((batch, max_tokens), jnp.int32)
    empty = Rollout(per_token, per_token.astype(jnp.float32), zeros, zeros, zeros, zeros, zeros > 0, requests.finished)
    carry = lax.fori_loop(0, batch // rows, prefill_rows, (state, empty))
    return lax.while_loop(lambda carry: ~carry[0].sequences.finished.all(), decode, carry)[1]


def _share_prefixes(
    tokens: jax.Array, lengths: jax.Array, config: PrefixCacheConfig | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the page table [batch, pages], and how many leading positions [batch] of a row are in others' pages.

    A page belongs to the first row whose prompt has that prefix. RL repeats each prompt, which then runs about once.
    """
    batch, columns = len(tokens), jnp.arange(pages_for(tokens.shape[1]))
    owners = own = jnp.broadcast_to(jnp.arange(batch)[:, None], (batch, len(columns)))
    if config is not None and not config.needs_snapshot:
        positions = jnp.arange(tokens.shape[1])
        common = jnp.where(tokens[:, None] == tokens, len(positions), positions).min(axis=2)  # [batch, batch]
        shorter = jnp.minimum(lengths[:, None], lengths)
        usable = jnp.minimum(common - config.lookahead, shorter - config.margin)
        has_page = usable[..., None] >= (columns + 1) * PAGE_SIZE  # [batch, batch, pages]
        owners = jnp.where(has_page.any(axis=1), has_page.argmax(axis=1), own)
    return NULL_PAGE + 1 + owners * len(columns) + columns, PAGE_SIZE * (owners != own).sum(axis=1)


def _append(results: Rollout, slots: jax.Array, output: step.StepOutput) -> Rollout:
    assert output.logprobs is not None
    offsets, max_tokens = jnp.arange(output.tokens.shape[1]), results.token_ids.shape[1]
    columns = jnp.where(offsets < output.counts[:, None], results.lengths[slots, None] + offsets, max_tokens)

    def ends(flags: jax.Array, reason: str) -> jax.Array:
        return flags.at[slots].max(output.finish_reasons == step.FINISH_REASONS.index(reason), mode="drop")

    return results._replace(
        token_ids=results.token_ids.at[slots[:, None], columns].set(output.tokens, mode="drop"),
        logprobs=results.logprobs.at[slots[:, None], columns].set(output.logprobs.chosen, mode="drop"),
        lengths=results.lengths.at[slots].add(output.counts, mode="drop"),
        drafted=results.drafted.at[slots].add(output.drafted, mode="drop"),
        accepted=results.accepted.at[slots].add(jnp.minimum(output.accepted, output.counts), mode="drop"),
        truncated=ends(results.truncated, "length"),
        failed=ends(results.failed, "error"),
    )
