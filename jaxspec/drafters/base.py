"""The interface that a drafter implements, and the inputs that the decode step gives it.

A decode step calls `propose` for draft tokens, verifies them in one forward pass of the target model, and then calls
`observe` with the tokens that it kept. Prefill calls `observe` once for each chunk of the prompt. These methods are
traced into the compiled step, so they work on JAX arrays of fixed shape.

The terms below are used throughout:
- A row is one request of the batch. Padding rows fill the batch up to its compiled size.
- A slot is the index of a request's state on the device. A request keeps its slot while it runs, but not its row.
- The depth is the number of draft tokens for each row in a step. A step of depth 0 is plain decoding.
- The width is the number of tokens for each row in a forward pass, including padding.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.models.base import Audio, Cache, Features, Target
from jaxspec.sampling.sampler import Sampler
from jaxspec.sampling.sequences import Sequences

# A drafter's state is any pytree of arrays. Index its per-request parts by `Context.slots`, and write them with
# mode="drop", so that padding rows write nothing.
DraftState = Any
MAX_UNROLLED_ITERATIONS = 8  # Unrolling a longer loop would take too long to compile.


class Proposal(NamedTuple):
    """The draft tokens for one step."""

    tokens: jax.Array  # [batch, depth]: token ids in the target's vocabulary
    counts: jax.Array  # [batch]: how many of each row's leading tokens to verify


@dataclasses.dataclass(frozen=True)
class Context:
    """The batch that a drafter works on, and the target model that it drafts for."""

    target: Target
    cache: Cache  # This is the target's KV cache. In `observe`, it already holds the verified tokens.
    rows: Sequences  # These are each row's tokens and sampling options, as they were when the step began.
    slots: jax.Array  # [batch]: each row's slot, which is out of range for a padding row
    page_table: jax.Array  # [batch, table_width]: each row's page ids, which also address the drafter's KV cache
    sampler: Sampler  # It samples with the same options and noise as the target, so more drafts are accepted.
    deepest: int = 0  # In a decode step, this is the greatest depth that any step of the engine may have.
    most_drafts: jax.Array | None = None  # []: a limit below the step's depth, for a drafter that `stops_early`

    def view(self, starts: jax.Array, counts: jax.Array) -> AttentionMetadata:
        """Returns the attention metadata for a pass over counts [batch] tokens from the positions starts [batch]."""
        return AttentionMetadata(self.slots, self.page_table, starts, counts)

    def loop(self, start: int, stop: int, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
        """Runs `lax.fori_loop`. It is unrolled on a GPU, where a loop would split the step's CUDA graph."""
        unroll = self.target.head.compute.kernels.unroll_loops and stop - start <= MAX_UNROLLED_ITERATIONS
        return lax.fori_loop(start, stop, body, carry, unroll=unroll)

    def wanted(self, depth: int) -> jax.Array:
        """Returns how many drafts [batch] each row can use and has pages for, which is at most `depth`.

        A row near its length limit wants fewer, because the target's own token must still fit after the drafts.
        """
        return jnp.clip(self.rows.room - 1, 0, depth if self.most_drafts is None else self.most_drafts.clip(max=depth))


class Verified(NamedTuple):
    """The tokens that the target has just run and kept.

    They are a prompt chunk, or a decode step's first input token followed by its accepted drafts.
    """

    view: AttentionMetadata  # `view.starts` gives each row's first position, and `view.counts` its kept tokens.
    tokens: jax.Array  # [batch, width]: the target's inputs. Ignore the entries past `view.counts`.
    following: jax.Array  # [batch, width]: the token after each one, from the prompt or as the target chose it
    features: Features  # These are the target's hidden states for `tokens`.
    proposed: bool  # This Python bool says whether `propose` ran. It is false for a prompt chunk and at depth 0.
    # These audio frames replace the embeddings of the audio placeholder tokens in `following`.
    following_audio: Audio | None = None
    # With a grammar, only this many [batch] leading drafts were the drafter's own. The grammar forced the others.
    own_drafts: jax.Array | None = None


class Drafter(nnx.Module):
    """Guesses the target's next tokens inside the compiled step. A wrong guess costs time, but changes no output.

    Subclass it, implement `propose`, and pass an instance as `draft=`. A drafter with state also implements
    `init_state` and `observe`. Attributes that are arrays or modules are the drafter's weights, and all other
    attributes must be hashable.
    """

    # These are the indices of the target layers whose input hidden states `observe` gets in `Verified.features.taps`.
    # Index 0 gives the embeddings, and the number of layers gives the last layer's output, before the final norm.
    taps: tuple[int, ...] = ()
    # This limits the depth, for example in a drafter that fills a block of fixed size. None sets no limit.
    max_depth: int | None = None

    # A drafter never observes a prefix that comes from the prefix cache. So a drafter with state turns prefix caching
    # off, unless it sets `lookahead`: the number of tokens after a position that its KV entry for that position depends
    # on. That is 0 for a draft model, and 1 for EAGLE, whose entry at t is computed from token t + 1. By setting it, a
    # drafter promises that it keeps its history in pages, and can rebuild all other state from any one prompt chunk.
    lookahead: int | None = None
    # The drafter's KV cache trails the target's by at most this many positions. A page enters the prefix cache only
    # once the target is this far past its end.
    lag: int = 0
    # If this is true, several prompts may share a chunk, in which a request takes a run of consecutive rows. `observe`
    # then finds the run in `verified.view.continues`, and only the run's last row has its slot in `context.slots`. That
    # suits a drafter that keeps its history in pages, or has no state. Otherwise a chunk holds one prompt.
    observes_packed_chunks: bool = False

    # The next three attributes matter mainly with depth="auto". If `rests` is true, steps of depth 0 skip `observe`, so
    # an unused drafter costs nothing. The engine then calls `catch_up` before the drafter next proposes. In a
    # batch with a grammar it always does so, at any depth, since the drafter has not run the tokens that were forced.
    rests: bool = False
    # If this is true, the engine may verify drafts from n-gram lookup in place of those that `propose` returned. Set it
    # only if `observe` does not assume that the verified drafts were the drafter's own. A grammar replaces drafts
    # in any case, and says so in `Verified.own_drafts`.
    may_be_overruled: bool = False
    # Set this if, with kernels that skip padding, `propose` spends almost nothing on drafts past `context.wanted`. The
    # engine then lowers the depth through `wanted`, and need not compile another program. So a step of depth 0 may call
    # `propose` and `observe` with no draft wanted. If the drafter `rests`, `catch_up` follows such steps too.
    stops_early: bool = False

    def for_auto_depth(self, *, padding_is_free: bool) -> "Drafter":
        """Returns the drafter to use with `depth="auto"`.

        `padding_is_free` says that the kernels skip padding tokens, so proposing fewer than `depth` drafts saves time.
        """
        return self

    def init_state(self, layout: CacheConfig) -> DraftState:
        """Returns the initial state for all requests. A per-request array needs `layout.slots` entries."""
        return ()

    def propose(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState]:
        """Returns a `Proposal` of up to `depth` tokens to follow each of `context.rows`, and the updated state.

        The depth is a Python int of at least 1. With `depth="auto"`, this method is traced at several depths.
        """
        raise NotImplementedError

    def propose_in_cache(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState, Cache]:
        """Returns the results of `propose`, and the target's cache. The decode step calls this method.

        Override it only to write keys and values at the positions that the target is about to verify, and overwrite.
        """
        return *self.propose(state, context, depth), context.cache

    def observe(self, state: DraftState, context: Context, verified: Verified) -> DraftState:
        """Returns the state, updated with the tokens that the target has kept.

        Slots are reused without being cleared. The first chunk of a new request starts at `context.rows.reused`.
        """
        return state

    def catch_up(self, state: DraftState, context: Context, width: int) -> DraftState:
        """Returns the state, updated with the tokens of the steps that skipped `observe` because of `rests`.

        The tokens are in `context.rows`. Each forward pass may run at most `width` of them for a row.
        """
        raise NotImplementedError
