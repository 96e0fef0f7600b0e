"""Combines a draft head with n-gram lookup. A small head is poor at copying distant text, which lookup does well."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal, Verified
from jaxspec.drafters.ngram import longest_match

MAX_NGRAM = 4
DECAY_STEPS = 64  # The comparison of head and lookup decays with a time constant of this many steps.


class MixedState(NamedTuple):
    head: DraftState
    first_drafts: jax.Array  # [slots, 2]: the head's and the lookup's first drafts in the latest step
    match_length: jax.Array  # [slots]: the length of the lookup's match in that step
    # [MAX_NGRAM + 1]: for each match length, the lookup's recent correct first drafts minus the head's
    lookup_lead: jax.Array


def with_ngrams(drafter: Drafter) -> Drafter:
    """Adds n-gram lookup to a drafter that allows its drafts to be replaced."""
    return Mixed(drafter) if drafter.may_be_overruled else drafter


class Mixed(Drafter):
    """Proposes the lookup's drafts where, at that match length, it has recently been right more often than the head.

    Both first drafts are compared with the target's token in every step, whichever of them was proposed.
    """

    def __init__(self, head: Drafter):
        self.head, self.taps, self.max_depth = head, head.taps, head.max_depth
        self.lookahead, self.lag, self.observes_packed_chunks = head.lookahead, head.lag, head.observes_packed_chunks

    def init_state(self, layout: CacheConfig) -> MixedState:
        first_drafts, match = jnp.zeros((layout.slots, 2), jnp.int32), jnp.zeros(layout.slots, jnp.int32)
        return MixedState(self.head.init_state(layout), first_drafts, match, jnp.zeros(MAX_NGRAM + 1))

    def propose(self, state: MixedState, context: Context, depth: int) -> tuple[Proposal, MixedState]:
        own, head = self.head.propose(state.head, context, depth)
        lookup, match = longest_match(context.rows, MAX_NGRAM, depth)
        firsts = state.first_drafts.at[context.slots].set(jnp.stack([own.tokens[:, 0], lookup[:, 0]], 1), mode="drop")
        state = MixedState(
            head, firsts, state.match_length.at[context.slots].set(match, mode="drop"), state.lookup_lead
        )
        return Proposal(jnp.where(state.lookup_lead[match, None] > 0, lookup, own.tokens), own.counts), state

    def observe(self, state: MixedState, context: Context, verified: Verified) -> MixedState:
        state = state._replace(head=self.head.observe(state.head, context, verified))
        if not verified.proposed:
            return state
        is_right = state.first_drafts[context.slots] == verified.following[:, :1]
        match = state.match_length[context.slots]
        gains = jnp.where((match > 0) & (context.wanted(1) > 0), 1.0 * is_right[:, 1] - is_right[:, 0], 0)
        return state._replace(lookup_lead=(state.lookup_lead * (1 - 1 / DECAY_STEPS)).at[match].add(gains))
