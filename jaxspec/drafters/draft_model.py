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
    """Rolls back by length alone, so the model's whole cache must be attention pages."""

    def __init__(self, model: Target):
        self.model = model

    def init_state(self, layout: Layout) -> DraftModelState:
        return DraftModelState(self.model.init_cache(layout), jnp.zeros(layout.slots, jnp.int32))

    def propose(self, state: DraftModelState, context: Context, depth: int) -> tuple[Proposal, DraftModelState]:
        rows = context.rows
        wanted = jnp.clip(rows.room - 1, 0, depth)

        def draft_one(index: jax.Array, carry: tuple) -> tuple:
            cache, seen, unseen, drafts = carry
            view = context.view(seen, jnp.where(index < wanted, rows.length + index - seen, 0))
            hidden, cache = self._forward(unseen, cache, view)
            newest = jnp.take_along_axis(hidden, jnp.maximum(view.counts - 1, 0)[:, None, None], axis=1)
            token = context.sampler.choose(self.model.head, newest, drafts, index).tokens
            return cache, seen + view.counts, jnp.tile(token, 2), drafts.at[:, index].set(token[:, 0])

        # The last draft of a step is never fed back, so after a full acceptance two tokens are unseen. Every forward
        # has room for two, which lets one loop body serve all depths.
        seen = state.seen[context.slots]
        start = state.cache, seen, rows.read(seen, 2), jnp.zeros((len(seen), depth), jnp.int32)
        cache, seen, _, drafts = lax.fori_loop(0, depth, draft_one, start)
        return Proposal(drafts, wanted), DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

    def observe(self, state: DraftModelState, context: Context, verified: Verified) -> DraftModelState:
        cache, seen = state.cache, verified.view.starts + verified.view.counts
        if verified.proposed:
            seen = jnp.minimum(seen, state.seen[context.slots])
        else:
            _, cache = self._forward(verified.tokens, cache, verified.view)
        return DraftModelState(cache, state.seen.at[context.slots].set(seen, mode="drop"))

    def _forward(self, tokens: jax.Array, cache: Cache, view: View) -> tuple[jax.Array, Cache]:
        features, cache, pending = self.model(self.model.embed(tokens), cache, view)
        return features.hidden, self.model.commit(cache, pending, view, view.counts)
