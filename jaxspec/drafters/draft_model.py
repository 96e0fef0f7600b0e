"""Drafts with a smaller model that has the target's tokenizer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.drafters.autoregressive import DraftLoopState, draft_in_turn
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.models.base import Cache, Target

LEAST_CONFIDENCE = 0.5  # With depth="auto", a row stops drafting once its confidence falls below this.


class DraftModelState(NamedTuple):
    cache: Cache  # The draft model's KV cache is addressed by the target's page tables.
    seen: jax.Array  # [slots]: how many of a request's tokens are in that cache


class DraftModel(Drafter):
    """Runs the draft model once for each draft token.

    Rejected drafts in a KV cache are simply overwritten later. Recurrent state cannot be rolled back, so only the
    tokens that the target kept are committed to it.

    A row stops drafting early once the product of its drafts' confidences is below `least_confidence`.
    """

    lookahead = 0
    lag = 2  # The draft model never runs a step's last draft, and a request's last step may draft nothing.
    rests = observes_packed_chunks = stops_early = True

    def __init__(self, model: Target, least_confidence: float = 0):
        self.model, self.least_confidence = model, least_confidence

    def for_auto_depth(self, *, padding_is_free: bool) -> Drafter:
        return DraftModel(self.model, LEAST_CONFIDENCE) if padding_is_free else self

    def init_state(self, layout: CacheConfig) -> DraftModelState:
        return DraftModelState(self.model.init_cache(layout), jnp.zeros(layout.slots, jnp.int32))

    def propose(self, state: DraftModelState, context: Context, depth: int) -> tuple[Proposal, DraftModelState]:
        # Every pass is wide enough for all tokens that may be missing from the draft model's cache, so one loop body
        # serves every draft. After a fully accepted step, two are missing: the last draft and the bonus token. A
        # recurrent model commits no drafts here, so it may be missing all of a step's tokens.
        width = max(depth, context.deepest) + 1 if self.model.recurrent else 2

        def forward(tokens: jax.Array, cache: Cache, view: AttentionMetadata, is_first: jax.Array) -> tuple:
            kept = jnp.where(is_first, view.counts, 0) if self.model.recurrent else view.counts
            return *self._forward(tokens, cache, view, kept), kept

        start = DraftLoopState.start(state.cache, state.seen[context.slots], context.wanted(depth), depth)
        end = draft_in_turn(forward, self.model.head, context, start, width, self.least_confidence)
        return end.proposal, DraftModelState(end.cache, state.seen.at[context.slots].set(end.seen, mode="drop"))

    def observe(self, state: DraftModelState, context: Context, verified: Verified) -> DraftModelState:
        cache, seen = state.cache, verified.view.starts + verified.view.counts
        if verified.proposed:
            seen = jnp.minimum(seen, state.seen[context.slots])
            if verified.own_drafts is not None:  # From there on, the cache holds drafts that a grammar replaced.
                seen = jnp.minimum(seen, verified.view.starts + 1 + verified.own_drafts)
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
        # One missing token needs no pass here, because `propose` runs it together with the newest.
        cache, seen = lax.while_loop(lambda carry: (carry[1] + 1 < ends).any(), run_chunk, start)
        return DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

    def _forward(
        self, tokens: jax.Array, cache: Cache, view: AttentionMetadata, kept: jax.Array
    ) -> tuple[jax.Array, Cache]:
        features, cache, pending = self.model(tokens, cache, view)
        return features.hidden, self.model.commit(cache, pending, view, kept)
