"""The sampler, which chooses tokens by the same rule for the target and for its drafters.

It applies the user's processor, the bias, masks and penalties, filters, adds Gumbel noise scaled by the temperature,
and takes the argmax. The noise depends only on the request, the position and the token, so a position gets the same
token in whichever step it is sampled.
"""

import copy
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.distributed.sharding import Shards
from jaxspec.layers import candidates
from jaxspec.layers.trimmed_head import RECENT_TOKENS, TrimmedHead
from jaxspec.layers.vocab_embedding import Head, VocabEmbedding
from jaxspec.numerics import noise
from jaxspec.ops.kernels import Kernels
from jaxspec.sampling import bad_words, logits_processor
from jaxspec.sampling.filters import apply_filters
from jaxspec.sampling.sequences import Sequences
from jaxspec.sampling_params import SamplerMode


class SamplerOutput(NamedTuple):
    tokens: jax.Array  # [batch, width]
    failed: jax.Array  # bool [batch, width]: the logits held a NaN, or left no token to choose
    # The next three are None if the LM head was fused with the argmax, which stores no logits.
    logits: jax.Array | None = None  # [batch, width, vocab]: this shard's logits, before bias, penalties and filters
    confidence: jax.Array | None = None  # [batch, width]: the sigmoid of the best score minus the second best
    processed: jax.Array | None = None  # [batch, width, vocab]: `logits` after the bias, penalties and filters


class Logprobs(NamedTuple):
    chosen: jax.Array  # [...]
    top_ids: jax.Array  # [..., top]
    top_values: jax.Array  # [..., top]

    @classmethod
    def of(
        cls, logits: jax.Array, tokens: jax.Array, top: int, head: VocabEmbedding, temperatures: jax.Array | None = None
    ) -> "Logprobs":
        """Computes logprobs from each shard's logits. Shards exchange only normalisers and their top tokens.

        The logits are divided by temperatures [batch], if given. As in vLLM, those of a greedy row are left alone.
        """
        shards = head.shards
        shifted = logits - shards.max(logits.max(axis=-1, keepdims=True))
        if temperatures is not None:
            shifted /= _per_row(jnp.where(temperatures > 0, temperatures, 1))
        logprobs = shifted - jnp.log(shards.sum(jnp.exp(shifted).sum(axis=-1, keepdims=True)))
        chosen = shards.max(jnp.take_along_axis(logprobs, tokens[..., None], axis=-1)[..., 0])
        return cls(chosen, *candidates.largest(logprobs, top, shards, head.compute.kernels))


class Sampler:
    """Chooses tokens for one batch in one step. The mode must cover the options of every row."""

    def __init__(
        self,
        rows: Sequences,
        mode: SamplerMode,
        kernels: Kernels,
        masks: jax.Array | None = None,
        processor: logits_processor.LogitsProcessor | None = None,
    ):
        """`masks` is uint8 [batch, depth + 1, vocab / 8]: the tokens that a grammar allows after each draft."""
        self.rows, self.mode, self._kernels, self._masks, self._processor = rows, mode, kernels, masks, processor
        self._stores_logits = mode > SamplerMode.FUSED or processor is not None
        self.vocab_size = rows.logit_bias.shape[1]

    def with_confidence(self) -> Self:
        """Returns a copy of this sampler whose outputs always have a `confidence`."""
        other = copy.copy(self)
        other._stores_logits = True
        return other

    def trim(self, head: Head) -> Head:
        """Returns the head as this batch uses it: a drafter's may score only the lowest ids."""
        if not head.trimmed_size:
            return head
        rows = self.rows
        is_real = ~rows.finished[:, None] & (jnp.arange(RECENT_TOKENS) < rows.length[:, None])
        return TrimmedHead(head, rows.read(jnp.maximum(rows.length - RECENT_TOKENS, 0), RECENT_TOKENS), is_real)

    def choose(self, head: Head, hidden: jax.Array, drafts: jax.Array, first: jax.Array | int = 0) -> SamplerOutput:
        """Applies the LM head to hidden [batch, width, hidden], and samples a token at each position.

        Entry i gives the token that follows the row's tokens and the first `first + i` of drafts [batch, depth]. That
        position selects the noise, and those drafts count towards the penalties.
        """
        rows, head = self.rows, self.trim(head)
        drafts_seen = first + jnp.arange(hidden.shape[1])
        positions = rows.length[:, None] + drafts_seen
        temperatures, keys = rows.temperature[:, None], noise.position_keys(rows.key, positions)
        if not self._stores_logits:
            tokens, scores = head.argmax(hidden, self.vocab_size, temperatures, keys)
            return SamplerOutput(tokens, ~jnp.isfinite(scores))

        logits = head.local_logits(hidden, self.vocab_size)
        processed = logits
        if self._processor:
            history = rows.history(drafts, drafts_seen, jnp.arange(rows.tokens.shape[1]), fill=0)
            arguments = history, positions, rows.prompt_length
            processed = logits_processor.apply(self._processor, logits, *arguments, head.shards)
        if self.mode != SamplerMode.FUSED:
            processed = self._process(processed, drafts, drafts_seen, head.shards)
        own_tokens, own_scores, runners_up = self._kernels.top_two(processed, temperatures, keys)
        tokens, scores = head.shards.best(own_tokens, own_scores)
        margin = scores - head.shards.max(jnp.where(own_tokens == tokens, runners_up, own_scores))
        return SamplerOutput(tokens, ~jnp.isfinite(scores), logits, jax.nn.sigmoid(margin), processed)

    def _process(self, logits: jax.Array, drafts: jax.Array, drafts_seen: jax.Array, shards: Shards) -> jax.Array:
        rows, is_full = self.rows, self.mode == SamplerMode.FULL
        too_early = (rows.length[:, None] + drafts_seen < rows.min_length[:, None])[..., None]
        is_allowed = rows.allowed_token_ids[:, None]
        if self._masks is not None:
            masks = self._masks.at[:, drafts_seen].get(mode="clip")
            in_grammar = jnp.unpackbits(masks, axis=-1, count=self.vocab_size, bitorder="little") > 0
            # A grammar that allows nothing but a stop overrules `min_tokens`.
            too_early &= (in_grammar & ~rows.is_held_back[:, None]).any(axis=-1, keepdims=True)
            is_allowed &= in_grammar
        is_banned = (too_early & rows.is_held_back[:, None]) | ~is_allowed
        processed = logits + rows.logit_bias[:, None] + jnp.where(is_banned, -jnp.inf, 0)
        if is_full:
            penalised = (rows.repetition_penalty != 1) | (rows.presence_penalty != 0) | (rows.frequency_penalty != 0)
            penalise = functools.partial(_penalise, rows=rows, drafts=drafts, drafts_seen=drafts_seen)
            processed = lax.cond((penalised & ~rows.finished).any(), penalise, lambda x: x, processed)
            has_bad_words = (rows.bad_words[:, 0, -1] != bad_words.ANY_TOKEN) & ~rows.finished
            ban = functools.partial(_ban_bad_words, rows=rows, drafts=drafts, drafts_seen=drafts_seen)
            processed = lax.cond(has_bad_words.any(), ban, lambda x: x, processed)
        return apply_filters(processed, rows, shards, self._kernels, small_top_k_only=not is_full)


def _per_row(option: jax.Array) -> jax.Array:
    return option[:, None, None]


def _ban_bad_words(logits: jax.Array, rows: Sequences, drafts: jax.Array, drafts_seen: jax.Array) -> jax.Array:
    positions = _per_row(rows.length) + drafts_seen[:, None] + jnp.arange(1 - bad_words.SHAPE[1], 0)
    latest = rows.history(drafts, drafts_seen, positions, fill=-1)
    return bad_words.ban(logits, rows.bad_words, jnp.where(positions < _per_row(rows.prompt_length), -1, latest))


def _penalise(logits: jax.Array, rows: Sequences, drafts: jax.Array, drafts_seen: jax.Array) -> jax.Array:
    """Applies the repetition, frequency and presence penalties.

    Tokens are counted anew in every call, from the row's tokens and the drafts before each position, so a rejected
    draft needs no rollback.
    """
    vocab_size = logits.shape[-1]

    def count(tokens: jax.Array, counted: jax.Array) -> jax.Array:
        """Returns how often [batch, width or 1, vocab] each id occurs in tokens [batch, n].

        Only the tokens at which counted [batch, width or 1, n] is true are counted.
        """
        batch, width, _ = counted.shape
        ids = jnp.where(counted, tokens[:, None], vocab_size)
        where = jnp.arange(batch)[:, None, None], jnp.arange(width)[:, None], ids
        return jnp.zeros((batch, width, vocab_size)).at[where].add(1, mode="drop")

    index = jnp.arange(rows.tokens.shape[1])
    is_prompt, is_real = index < _per_row(rows.prompt_length), index < _per_row(rows.length)
    is_seen = jnp.arange(drafts.shape[1]) < drafts_seen[:, None]
    in_output = count(rows.tokens, is_real & ~is_prompt) + count(drafts, jnp.tile(is_seen, (len(drafts), 1, 1)))
    repetition = jnp.where(count(rows.tokens, is_prompt) + in_output > 0, _per_row(rows.repetition_penalty), 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return logits - _per_row(rows.frequency_penalty) * in_output - _per_row(rows.presence_penalty) * (in_output > 0)
