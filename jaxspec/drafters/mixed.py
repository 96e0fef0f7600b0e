"""N-grams beside a head. A small head copies poorly from far back, which is what lookup does best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal, Verified
from jaxspec.drafters.ngram import longest_match

LONGEST = 4
MEMORY = 64  # Steps.


class MixedState(NamedTuple):
    head: DraftState
    guesses: jax.Array  # [slots, 2]: the head's and the lookup's first drafts in the latest step
    match: jax.Array  # [slots]: the length of that lookup's match
    leads: jax.Array  # [LONGEST + 1]: by match length, how many more first drafts lookup has lately had right


def with_ngrams(drafter: Drafter) -> Drafter:
    """Adds n-gram lookup to a drafter that allows its drafts to be replaced."""
    return Mixed(drafter) if drafter.may_be_overruled else drafter


class Mixed(Drafter):
    """The target's token judges both first drafts, whichever was proposed. So lookup is used only where it is ahead."""

    def __init__(self, head: Drafter):
        self.head, self.taps, self.max_depth = head, head.taps, head.max_depth
        self.lookahead, self.lag = head.lookahead, head.lag

    def init_state(self, layout: CacheConfig) -> MixedState:
        guesses, match = jnp.zeros((layout.slots, 2), jnp.int32), jnp.zeros(layout.slots, jnp.int32)
        return MixedState(self.head.init_state(layout), guesses, match, jnp.zeros(LONGEST + 1))

    def propose(self, state: MixedState, context: Context, depth: int) -> tuple[Proposal, MixedState]:
        own, head = self.head.propose(state.head, context, depth)
        found, match = longest_match(context.rows, LONGEST, depth)
        guesses = state.guesses.at[context.slots].set(jnp.stack([own.tokens[:, 0], found[:, 0]], 1), mode="drop")
        state = MixedState(head, guesses, state.match.at[context.slots].set(match, mode="drop"), state.leads)
        return Proposal(jnp.where(state.leads[match, None] > 0, found, own.tokens), own.counts), state

    def observe(self, state: MixedState, context: Context, verified: Verified) -> MixedState:
        state = state._replace(head=self.head.observe(state.head, context, verified))
        if not verified.proposed:
            return state
        is_right, match = state.guesses[context.slots] == verified.following[:, :1], state.match[context.slots]
        gains = jnp.where((match > 0) & (context.wanted(1) > 0), 1.0 * is_right[:, 1] - is_right[:, 0], 0)
        return state._replace(leads=(state.leads * (1 - 1 / MEMORY)).at[match].add(gains))
