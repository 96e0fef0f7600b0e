"""What the step needs from a drafter, and what it lends one."""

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

DraftState = Any  # A pytree of arrays. Index per-request parts by `Context.slots`, and write with mode="drop".
MOST_UNROLLED = 8  # Longer loops would take too long to compile.


class Proposal(NamedTuple):
    tokens: jax.Array  # [batch, depth], in the target's ids
    counts: jax.Array  # [batch]: how many of them are valid


@dataclasses.dataclass(frozen=True)
class Context:
    """One batch as it stood when the step began."""

    target: Target
    cache: Cache  # The target's.
    rows: Sequences
    slots: jax.Array  # [batch]; out of range for a padding row
    page_table: jax.Array  # [batch, table_width]
    sampler: Sampler  # Chooses with the target's options and noise.
    deepest: int = 0  # No earlier step had more drafts.

    def view(self, starts: jax.Array, counts: jax.Array) -> AttentionMetadata:
        return AttentionMetadata(self.slots, self.page_table, starts, counts)

    def loop(self, start: int, stop: int, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
        """Runs `lax.fori_loop`. It is unrolled on a GPU, where a loop would split the step's CUDA graph."""
        unroll = self.target.head.compute.kernels.unroll_loops and stop - start <= MOST_UNROLLED
        return lax.fori_loop(start, stop, body, carry, unroll=unroll)

    def wanted(self, depth: int) -> jax.Array:
        """[batch]: how many drafts each row can use, and has pages for. The target's own token must fit after them."""
        return jnp.clip(self.rows.room - 1, 0, depth)


class Verified(NamedTuple):
    """The tokens that the target has just processed and kept: a prompt chunk, or a step's accepted tokens."""

    view: AttentionMetadata  # Its counts are the kept tokens.
    tokens: jax.Array  # [batch, width]
    following: jax.Array  # [batch, width]: the token after each, from the prompt or as the target chose it
    features: Features
    proposed: bool  # Whether `propose` led to these tokens. Static; false for a prompt chunk and at depth 0.
    following_audio: Audio | None = None  # Where what follows is an audio frame, `following` holds only a locator.


class Drafter(nnx.Module):
    """Guesses the target's next tokens inside the compiled step. A wrong guess costs time and nothing else.

    Subclass it, implement `propose`, and pass an instance as `draft=`. Arrays among its attributes are its weights.
    """

    taps: tuple[int, ...] = ()  # The target layers whose input it wants in `Verified.features`.
    max_depth: int | None = None  # For a drafter that fills a block of fixed size.
    # A drafter with state takes part in prefix reuse by setting `lookahead`: how many tokens past a position its
    # entry in a page depends on. Its other state must then follow from any one chunk that it observes.
    lookahead: int | None = None
    lag: int = 0  # The most positions by which its pages trail the target's.
    # For depth="auto":
    rests: bool = False  # It observes no step of depth 0, and has `catch_up` called before it next proposes.
    may_be_overruled: bool = False  # `observe` does not rely on the verified drafts being its own.

    def for_auto_depth(self, *, padding_is_free: bool) -> "Drafter":
        """Returns the drafter to use with `depth="auto"`. Where padding is free, so is a draft that is not made."""
        return self

    def init_state(self, layout: CacheConfig) -> DraftState:
        return ()

    def propose(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState]:
        """Up to `depth` tokens to follow each of `context.rows`. The depth is at least 1, and may vary."""
        raise NotImplementedError

    def observe(self, state: DraftState, context: Context, verified: Verified) -> DraftState:
        """Learns what the target kept. A slot's new request begins with a chunk that starts at `rows.reused`."""
        return state

    def catch_up(self, state: DraftState, context: Context, width: int) -> DraftState:
        """Takes in the tokens that came while it rested, at most `width` in a pass."""
        raise NotImplementedError
