"""A smaller model with the same tokenizer as drafter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.cache import Layout, View
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.targets.base import Cache, Target


class DraftModelState(NamedTuple):
    cache: Cache  # Addressed by the target's page tables.
    seen: jax.Array  # [slots]: how many of a request's tokens are in that cache


class DraftModel(Drafter):
    """Attention rolls back by length alone. Recurrent state cannot, so it takes in only tokens that the target kept."""

    lookahead = 0
    lag = 2  # A step's last draft is never fed back, and a request's last step may draft nothing.
    rests = True

    def __init__(self, model: Target):
        self.model = model

    def init_state(self, layout: Layout) -> DraftModelState:
        return DraftModelState(self.model.init_cache(layout), jnp.zeros(layout.slots, jnp.int32))

    def propose(self, state: DraftModelState, context: Context, depth: int) -> tuple[Proposal, DraftModelState]:
        rows, wanted = context.rows, context.wanted(depth)
        # Every forward has room for the most tokens that can be unseen, which lets one loop body serve all depths.
        # The last draft of a step is never fed back, so after a full acceptance that is at least two.
        width = max(depth, context.deepest) + 1 if self.model.recurrent else 2

        def draft_one(index: jax.Array, carry: tuple) -> tuple:
            cache, seen, drafts = carry
            view = context.view(seen, jnp.where(index < wanted, rows.length + index - seen, 0))
            ahead = view.positions(width) - rows.length[:, None]
            tokens = jnp.where(ahead < 0, rows.read(seen, width), jnp.take_along_axis(drafts, ahead, 1, mode="clip"))
            kept = jnp.where(index > 0, 0, view.counts) if self.model.recurrent else view.counts
            hidden, cache = self._forward(tokens, cache, view, kept)
            token = context.sampler.choose(self.model.head, view.newest(hidden), drafts, index).tokens
            return cache, seen + kept, drafts.at[:, index].set(token[:, 0])

        start = state.cache, state.seen[context.slots], jnp.zeros((len(wanted), depth), jnp.int32)
        cache, seen, drafts = lax.fori_loop(0, depth, draft_one, start)
        return Proposal(drafts, wanted), DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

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

        def take_chunk(carry: tuple) -> tuple:
            cache, seen = carry
            view = context.view(seen, jnp.clip(ends - seen, 0, width))
            return self._forward(rows.read(seen, width), cache, view, view.counts)[1], seen + view.counts

        start = state.cache, state.seen[context.slots]
        cache, seen = lax.while_loop(lambda carry: (carry[1] < ends).any(), take_chunk, start)
        return DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

    def _forward(self, tokens: jax.Array, cache: Cache, view: View, kept: jax.Array) -> tuple[jax.Array, Cache]:
        features, cache, pending = self.model(tokens, cache, view)
        return features.hidden, self.model.commit(cache, pending, view, kept)
