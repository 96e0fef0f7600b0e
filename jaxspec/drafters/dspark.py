"""DSpark: a DFlash block whose drafts are chosen in turn, each with a low-rank bias from the token before it."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import UNSHARDED
from jaxspec.drafters.base import Context, Drafter, Proposal
from jaxspec.drafters.dflash import DFlash, DFlashConfig
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.linear import Linear
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute, replace

# With depth="auto", a draft whose chance of being kept is below this is not verified. It is lower than a draft model's
# limit, because a cut saves only the target's work on one token.
LEAST_CONFIDENCE = 0.2


@dataclasses.dataclass(frozen=True)
class DSparkConfig:
    rank: int  # With a rank of 0 there is no Markov head, and the drafts are DFlash's.
    kind: Literal["vanilla", "gated", "rnn"]
    has_confidence: bool
    confidence_with_markov: bool  # If true, the confidence head also reads the previous token's Markov embedding.


class MarkovHead(nnx.Module):
    """Biases a draft's logits by `markov_w2` times a vector that it derives from the previous token."""

    def __init__(self, config: DSparkConfig, layers: Any, lm_head: VocabEmbedding | None, compute: Compute):
        """`lm_head` is the drafter's own, if it has one. `markov_w2` has the same rows, and is sharded like them."""
        rank, hidden, size = config.rank, layers.hidden_size, layers.vocab_size
        self.rank = rank
        # This small table is replicated, so that looking up a draft needs no collective.
        self.markov_w1 = VocabEmbedding(size, rank, dataclasses.replace(compute, shards=UNSHARDED))
        if lm_head is None or lm_head.token_ids is None:
            self.markov_w2 = VocabEmbedding(size, rank, compute)
        else:
            self.markov_w2 = VocabEmbedding(lm_head.size, rank, compute, reduced_from=size)
        self.gate_proj = Linear(hidden + rank, rank, compute, bias=True) if config.kind == "gated" else None
        self.joint_proj = Linear(2 * rank + hidden, 3 * rank, compute, bias=True) if config.kind == "rnn" else None

    def __call__(self, previous: jax.Array, hidden: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Takes tokens [batch], and their rows of the block. Returns the vector and the RNN's state, [batch, rank]."""
        embedded = self.markov_w1.embed(previous)
        if self.gate_proj is not None:
            return embedded * jax.nn.sigmoid(self.gate_proj(jnp.concatenate([hidden, embedded], axis=1))), state
        if self.joint_proj is not None:
            gate, update, output = jnp.split(self.joint_proj(jnp.concatenate([state, embedded, hidden], axis=1)), 3, 1)
            kept = jax.nn.sigmoid(gate)
            return jnp.tanh(output), kept * state + (1 - kept) * jnp.tanh(update)
        return embedded, state


class BiasedHead:
    """A `Head` that adds `bias` of the Markov head's vector to stored logits [batch, 1, vocab].

    It has the `trimmed_size` of the LM head, so the bias is computed only for the ids that have logits.
    """

    def __init__(self, logits: jax.Array, bias: VocabEmbedding, trimmed_size: int):
        self.logits, self.bias, self.shards, self.trimmed_size = logits, bias, bias.shards, trimmed_size

    def local_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        return self.logits[..., :vocab_size] + self.bias.local_logits(hidden, vocab_size)

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        ids, scores, _ = self.bias.compute.kernels.top_two(self.local_logits(hidden, vocab_size), temperatures, keys)
        return self.shards.best(ids, scores)


class DSpark(DFlash):
    """Reads the LM head once for all drafts, and only the Markov head once for each."""

    def __init__(self, backbone: DFlashConfig, config: DSparkConfig, vocabulary: Vocabulary, compute: Compute):
        super().__init__(backbone, vocabulary, compute)
        self.markov_head = MarkovHead(config, backbone.layers, vocabulary.lm_head, compute) if config.rank else None
        inputs = backbone.layers.hidden_size + config.rank * config.confidence_with_markov
        self.confidence_head = Linear(inputs, 1, compute, bias=True) if config.has_confidence else None
        self.confidence_with_markov, self.least_confidence = config.confidence_with_markov, 0.0

    def for_auto_depth(self, *, padding_is_free: bool) -> Drafter:
        return replace(self, least_confidence=LEAST_CONFIDENCE) if padding_is_free else self

    def choose(self, context: Context, block: jax.Array, depth: int) -> Proposal:
        if self.markov_head is None:
            tokens, counts = super().choose(context, block, depth)
        else:
            tokens, counts = self._choose_with_bias(self.markov_head, context, block, depth), context.wanted(depth)
        if self.confidence_head is not None and self.least_confidence:
            hidden = self.draft_rows(block, depth)
            if self.markov_head is not None and self.confidence_with_markov:
                previous = jnp.concatenate([self.anchor(context), tokens[:, :-1]], axis=1)
                hidden = jnp.concatenate([hidden, self.markov_head.markov_w1.embed(previous)], axis=2)
            # The head gives the chance that a draft is accepted if all earlier ones are.
            chances = jax.nn.sigmoid(self.confidence_head(hidden)[..., 0].astype(jnp.float32)).cumprod(axis=1)
            # The first draft is always verified, because the choice of depth learns only from rows that have one.
            counts = jnp.minimum(counts, 1 + (chances[:, 1:] >= self.least_confidence).sum(axis=1))
        return Proposal(tokens, counts)

    def _choose_with_bias(self, markov: MarkovHead, context: Context, block: jax.Array, depth: int) -> jax.Array:
        """Returns the drafts [batch, depth]."""
        hidden, anchor = self.draft_rows(block, depth), self.anchor(context)[:, 0]
        logits, trimmed_size = self.local_logits(context, hidden), self.vocabulary.head(context.target).trimmed_size
        state = jnp.zeros((len(block), markov.rank), block.dtype)
        if self.first_draft_offset:  # Training runs the RNN over the anchor's row even where that row drafts nothing.
            _, state = markov(anchor, block[:, 0], state)

        def predict(index: jax.Array, previous: jax.Array, state: jax.Array) -> tuple[BiasedHead, jax.Array, jax.Array]:
            vector, state = markov(previous, hidden[:, index], state)
            return BiasedHead(logits[:, index, None], markov.markov_w2, trimmed_size), vector, state

        return self.choose_in_turn(context, depth, predict, state)
