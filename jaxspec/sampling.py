"""Choosing tokens, by one rule for the target and its drafters.

Apply bias and penalties, filter, add temperature times Gumbel noise, and take the argmax. The noise depends only on
the request, the position and the token, so a choice is the same in whichever step it is made.
"""

import copy
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec import noise
from jaxspec.layers.token_table import Head
from jaxspec.layers.trimmed_head import RECENT_TOKENS, TrimmedHead
from jaxspec.ops.kernels import XLA, Kernels
from jaxspec.sequences import Sequences
from jaxspec.sharding import Shards


class Choice(NamedTuple):
    tokens: jax.Array  # [batch, width]
    failed: jax.Array  # bool [batch, width]: the logits held a NaN, or left no token to choose
    # Only where the logits were stored:
    logits: jax.Array | None = None  # [batch, width, vocab], this shard's own before any edit
    confidence: jax.Array | None = None  # [batch, width]: the sigmoid of the winner's lead over the next score


class Logprobs(NamedTuple):
    chosen: jax.Array  # [...]
    top_ids: jax.Array  # [..., top]
    top_values: jax.Array  # [..., top]

    @classmethod
    def of(cls, logits: jax.Array, tokens: jax.Array, top: int, shards: Shards) -> "Logprobs":
        """From each shard's own logits. The shards exchange only normalisers and their likeliest tokens."""
        shifted = logits - shards.max(logits.max(axis=-1, keepdims=True))
        logprobs = shifted - jnp.log(shards.sum(jnp.exp(shifted).sum(axis=-1, keepdims=True)))
        chosen = shards.max(jnp.take_along_axis(logprobs, tokens[..., None], axis=-1)[..., 0])
        top_values, top_ids = lax.top_k(logprobs.reshape(tokens.size, -1), top)
        if shards.count > 1:
            values, ids = (jnp.concatenate(list(shards.gather(part)), axis=1) for part in (top_values, top_ids))
            top_values, places = lax.top_k(values, top)
            top_ids = jnp.take_along_axis(ids, places, axis=1)
        return cls(chosen, top_ids.reshape(*tokens.shape, top), top_values.reshape(*tokens.shape, top))


class Sampler:
    """The rule for one batch in one step. Without `full_logits`, no row may need more than a temperature."""

    def __init__(self, rows: Sequences, full_logits: bool, kernels: Kernels = XLA):
        self.rows, self.full_logits, self._stores_logits, self._kernels = rows, full_logits, full_logits, kernels
        self.vocab_size = rows.logit_bias.shape[1]

    def with_confidence(self) -> Self:
        other = copy.copy(self)
        other._stores_logits = True
        return other

    def choose(self, head: Head, hidden: jax.Array, drafts: jax.Array, first: jax.Array | int = 0) -> Choice:
        """Entry i of hidden [batch, width, hidden] chooses what follows `first + i` of the drafts [batch, depth]."""
        rows = self.rows
        if head.trimmed_size:
            starts = jnp.maximum(rows.length - RECENT_TOKENS, 0)
            is_real = ~rows.finished[:, None] & (jnp.arange(RECENT_TOKENS) < rows.length[:, None])
            head = TrimmedHead(head, rows.read(starts, RECENT_TOKENS), is_real)
        drafts_seen = first + jnp.arange(hidden.shape[1])
        positions = rows.length[:, None] + drafts_seen
        temperatures, keys = rows.temperature[:, None], noise.position_keys(rows.key, positions)
        if not self._stores_logits:
            tokens, scores = head.argmax(hidden, self.vocab_size, temperatures, keys)
            return Choice(tokens, ~jnp.isfinite(scores))

        logits = head.own_logits(hidden, self.vocab_size)
        edited = _edit(logits, rows, drafts, drafts_seen, head.shards) if self.full_logits else logits
        own_tokens, own_scores, runners_up = self._kernels.top_two(edited, temperatures, keys)
        tokens, scores = head.shards.best(own_tokens, own_scores)
        lead = scores - head.shards.max(jnp.where(own_tokens == tokens, runners_up, own_scores))
        return Choice(tokens, ~jnp.isfinite(scores), logits, jax.nn.sigmoid(lead))


def _edit(logits: jax.Array, rows: Sequences, drafts: jax.Array, drafts_seen: jax.Array, shards: Shards) -> jax.Array:
    too_early = (rows.length[:, None] + drafts_seen < rows.min_length[:, None])[..., None] & rows.is_held_back[:, None]
    edited = logits + rows.logit_bias[:, None] + jnp.where(too_early, -jnp.inf, 0)
    # The costly stages run only if some row asks. They leave the other rows exactly as they are.
    penalised = (rows.repetition_penalty != 1) | (rows.presence_penalty != 0) | (rows.frequency_penalty != 0)
    edited = lax.cond(penalised.any(), lambda x: _penalise(x, rows, drafts, drafts_seen), lambda x: x, edited)
    filtered = (rows.top_k > 0) | (rows.top_p < 1) | (rows.min_p > 0)
    return lax.cond(filtered.any(), lambda x: _filter(x, rows, shards), lambda x: x, edited)


def _per_row(option: jax.Array) -> jax.Array:
    return option[:, None, None]


def _penalise(logits: jax.Array, rows: Sequences, drafts: jax.Array, drafts_seen: jax.Array) -> jax.Array:
    """Counts come afresh from the kept tokens and the drafts before each position, so a rejection leaves no trace."""
    vocab_size = logits.shape[-1]

    def count(tokens: jax.Array, counted: jax.Array) -> jax.Array:
        """Tokens [batch, n] and which to count [batch, width or 1, n], to counts [batch, width or 1, vocab]."""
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


def _filter(logits: jax.Array, rows: Sequences, shards: Shards) -> jax.Array:
    """Min-p, top-k, then top-p. Each is a limit on the gap to the best logit, so tied tokens stay or go together."""
    top_k, top_p = _per_row(rows.top_k), _per_row(rows.top_p)
    gaps = jnp.abs(shards.max(logits.max(-1, keepdims=True)) - logits)
    odds = jnp.exp(-gaps / _per_row(jnp.where(rows.temperature > 0, rows.temperature, 1)))
    dropped = odds < _per_row(rows.min_p)
    dropped |= _beyond(gaps, jnp.ones_like(gaps), top_k, shards, active=top_k > 0)
    odds = jnp.where(dropped, 0, odds)
    dropped |= _beyond(gaps, odds, top_p * shards.sum(odds.sum(-1, keepdims=True)), shards, active=top_p < 1)
    return jnp.where(dropped & ~jnp.isnan(gaps), -jnp.inf, logits)


def _beyond(gaps: jax.Array, masses: jax.Array, needed: jax.Array, shards: Shards, active: jax.Array) -> jax.Array:
    """Marks the tokens past the smallest gap within which the masses add up to `needed`.

    Non-negative floats order like their bits, so the gap is found one bit at a time: 31 sums, and no sort.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.int32)

    def try_bit(index: jax.Array, limit: jax.Array) -> jax.Array:
        raised = limit | (1 << (30 - index))
        within = shards.sum(jnp.where(bits < raised, masses, 0).sum(-1, keepdims=True))
        return jnp.where(within < needed, raised, limit)

    def search() -> jax.Array:
        return active & (bits > lax.fori_loop(0, 31, try_bit, jnp.zeros_like(bits[..., :1])))

    return lax.cond(active.any(), search, lambda: jnp.zeros(gaps.shape, bool))
