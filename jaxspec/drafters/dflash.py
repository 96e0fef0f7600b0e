"""DFlash: one forward pass turns the newest token and a row of mask tokens into a whole block of drafts.

The block attends to itself and to a context, whose keys and values are projected straight from the target's states.
"""

import dataclasses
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
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen3


@dataclasses.dataclass(frozen=True)
class DFlashConfig:
    layers: Any  # A transformers config.
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    causal_kinds: tuple[str, ...]  # The layer types in which a row of the block does not see later rows.
    anchored_window: bool  # A sliding window ends at the context's end for every row, and does not move with it.
    from_anchor: bool  # Row j predicts the token after its position, not the one at it, so row 0 drafts too.


class ContextAttention(Attention):
    def __init__(self, hidden: int, config: AttentionConfig, norm: Norm, compute: Compute):
        super().__init__(hidden, config, compute)
        self.q_proj = self.projection(hidden, self.heads)
        self.kv_proj = self.projection(hidden, self.kv_heads, self.kv_heads)
        self.q_norm, self.k_norm = norm(config.head_dim), norm(config.head_dim)

    def remember(self, x: jax.Array, pool: PagedKVCache, view: AttentionMetadata) -> PagedKVCache:
        keys, values = jnp.split(self.split_heads(self.kv_proj(x)), 2, axis=2)
        return self.store(self.k_norm(keys), values, pool, view)

    def __call__(
        self, x: jax.Array, pool: PagedKVCache, view: AttentionMetadata
    ) -> tuple[jax.Array, PagedKVCache, None]:
        pool = self.remember(x, pool, view)
        return self.o_proj(self.attend(self.q_norm(self.split_heads(self.q_proj(x))), pool, view)), pool, None


class DFlash(Drafter):
    """The whole block runs at any depth: its rows see one another, so a shorter one would draft worse."""

    lookahead, may_be_overruled = 0, True

    def __init__(self, config: DFlashConfig, vocabulary: Vocabulary, compute: Compute):
        configs.require_silu(config.layers)
        hidden, norm = config.layers.hidden_size, configs.norm(config.layers, compute)
        self.taps, self.block_size, self.mask_token = config.taps, config.block_size, config.mask_token
        self.first_row, self.anchored_window = 0 if config.from_anchor else 1, config.anchored_window
        self.max_depth, self.vocabulary = config.block_size - self.first_row, vocabulary
        self.fc, self.hidden_norm = Linear(len(config.taps) * hidden, hidden, compute), norm(hidden)

        def layer(kind: str) -> Block:
            attention = qwen3.attention(config.layers, kind, causal=kind in config.causal_kinds)
            mlp = GatedMLP(hidden, config.layers.intermediate_size, compute)
            return Block(hidden, norm, ContextAttention(hidden, attention, norm, compute), mlp)

        self.layers: Any = nnx.List([layer(kind) for kind in configs.layer_types(config.layers)])
        self.norm = norm(hidden)

    def init_state(self, layout: CacheConfig) -> list[PagedKVCache]:
        return [layer.mixer.init_cache(layout, overhang=self.block_size) for layer in self.layers]

    def propose(self, state: list[PagedKVCache], context: Context, depth: int) -> tuple[Proposal, list[PagedKVCache]]:
        newest, wanted, pools = context.rows.length - 1, context.wanted(depth), list(state)
        view = context.view(newest, jnp.where(wanted > 0, self.block_size, 0))
        view = view._replace(anchors=newest - 1 if self.anchored_window else None)
        tokens = jnp.where(jnp.arange(self.block_size) == 0, context.rows.read(newest, 1), self.mask_token)
        x = view.zero_padding(self.vocabulary.embed(context.target, tokens))
        for index, layer in enumerate(self.layers):  # The next context rows overwrite the block's keys and values.
            x, pools[index], _ = layer(x, pools[index], view)
        hidden = self.norm(lax.slice_in_dim(x, self.first_row, self.first_row + depth, axis=1))
        # The drafts are chosen together, so penalties cannot count the earlier ones.
        choice = context.sampler.choose(self.vocabulary.head(context.target), hidden, tokens[:, :0])
        return Proposal(choice.tokens, wanted), pools

    def observe(self, state: list[PagedKVCache], context: Context, verified: Verified) -> list[PagedKVCache]:
        view = verified.view
        rows = self.hidden_norm(self.fc(view.zero_padding(jnp.concatenate(verified.features.taps, axis=-1))))
        return [layer.mixer.remember(rows, pool, view) for layer, pool in zip(self.layers, state, strict=True)]
