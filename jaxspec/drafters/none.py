"""Plain decoding: the drafter of depth 0."""

import jax.numpy as jnp

from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal


class NoDrafter(Drafter):
    def propose(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState]:
        batch = len(context.slots)
        return Proposal(jnp.zeros((batch, depth), jnp.int32), jnp.zeros(batch, jnp.int32)), state
