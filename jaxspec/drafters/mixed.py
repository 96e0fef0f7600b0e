"""Combines a draft head with n-gram lookup. A small head is poor at copying distant text, which lookup does well."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal, Verified
from jaxspec.drafters.ngram_table import CONFIDENCES, NGramTable

DECAY_STEPS = 64  # The comparison of head and lookup decays with a time constant of this many steps.


class MixedState(NamedTuple):
    head: DraftState
    table: NGramTable
    first_drafts: jax.Array  # [slots, 2]: the head's and the lookup's first drafts in the latest step
    match_kind: jax.Array  # [slots]: the kind of the lookup's match in that step
    lookup_lead: jax.Array  # [kinds]: for each kind of match, the lookup's recent correct first drafts minus the head's


def with_ngrams(drafter: Drafter) -> Drafter:
    """Adds n-gram lookup to a drafter that allows its drafts to be replaced."""
    return Mixed(drafter) if drafter.may_be_overruled else drafter


class Mixed(Drafter):
    """Proposes the lookup's drafts where, for that kind of match, it has recently been right more often than the head.

    Both first drafts are compared with the target's token in every step, whichever of them was proposed.
    """

    def __init__(self, head: Drafter):
        self.head, self.taps, self.max_depth = head, head.taps, head.max_depth
        self.lookahead, self.lag, self.observes_packed_chunks = head.lookahead, head.lag, head.observes_packed_chunks

    def init_state(self, layout: CacheConfig) -> MixedState:
        first_drafts, match = jnp.zeros((layout.slots, 2), jnp.int32), jnp.zeros(layout.slots, jnp.int32)
        table, lead = NGramTable.empty(layout), jnp.zeros(len(CONFIDENCES))
        return MixedState(self.head.init_state(layout), table, first_drafts, match, lead)

    def propose(self, state: MixedState, context: Context, depth: int) -> tuple[Proposal, MixedState]:
        own, head = self.head.propose(state.head, context, depth)
        lookup, kinds = state.table.continue_rows(context.rows, depth)
        firsts = state.first_drafts.at[context.slots].set(jnp.stack([own.tokens[:, 0], lookup[:, 0]], 1), mode="drop")
        matches = state.match_kind.at[context.slots].set(kinds[:, 0], mode="drop")
        state = state._replace(head=head, first_drafts=firsts, match_kind=matches)
        prefers_lookup = state.lookup_lead[kinds[:, 0]] > 0
        # A head that is unsure may have cut its own drafts, which says nothing about the lookup's.
        counts = jnp.where(prefers_lookup, context.wanted(depth), own.counts)
        return Proposal(jnp.where(prefers_lookup[:, None], lookup, own.tokens), counts), state

    def observe(self, state: MixedState, context: Context, verified: Verified) -> MixedState:
        head, table = self.head.observe(state.head, context, verified), state.table.record(context.rows, verified)
        state = state._replace(head=head, table=table)
        if not verified.proposed:
            return state
        is_right = state.first_drafts[context.slots] == verified.following[:, :1]
        match = state.match_kind[context.slots]
        gains = jnp.where((match > 0) & (context.wanted(1) > 0), 1.0 * is_right[:, 1] - is_right[:, 0], 0)
        return state._replace(lookup_lead=(state.lookup_lead * (1 - 1 / DECAY_STEPS)).at[match].add(gains))
