"""The loop in which a whole language model makes a step's drafts, one forward pass each."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.drafters.base import Context, Proposal
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.vocab_embedding import Head
from jaxspec.models.base import Cache

# This takes tokens [batch, width], the cache, their metadata and whether this is the step's first pass. It returns the
# hidden states, the updated cache, and how many of each row's tokens [batch] a later pass need not run again.
Forward = Callable[[jax.Array, Cache, AttentionMetadata, jax.Array], tuple[jax.Array, Cache, jax.Array]]


class DraftLoopState(NamedTuple):
    """The carry of the loop that makes one step's drafts."""

    forwards: jax.Array  # []: the number of forward passes so far
    cache: Cache
    seen: jax.Array  # [batch]: how many of a row's tokens are in the cache
    proposal: Proposal  # Its counts say how many drafts each row will have made when the loop ends.
    confidence: jax.Array  # [batch]: the product of the confidences of each row's drafts so far

    @classmethod
    def start(cls, cache: Cache, seen: jax.Array, counts: jax.Array, depth: int) -> "DraftLoopState":
        proposal = Proposal(jnp.zeros((len(seen), depth), jnp.int32), counts)
        return cls(jnp.int32(0), cache, seen, proposal, jnp.ones(len(seen)))


def draft_in_turn(
    forward: Forward, head: Head, context: Context, start: DraftLoopState, width: int, least_confidence: float
) -> DraftLoopState:
    """Each pass runs up to `width` tokens of a row: all that are missing from the cache, up to its latest draft.

    A row stops drafting early once the product of its drafts' confidences is below `least_confidence`.
    """
    rows, depth = context.rows, start.proposal.tokens.shape[1]
    may_stop = least_confidence > 0 and depth > 1
    sampler = context.sampler.with_confidence() if may_stop else context.sampler

    def has_more_drafts(carry: DraftLoopState) -> jax.Array:
        return carry.forwards < carry.proposal.counts.max()

    def draft_one(carry: DraftLoopState) -> DraftLoopState:
        index, cache, seen, (drafts, counts), confidence = carry
        view = context.view(seen, jnp.where(index < counts, rows.length + index - seen, 0))
        draft_indices = view.positions(width) - rows.length[:, None]
        tokens = jnp.where(
            draft_indices < 0, rows.read(seen, width), jnp.take_along_axis(drafts, draft_indices, 1, mode="clip")
        )
        hidden, cache, kept = forward(tokens, cache, view, index == 0)
        choice = sampler.choose(head, view.newest(hidden), drafts, index)
        if may_stop and choice.confidence is not None:
            confidence *= choice.confidence[:, 0]
            counts = jnp.where(confidence < least_confidence, jnp.minimum(counts, index + 1), counts)
        proposal = Proposal(drafts.at[:, index].set(choice.tokens[:, 0]), counts)
        return DraftLoopState(index + 1, cache, seen + kept, proposal, confidence)

    if may_stop:
        return lax.while_loop(has_more_drafts, draft_one, start)
    return context.loop(0, depth, lambda _, carry: draft_one(carry), start)
