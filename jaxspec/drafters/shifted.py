"""What MTP heads and EAGLE-3 share: a small model whose row t joins the target's state at t with token t + 1.

Its output at a row both predicts the next token and stands in for the target's next state, so it can draft on and on.
With several stored steps, row t of step k joins the output of step k - 1 at t with token t + k + 1. The last step is
reused for any further drafts.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import Compute
from jaxspec.models.base import Features


class ShiftedState(NamedTuple):
    caches: list[Any]  # One for each step. Rows that were built on drafts lie past the true ones, and get overwritten.
    newest: jax.Array  # [slots, steps, hidden]: each step's output at its last true row


class Shifted(Drafter):
    """A subclass supplies the model: `init_caches` and `forward`, and the two ends if they are not plain."""

    may_be_overruled = True

    def __init__(self, hidden: int, vocabulary: Vocabulary, compute: Compute, steps: int = 1):
        self.hidden, self.vocabulary, self.dtype = hidden, vocabulary, compute.dtype
        self.lookahead, self.lag = steps, steps - 1

    def init_caches(self, layout: CacheConfig) -> list[Any]:
        raise NotImplementedError

    def forward(
        self, step: int, embeddings: jax.Array, states: jax.Array, cache: Any, view: AttentionMetadata
    ) -> tuple[jax.Array, Any]:
        """One step's outputs and cache. All arrays are [batch, width, hidden]."""
        raise NotImplementedError

    def from_target(self, features: Features) -> jax.Array:
        return features.hidden

    def to_head(self, outputs: jax.Array) -> jax.Array:
        return outputs

    def init_state(self, layout: CacheConfig) -> ShiftedState:
        caches = self.init_caches(layout)
        return ShiftedState(caches, jnp.zeros((layout.slots, len(caches), self.hidden), self.dtype))

    def propose(self, state: ShiftedState, context: Context, depth: int) -> tuple[Proposal, ShiftedState]:
        caches, newest, wanted = list(state.caches), state.newest[context.slots], context.wanted(depth)
        steps, last_row = len(caches), context.rows.length - 2
        embed = functools.partial(self.vocabulary.embed, context.target)

        def choose(index: Any, outputs: jax.Array, drafts: jax.Array) -> jax.Array:
            head = self.vocabulary.head(context.target)
            choice = context.sampler.choose(head, self.to_head(outputs[:, -1:]), drafts, index)
            return drafts.at[:, index].set(choice.tokens[:, 0])

        def view(index: Any, starts: jax.Array, width: int) -> AttentionMetadata:
            return context.view(starts, jnp.where(index < wanted, width, 0))._replace(anchors=last_row)

        def reuse_last_step(index: jax.Array, carry: tuple) -> tuple:
            outputs, cache, drafts = carry
            token = lax.dynamic_slice_in_dim(drafts, index - 1, 1, 1)
            where = view(index, last_row + index - steps + 1, 1)
            outputs, cache = self._run(steps - 1, embed(token), outputs, cache, where, context)
            return outputs, cache, choose(index, outputs, drafts)

        outputs, ahead = newest[:, :1], newest[:, :0]
        drafts = choose(0, outputs, jnp.zeros((len(wanted), depth), jnp.int32))
        for step in range(1, min(steps, depth)):
            # Step k is k rows behind, because the tokens of those rows are this round's drafts.
            states = jnp.concatenate([newest[:, step - 1 : step], ahead], axis=1)
            where = view(step, last_row + 1 - step, step)
            ahead, caches[step] = self._run(step, embed(drafts[:, :step]), states, caches[step], where, context)
            outputs, drafts = ahead[:, -1:], choose(step, ahead, drafts)
        if depth > steps:
            _, caches[-1], drafts = context.loop(steps, depth, reuse_last_step, (outputs, caches[-1], drafts))
        return Proposal(drafts, wanted), state._replace(caches=caches)

    def observe(self, state: ShiftedState, context: Context, verified: Verified) -> ShiftedState:
        view, earlier = verified.view, state.newest[context.slots]
        embeddings, audio = self.vocabulary.embed(context.target, verified.following), verified.following_audio
        if audio and audio.frames.shape == embeddings.shape:  # A drafter of another width has no use for the frames.
            embeddings = audio.over(embeddings)
        states, caches, newest = self.from_target(verified.features), [], []
        for step, cache in enumerate(state.caches):
            behind = view._replace(starts=view.starts - step)
            outputs, cache = self._run(step, embeddings, states, cache, behind, context)
            states = jnp.concatenate([earlier[:, step : step + 1], outputs[:, :-1]], axis=1)
            caches.append(cache)
            newest.append(view.newest(outputs))
        return ShiftedState(caches, state.newest.at[context.slots].set(jnp.concatenate(newest, 1), mode="drop"))

    def _run(
        self, step: int, embeddings: jax.Array, states: jax.Array, cache: Any, view: AttentionMetadata, context: Context
    ) -> tuple[jax.Array, Any]:
        """`forward`, without the rows before the request's first own one, where later steps may start."""
        missing = jnp.maximum(context.rows.reused - view.starts, 0)
        view = view._replace(starts=view.starts + missing, counts=jnp.maximum(view.counts - missing, 0))

        def roll(x: jax.Array, shifts: jax.Array) -> jax.Array:
            return jax.vmap(lambda row, shift: jnp.roll(row, shift, axis=0))(x, shifts) if step else x

        embeddings, states = (view.zero_padding(roll(x, -missing)) for x in (embeddings, states))
        outputs, cache = self.forward(step, embeddings, states, cache, view)
        return roll(outputs, missing), cache
