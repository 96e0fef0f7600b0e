"""Drafts by n-gram lookup: it proposes what followed the latest tokens before, in this request or in an earlier one."""

import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.drafters.ngram_table import CONFIDENCES, NGramTable

LEAST_CONFIDENCE = 0.1  # A row's drafts end before the one that is less likely than this to be accepted.


class NGram(Drafter):
    lookahead = 0  # A prefix from the prefix cache entered the table when an earlier request ran it.
    observes_packed_chunks = stops_early = True

    def init_state(self, layout: CacheConfig) -> NGramTable:
        return NGramTable.empty(layout)

    def propose(self, state: NGramTable, context: Context, depth: int) -> tuple[Proposal, NGramTable]:
        tokens, kinds = state.continue_rows(context.rows, depth)
        confidences = jnp.cumprod(jnp.asarray(CONFIDENCES)[kinds], axis=1)
        return Proposal(tokens, (confidences >= LEAST_CONFIDENCE).sum(axis=1)), state

    def observe(self, state: NGramTable, context: Context, verified: Verified) -> NGramTable:
        return state.record(context.rows, verified)
