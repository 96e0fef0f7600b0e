"""The drafting loop that MTP heads and EAGLE-3 share.

Both are small models whose input tokens are shifted by one: position t combines the target's hidden state at t with
token t + 1. The output there predicts token t + 2. It also stands in for the target's next hidden state, so the model
can draft any number of tokens.

A checkpoint may store several MTP modules, which are called steps here. Position t of step k combines the output of
step k - 1 at t with token t + k + 1. Step k makes draft k, counting from 0, and the last step makes the rest.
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
    # Each step has a KV cache. Entries computed from drafts lie past the verified ones, and are overwritten later.
    caches: list[Any]
    newest: jax.Array  # [slots, steps, hidden]: each step's latest output that depends on no draft


class Shifted(Drafter):
    """A subclass implements `init_caches` and `forward`, and may override `from_target` and `to_head`."""

    may_be_overruled = observes_packed_chunks = True

    def __init__(self, hidden: int, vocabulary: Vocabulary, compute: Compute, steps: int = 1):
        self.hidden, self.vocabulary, self.dtype = hidden, vocabulary, compute.dtype
        self.lookahead, self.lag = steps, steps - 1

    def init_caches(self, layout: CacheConfig) -> list[Any]:
        raise NotImplementedError

    def forward(
        self, step: int, embeddings: jax.Array, states: jax.Array, cache: Any, view: AttentionMetadata
    ) -> tuple[jax.Array, Any]:
        """Runs one step on embeddings and states [batch, width, hidden]. Returns its outputs and its KV cache."""
        raise NotImplementedError

    def from_target(self, features: Features) -> jax.Array:
        """Returns the states that step 0 takes from the target's hidden states."""
        return features.hidden

    def to_head(self, outputs: jax.Array) -> jax.Array:
        """Returns the LM head's input for the outputs of a step."""
        return outputs

    def init_state(self, layout: CacheConfig) -> ShiftedState:
        caches = self.init_caches(layout)
        return ShiftedState(caches, jnp.zeros((layout.slots, len(caches), self.hidden), self.dtype))

    def propose(self, state: ShiftedState, context: Context, depth: int) -> tuple[Proposal, ShiftedState]:
        caches, newest, wanted = list(state.caches), state.newest[context.slots], context.wanted(depth)
        steps, last_verified = len(caches), context.rows.length - 2
        embed = functools.partial(self.vocabulary.embed, context.target)

        def choose(index: Any, outputs: jax.Array, drafts: jax.Array) -> jax.Array:
            head = self.vocabulary.head(context.target)
            choice = context.sampler.choose(head, self.to_head(outputs[:, -1:]), drafts, index)
            return drafts.at[:, index].set(choice.tokens[:, 0])

        def view(index: Any, starts: jax.Array, width: int) -> AttentionMetadata:
            return context.view(starts, jnp.where(index < wanted, width, 0))._replace(anchors=last_verified)

        def reuse_last_step(index: jax.Array, carry: tuple) -> tuple:
            outputs, cache, drafts = carry
            token = lax.dynamic_slice_in_dim(drafts, index - 1, 1, 1)
            step_view = view(index, last_verified + index - steps + 1, 1)
            outputs, cache = self._run(steps - 1, embed(token), outputs, cache, step_view, context)
            return outputs, cache, choose(index, outputs, drafts)

        outputs, on_drafts = newest[:, :1], newest[:, :0]
        drafts = choose(0, outputs, jnp.zeros((len(wanted), depth), jnp.int32))
        for step in range(1, min(steps, depth)):
            # Step k has not yet run its last k positions, because their input tokens are the drafts just made.
            states = jnp.concatenate([newest[:, step - 1 : step], on_drafts], axis=1)
            step_view = view(step, last_verified + 1 - step, step)
            on_drafts, caches[step] = self._run(step, embed(drafts[:, :step]), states, caches[step], step_view, context)
            outputs, drafts = on_drafts[:, -1:], choose(step, on_drafts, drafts)
        if depth > steps:
            _, caches[-1], drafts = context.loop(steps, depth, reuse_last_step, (outputs, caches[-1], drafts))
        return Proposal(drafts, wanted), state._replace(caches=caches)

    def observe(self, state: ShiftedState, context: Context, verified: Verified) -> ShiftedState:
        view, stored = verified.view, state.newest[verified.view.slots]
        embeddings, audio = self.vocabulary.embed(context.target, verified.following), verified.following_audio
        # The frames fit only a drafter of the target's hidden size.
        if audio and audio.frames.shape == embeddings.shape:
            embeddings = audio.over(embeddings)
        states, caches, newest = self.from_target(verified.features), [], []
        for step, cache in enumerate(state.caches):
            step_view = view._replace(starts=view.starts - step)
            outputs, cache = self._run(step, embeddings, states, cache, step_view, context)
            earlier = stored[:, step : step + 1]
            if view.continues is not None:
                earlier = jnp.where(view.continues[:, None, None], jnp.roll(outputs[:, -1:], 1, axis=0), earlier)
            states = jnp.concatenate([earlier, outputs[:, :-1]], axis=1)
            caches.append(cache)
            newest.append(view.newest(outputs))
        return ShiftedState(caches, state.newest.at[context.slots].set(jnp.concatenate(newest, 1), mode="drop"))

    def _run(
        self, step: int, embeddings: jax.Array, states: jax.Array, cache: Any, view: AttentionMetadata, context: Context
    ) -> tuple[jax.Array, Any]:
        """Calls `forward`, but skips the positions before `rows.reused`.

        Step k starts k positions early. Those positions may be negative, or lie in pages shared with other requests.
        """
        skipped = jnp.maximum(context.rows.reused - view.starts, 0)
        view = view._replace(starts=view.starts + skipped, counts=jnp.maximum(view.counts - skipped, 0))

        def roll(x: jax.Array, shifts: jax.Array) -> jax.Array:
            return jax.vmap(lambda row, shift: jnp.roll(row, shift, axis=0))(x, shifts) if step else x

        embeddings, states = (view.zero_padding(roll(x, -skipped)) for x in (embeddings, states))
        outputs, cache = self.forward(step, embeddings, states, cache, view)
        return roll(outputs, skipped), cache
