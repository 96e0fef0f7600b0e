"""DFlash: one forward pass turns the newest token and a run of mask tokens into a whole block of drafts.

The block attends to itself and to the context, which is all earlier tokens. The context's keys and values are projected
directly from the target's hidden states. DSpark and DFlash 2 build on this backbone.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Drafter, Proposal, Verified
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.attention import Attention, AttentionConfig
from jaxspec.layers.block import Block
from jaxspec.layers.kv_cache import AttentionMetadata, PagedKVCache
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.norm import Norm
from jaxspec.layers.vocab_embedding import Head, VocabEmbedding
from jaxspec.layers.weights import Compute, replace
from jaxspec.models import configs, qwen3
from jaxspec.ops.norm_rope_write import HeadLayout

# This maps a draft's index, the previous tokens [batch] and a state to a head, its input [batch, ...] and a new state.
Predict = Callable[[jax.Array, jax.Array, Any], tuple[Head, jax.Array, Any]]


@dataclasses.dataclass(frozen=True)
class DFlashConfig:
    layers: Any  # This is the transformers config of the draft layers.
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    causal_kinds: tuple[str, ...]  # In these layer types, a token of the block does not attend to later ones.
    anchored_window: bool  # If true, all tokens of the block share the window of the context's last token.
    from_anchor: bool  # If true, each output predicts the next position's token, so the first one is a draft too.
    embedding_scale: float  # This multiplies the block's embeddings.
    logit_scale: float  # This multiplies the logits, before they are soft-capped.
    soft_cap: float | None  # This replaces the target's cap, even if the LM head is the target's.


class ContextAttention(Attention):
    """Attention that can also store keys and values for the context, for which it computes no queries."""

    def __init__(self, hidden: int, config: AttentionConfig, norm: Norm, compute: Compute):
        super().__init__(hidden, config, compute)
        self.q_proj = self.projection(hidden, self.heads)
        self.kv_proj = self.projection(hidden, self.kv_heads, self.kv_heads)
        self.q_norm, self.k_norm = norm(config.head_dim), norm(config.head_dim)

    def write_kv(self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata) -> PagedKVCache:
        return self.store(self.kv_proj.terms(x), HeadLayout.of(0, self.kv_heads.each), kv_cache, view)[1]

    def __call__(
        self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata
    ) -> tuple[jax.Array, PagedKVCache, None]:
        kv_cache = self.write_kv(x, kv_cache, view)
        return self.o_proj(self.attend(self.prepare_queries(self.q_proj(x), view), kv_cache, view)), kv_cache, None


class DFlash(Drafter):
    """Runs the whole block at any depth, because its tokens attend to one another and a shorter one drafts worse."""

    lookahead = 0
    may_be_overruled = observes_packed_chunks = True

    def __init__(
        self, config: DFlashConfig, vocabulary: Vocabulary, compute: Compute, block: Callable[..., Block] = Block
    ):
        configs.require_silu(config.layers)
        hidden, norm = config.layers.hidden_size, configs.norm(config.layers, compute)
        self.taps, self.block_size, self.mask_token = config.taps, config.block_size, config.mask_token
        self.first_draft_offset, self.anchored_window = 0 if config.from_anchor else 1, config.anchored_window
        self.max_depth, self.vocabulary = config.block_size - self.first_draft_offset, vocabulary
        self.embedding_scale, self.logit_scale = config.embedding_scale, config.logit_scale
        self.soft_cap = config.soft_cap
        self.fc, self.hidden_norm = Linear(len(config.taps) * hidden, hidden, compute), norm(hidden)

        def layer(kind: str) -> Block:
            attention = qwen3.attention(config.layers, kind, causal=kind in config.causal_kinds)
            mlp = GatedMLP(hidden, config.layers.intermediate_size, compute)
            return block(hidden, norm, ContextAttention(hidden, attention, norm, compute), mlp)

        self.layers: Any = nnx.List([layer(kind) for kind in configs.layer_types(config.layers)])
        self.norm = norm(hidden)

    def init_state(self, layout: CacheConfig) -> list[PagedKVCache]:
        return [layer.mixer.init_cache(layout, overhang=self.block_size) for layer in self.layers]

    def propose(self, state: list[PagedKVCache], context: Context, depth: int) -> tuple[Proposal, list[PagedKVCache]]:
        newest, wanted, kv_caches = context.rows.length - 1, context.wanted(depth), list(state)
        view = context.view(newest, jnp.where(wanted > 0, self.block_size, 0))
        view = view._replace(anchors=newest - 1 if self.anchored_window else None)
        tokens = jnp.where(jnp.arange(self.block_size) == 0, self.anchor(context), self.mask_token)
        x = view.zero_padding(self.vocabulary.embed(context.target, tokens) * self.embedding_scale)
        for index, layer in enumerate(self.layers):  # `observe` later overwrites the keys and values written here.
            x, kv_caches[index], _ = layer(x, kv_caches[index], view)
        return self.choose(context, self.norm(x), depth), kv_caches

    def choose(self, context: Context, block: jax.Array, depth: int) -> Proposal:
        """Chooses the drafts from the block's normalised hidden states [batch, block_size, hidden]."""
        hidden, no_drafts = self.draft_rows(block, depth) * self.logit_scale, context.rows.tokens[:, :0]
        # All drafts are sampled at once, so the penalties for one cannot count the drafts before it.
        return Proposal(context.sampler.choose(self._head(context), hidden, no_drafts).tokens, context.wanted(depth))

    def choose_in_turn(self, context: Context, depth: int, predict: Predict, state: Any = None) -> jax.Array:
        """Returns drafts [batch, depth], each of which depends on the token before it."""

        def choose_one(index: jax.Array, carry: tuple[jax.Array, jax.Array, Any]) -> tuple[jax.Array, jax.Array, Any]:
            drafts, previous, state = carry
            head, inputs, state = predict(index, previous, state)
            token = context.sampler.choose(head, inputs[:, None], drafts, index).tokens[:, 0]
            return drafts.at[:, index].set(token), token, state

        anchor = self.anchor(context)[:, 0]
        return context.loop(0, depth, choose_one, (jnp.zeros((len(anchor), depth), jnp.int32), anchor, state))[0]

    def anchor(self, context: Context) -> jax.Array:
        """Returns the block's first token [batch, 1], which is each row's newest."""
        return context.rows.read(context.rows.length - 1, 1)

    def draft_rows(self, block: jax.Array, depth: int) -> jax.Array:
        """Returns the hidden states [batch, depth, hidden] that predict the drafts."""
        return lax.slice_in_dim(block, self.first_draft_offset, self.first_draft_offset + depth, axis=1)

    def local_logits(self, context: Context, hidden: jax.Array) -> jax.Array:
        """Returns this shard's logits [batch, depth, vocab] for `draft_rows`, scaled and capped."""
        head = context.sampler.trim(self._head(context))
        return head.local_logits(hidden * self.logit_scale, context.sampler.vocab_size)

    def _head(self, context: Context) -> VocabEmbedding:
        return replace(self.vocabulary.head(context.target), soft_cap=self.soft_cap)

    def observe(self, state: list[PagedKVCache], context: Context, verified: Verified) -> list[PagedKVCache]:
        view = verified.view
        states = self.hidden_norm(self.fc(view.zero_padding(jnp.concatenate(verified.features.taps, axis=-1))))
        return [layer.mixer.write_kv(states, cache, view) for layer, cache in zip(self.layers, state, strict=True)]
