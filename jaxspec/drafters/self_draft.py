"""Drafts with a 4-bit copy of the target, which reads the target's own cache."""

import jax
import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.drafters.autoregressive import DraftLoopState, draft_in_turn
from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal, Verified
from jaxspec.drafters.ngram import NGram
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.models.base import Cache, Target

LEAST_CONFIDENCE = 0.4  # With depth="auto", a row stops drafting once its confidence falls below this.
# With more rows, a CPU's verifying pass is bound by compute, so it gains less from the copy's drafts than they cost.
MOST_ROWS = 2


class SelfDraft(Drafter):
    """Runs the copy once for each draft token. It has no prompt pass and no pages.

    The copy writes its keys and values into the target's cache, at the positions that the target then verifies and
    overwrites. It commits nothing, so with recurrent layers each pass runs all of the step's drafts again.
    """

    observes_packed_chunks = True

    def __init__(self, model: Target, least_confidence: float = 0):
        self.model, self.least_confidence = model, least_confidence

    def for_auto_depth(self, *, padding_is_free: bool) -> Drafter:
        return SelfDraftOrLookup(SelfDraft(self.model, LEAST_CONFIDENCE)) if padding_is_free else self

    def propose(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState]:
        return self.propose_in_cache(state, context, depth)[:2]

    def propose_in_cache(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState, Cache]:
        model = self.model

        def forward(tokens: jax.Array, cache: Cache, view: AttentionMetadata, is_first: jax.Array) -> tuple:
            features, cache, _ = model(tokens, cache, view)
            return features.hidden, cache, jnp.zeros_like(view.counts) if model.recurrent else view.counts

        start = DraftLoopState.start(context.cache, context.rows.length - 1, context.wanted(depth), depth)
        end = draft_in_turn(forward, model.head, context, start, depth if model.recurrent else 1, self.least_confidence)
        return end.proposal, state, end.cache


class SelfDraftOrLookup(Drafter):
    """Drafts with the copy for a small batch, and by lookup, which costs nothing, for a larger one."""

    lookahead = 0
    observes_packed_chunks = stops_early = True

    def __init__(self, copy: SelfDraft):
        self.copy, self.lookup = copy, NGram()

    def propose_in_cache(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState, Cache]:
        drafter = self.copy if len(context.slots) <= MOST_ROWS else self.lookup
        return drafter.propose_in_cache(state, context, depth)

    def init_state(self, layout: CacheConfig) -> DraftState:
        return self.lookup.init_state(layout)

    def observe(self, state: DraftState, context: Context, verified: Verified) -> DraftState:
        return self.lookup.observe(state, context, verified)
