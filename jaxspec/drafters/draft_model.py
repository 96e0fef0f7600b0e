"""Drafts with a smaller model that has the target's tokenizer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.models.base import Cache, Target

LEAST_CONFIDENCE = 0.5  # With depth="auto", a row stops drafting once its confidence falls below this.


class DraftModelState(NamedTuple):
    cache: Cache  # The draft model's KV cache is addressed by the target's page tables.
    seen: jax.Array  # [slots]: how many of a request's tokens are in that cache


class DraftLoopState(NamedTuple):
    """The carry of the loop that makes one step's drafts."""

    forwards: jax.Array  # []: the number of forward passes so far
    cache: Cache
    seen: jax.Array  # [batch]
    proposal: Proposal  # Its counts say how many drafts each row will have made when the loop ends.
    confidence: jax.Array  # [batch]: the product of the confidences of each row's drafts so far


class DraftModel(Drafter):
    """Runs the draft model once for each draft token.

    Rejected drafts in a KV cache are simply overwritten later. Recurrent state cannot be rolled back, so only the
    tokens that the target kept are committed to it.

    A row stops drafting early once the product of its drafts' confidences is below `least_confidence`.
    """

    lookahead = 0
    lag = 2  # The draft model never runs a step's last draft, and a request's last step may draft nothing.
    rests = observes_packed_chunks = True

    def __init__(self, model: Target, least_confidence: float = 0):
        self.model, self.least_confidence = model, least_confidence

    def for_auto_depth(self, *, padding_is_free: bool) -> Drafter:
        return DraftModel(self.model, LEAST_CONFIDENCE) if padding_is_free else self

    def init_state(self, layout: CacheConfig) -> DraftModelState:
        return DraftModelState(self.model.init_cache(layout), jnp.zeros(layout.slots, jnp.int32))

    def propose(self, state: DraftModelState, context: Context, depth: int) -> tuple[Proposal, DraftModelState]:
        rows, may_stop = context.rows, self.least_confidence > 0 and depth > 1
        sampler = context.sampler.with_confidence() if may_stop else context.sampler
        # Every pass is wide enough for all tokens that may be missing from the draft model's cache, so one loop body
        # serves every draft. After a fully accepted step, two are missing: the last draft and the bonus token. A
        # recurrent model commits no drafts here, so it may be missing all of a step's tokens.
        width = max(depth, context.deepest) + 1 if self.model.recurrent else 2

        def has_more_drafts(carry: DraftLoopState) -> jax.Array:
            return carry.forwards < carry.proposal.counts.max()

        def draft_one(carry: DraftLoopState) -> DraftLoopState:
            index, cache, seen, (drafts, counts), confidence = carry
            view = context.view(seen, jnp.where(index < counts, rows.length + index - seen, 0))
            draft_indices = view.positions(width) - rows.length[:, None]
            tokens = jnp.where(
                draft_indices < 0, rows.read(seen, width), jnp.take_along_axis(drafts, draft_indices, 1, mode="clip")
            )
            kept = jnp.where(index > 0, 0, view.counts) if self.model.recurrent else view.counts
            hidden, cache = self._forward(tokens, cache, view, kept)
            choice = sampler.choose(self.model.head, view.newest(hidden), drafts, index)
            if may_stop and choice.confidence is not None:
                confidence *= choice.confidence[:, 0]
                counts = jnp.where(confidence < self.least_confidence, jnp.minimum(counts, index + 1), counts)
            proposal = Proposal(drafts.at[:, index].set(choice.tokens[:, 0]), counts)
            return DraftLoopState(index + 1, cache, seen + kept, proposal, confidence)

        empty = Proposal(jnp.zeros((len(rows.length), depth), jnp.int32), context.wanted(depth))
        start = DraftLoopState(jnp.int32(0), state.cache, state.seen[context.slots], empty, jnp.ones(len(rows.length)))
        if may_stop:
            end = lax.while_loop(has_more_drafts, draft_one, start)
        else:
            end = context.loop(0, depth, lambda _, carry: draft_one(carry), start)
        return end.proposal, DraftModelState(end.cache, state.seen.at[context.slots].set(end.seen, mode="drop"))

    def observe(self, state: DraftModelState, context: Context, verified: Verified) -> DraftModelState:
        cache, seen = state.cache, verified.view.starts + verified.view.counts
        if verified.proposed:
            seen = jnp.minimum(seen, state.seen[context.slots])
        else:
            _, cache = self._forward(verified.tokens, cache, verified.view, verified.view.counts)
        return DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

    def catch_up(self, state: DraftModelState, context: Context, width: int) -> DraftModelState:
        rows = context.rows
        ends = jnp.where(rows.finished, 0, rows.length - 1)

        def run_chunk(carry: tuple) -> tuple:
            cache, seen = carry
            view = context.view(seen, jnp.clip(ends - seen, 0, width))
            return self._forward(rows.read(seen, width), cache, view, view.counts)[1], seen + view.counts

        start = state.cache, state.seen[context.slots]
        cache, seen = lax.while_loop(lambda carry: (carry[1] < ends).any(), run_chunk, start)
        return DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

    def _forward(
        self, tokens: jax.Array, cache: Cache, view: AttentionMetadata, kept: jax.Array
    ) -> tuple[jax.Array, Cache]:
        features, cache, pending = self.model(tokens, cache, view)
        return features.hidden, self.model.commit(cache, pending, view, kept)
