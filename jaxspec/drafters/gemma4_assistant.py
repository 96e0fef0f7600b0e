"""Gemma 4's assistant: a narrow model that computes only queries, and attends to the target's KV cache.

It has no KV cache of its own. Its position and the keys that it attends to are the same for every draft of a step.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.layers.centroid_head import CentroidHead
from jaxspec.layers.linear import Linear
from jaxspec.layers.vocab_embedding import Head, VocabEmbedding
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, gemma4


class Gemma4Assistant(Drafter):
    lookahead = 0
    may_be_overruled = observes_packed_chunks = True

    def __init__(self, config: Any, target_config: Any, compute: Compute):
        """Takes the transformers configs of the assistant and of the target's text model."""
        text, kv_sources = config.text_config, gemma4.kv_source_layers(target_config)
        self.backbone, self.dtype = config.backbone_hidden_size, compute.dtype
        self.kv_source_layers = tuple(kv_sources[kind] for kind in text.layer_types)

        def layer(index: int, kv_source: int) -> gemma4.Layer:
            # The layer attends from the last verified position, so it sees only valid keys. As in transformers, its
            # query is rotated for the position after that, and its window is one key wider than the target's.
            own, source = gemma4.attention(text, index, lead=1), gemma4.attention(target_config, kv_source)
            attention = dataclasses.replace(own, kv_heads=source.kv_heads, window=own.window and own.window + 1)
            return gemma4.Layer(text, gemma4.SharedAttention(text, attention, compute), compute)

        self.pre_projection = Linear(2 * self.backbone, text.hidden_size, compute)
        self.layers = nnx.List([layer(index, kv_source) for index, kv_source in enumerate(self.kv_source_layers)])
        self.norm = configs.norm(text, compute)(text.hidden_size)
        self.post_projection = Linear(text.hidden_size, self.backbone, compute)
        self.head: Head
        if config.use_ordered_embeddings:
            clusters = config.num_centroids, config.centroid_intermediate_top_k
            self.head = CentroidHead(
                text.vocab_size, text.hidden_size, *clusters, compute, text.final_logit_softcapping
            )
        else:
            self.head = VocabEmbedding(
                text.vocab_size, text.hidden_size, compute, soft_cap=text.final_logit_softcapping
            )

    def init_state(self, layout: CacheConfig) -> jax.Array:
        """Returns a buffer [slots, 1, backbone] for the target's hidden state at each last verified position."""
        return jnp.zeros((layout.slots, 1, self.backbone), self.dtype)

    def propose(self, state: jax.Array, context: Context, depth: int) -> tuple[Proposal, jax.Array]:
        rows, wanted = context.rows, context.wanted(depth)

        def draft_one(index: jax.Array, carry: tuple) -> tuple:
            token, hidden, drafts = carry
            view = context.view(rows.length - 2, jnp.where(index < wanted, 1, 0))
            x = self.pre_projection(view.zero_padding(jnp.concatenate([context.target.embed(token), hidden], axis=-1)))
            for layer, kv_source in zip(self.layers, self.kv_source_layers, strict=True):
                x, _ = layer(x, context.cache[kv_source], view)
            x = self.norm(x)
            token = context.sampler.choose(self.head, x, drafts, index).tokens
            return token, self.post_projection(x), drafts.at[:, index].set(token[:, 0])

        start = rows.read(rows.length - 1, 1), state[context.slots], jnp.zeros((len(wanted), depth), jnp.int32)
        return Proposal(context.loop(0, depth, draft_one, start)[2], wanted), state

    def observe(self, state: jax.Array, context: Context, verified: Verified) -> jax.Array:
        return state.at[context.slots].set(verified.view.newest(verified.features.hidden), mode="drop")
