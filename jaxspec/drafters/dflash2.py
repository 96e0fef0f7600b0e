"""DFlash 2: a DFlash block with short convolutions along it, and a selector that chooses its drafts in turn.

The selector rescores each position's few likeliest tokens, given the token that it has chosen before them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import UNSHARDED
from jaxspec.drafters.base import Context, Proposal
from jaxspec.drafters.dflash import DFlash, DFlashConfig
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers import candidates
from jaxspec.layers.block import Block, Mixer
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import Norm
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute, abstract_weight


@dataclasses.dataclass(frozen=True)
class DFlash2Config:
    kernel_size: int
    group_size: int  # This many channels share the part of a convolution's kernel that depends on its input.
    rank: int
    top_k: int  # The selector chooses among this many tokens.


class DynamicKernels(nnx.Module):
    """Computes the kernels of the two convolutions around a sublayer, one for its input and one for its output."""

    def __init__(self, hidden: int, config: DFlash2Config, compute: Compute):
        self.kernel_size, self.group_size = config.kernel_size, config.group_size
        self.base_kernel = nnx.Param(abstract_weight(2, config.kernel_size, hidden))
        self.kernel_projection = Linear(hidden, 2 * config.kernel_size * hidden // config.group_size, compute)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns both kernels, each float32 [batch, width, kernel_size, hidden], for x [batch, width, hidden]."""
        by_group = self.kernel_projection(x).reshape(*x.shape[:2], 2, self.kernel_size, -1)
        kernels = self.base_kernel[...] + jnp.repeat(by_group, self.group_size, axis=-1)
        return kernels[:, :, 0], kernels[:, :, 1]


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves x [batch, width, hidden] causally. Tap i reads i positions back, and zeros before the block."""
    width, taps = kernel.shape[1:3]
    shifted = (jnp.pad(x, ((0, 0), (tap, 0), (0, 0)))[:, :width] for tap in range(taps))
    return functools.reduce(jnp.add, (kernel[:, :, tap] * one for tap, one in enumerate(shifted))).astype(x.dtype)


class ConvolvedBlock(Block):
    """A `Block` that convolves each sublayer's input and output. The context's keys and values are not convolved."""

    def __init__(self, hidden: int, norm: Norm, mixer: Mixer, mlp: Callable, config: DFlash2Config, compute: Compute):
        super().__init__(hidden, norm, mixer, mlp)
        self.attention_conv, self.mlp_conv = (DynamicKernels(hidden, config, compute) for _ in range(2))

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata) -> tuple[jax.Array, Any, Any]:
        before, after = self.attention_conv(inputs := self.input_layernorm(x))
        mixed, cache, pending = self.mixer(convolve(inputs, before), cache, view)
        x += convolve(mixed, after)
        before, after = self.mlp_conv(inputs := self.post_attention_layernorm(x))
        return x + convolve(self.mlp(convolve(inputs, before)), after), cache, pending


class CandidateHead:
    """A `Head` for the tokens ids [batch, 1, top_k]. The `hidden` that it takes is their scores, of the same shape."""

    shards, trimmed_size = UNSHARDED, 0

    def __init__(self, ids: jax.Array):
        self.ids = ids

    def local_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        return candidates.dense_logits(self.ids, hidden, vocab_size)

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return candidates.noisy_argmax(self.ids, hidden, vocab_size, temperatures, keys)


class DFlash2(DFlash):
    """Reads the LM head once for all drafts, and only `top_k` + 1 rows of the codebooks for each."""

    def __init__(self, backbone: DFlashConfig, config: DFlash2Config, vocabulary: Vocabulary, compute: Compute):
        block = functools.partial(ConvolvedBlock, config=config, compute=compute)
        super().__init__(backbone, vocabulary, compute, block)
        # These small tables are replicated, so that choosing a draft needs no collective.
        table = backbone.layers.vocab_size, config.rank, dataclasses.replace(compute, shards=UNSHARDED)
        self.predecessor_codebook, self.successor_codebook = VocabEmbedding(*table), VocabEmbedding(*table)
        self.hidden_projection, self.top_k = Linear(backbone.layers.hidden_size, config.rank, compute), config.top_k

    def choose(self, context: Context, block: jax.Array, depth: int) -> Proposal:
        hidden, head = self.draft_rows(block, depth), self.vocabulary.head(context.target)
        ids, logits = candidates.largest(
            self.local_logits(context, hidden), self.top_k, head.shards, head.compute.kernels
        )
        # This [batch, depth, top_k, rank] is the part of each score that does not depend on the previous token.
        factors = self.successor_codebook.embed(ids).astype(jnp.float32) * self.hidden_projection(hidden)[:, :, None]

        def predict(index: jax.Array, previous: jax.Array, _: None) -> tuple[CandidateHead, jax.Array, None]:
            pair_scores = (factors[:, index] * self.predecessor_codebook.embed(previous[:, None])).sum(axis=2)
            return CandidateHead(ids[:, index, None]), logits[:, index] + pair_scores, None

        return Proposal(self.choose_in_turn(context, depth, predict), context.wanted(depth))
