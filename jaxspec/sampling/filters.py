"""Min-p, top-k and top-p, without sorting the vocabulary.

A token's gap is the best logit minus its own. Each filter becomes a limit on the gap, so tied tokens are kept or
dropped together. With a small top-k, the limits are found among the few largest logits. Any other top-k or top-p needs
a search over the whole vocabulary.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.distributed.sharding import Shards
from jaxspec.ops.kernels import Kernels
from jaxspec.sampling.sequences import Sequences
from jaxspec.sampling_params import SMALL_TOP_K


def apply_filters(
    logits: jax.Array, rows: Sequences, shards: Shards, kernels: Kernels, *, small_top_k_only: bool
) -> jax.Array:
    """Sets the logits [batch, width, vocab] of the tokens that a filter drops to -inf. A NaN stays a NaN.

    `small_top_k_only` promises that no row needs the search, which leaves a GPU's program without conditionals.
    """

    def filtered(logits: jax.Array) -> jax.Array:
        return _filter(logits, rows, shards, kernels, small_top_k_only)

    if kernels.unroll_loops:  # A GPU avoids the conditional, which costs it more than the filters do.
        return filtered(logits)
    has_filter = (rows.top_k > 0) | (rows.top_p < 1) | (rows.min_p > 0)
    return lax.cond((has_filter & ~rows.finished).any(), filtered, lambda x: x, logits)


def _filter(logits: jax.Array, rows: Sequences, shards: Shards, kernels: Kernels, small_top_k_only: bool) -> jax.Array:
    # Without the barrier, XLA may compute a logit twice with different rounding, and so filter out the best token.
    logits = lax.optimization_barrier(logits)
    temperature, top_k, top_p, min_p, is_running = (
        option[:, None, None] for option in (rows.temperature, rows.top_k, rows.top_p, rows.min_p, ~rows.finished)
    )
    best = shards.max(logits.max(-1, keepdims=True))

    def gaps_of(values: jax.Array) -> jax.Array:
        return jnp.abs(best - values)

    def relative_probs(gaps: jax.Array) -> jax.Array:
        """Returns each token's probability divided by that of the best token."""
        return jnp.exp(-gaps / jnp.where(temperature > 0, temperature, 1))

    def is_dropped(gaps: jax.Array, limit: jax.Array) -> jax.Array:
        return (gaps > limit) | (relative_probs(gaps) < min_p)

    def kept_probs(gaps: jax.Array, limit: jax.Array) -> jax.Array:
        return jnp.where(is_dropped(gaps, limit), 0, relative_probs(gaps))

    def top_p_mass(limit: jax.Array) -> jax.Array:
        # This sums over the vocabulary even for a small top-k, since any number of tokens may tie at its limit.
        return top_p * shards.sum(kept_probs(gaps_of(logits), limit).sum(-1, keepdims=True))

    def limit_among_largest() -> jax.Array:
        largest, _ = kernels.top_k(logits.reshape(best.size, -1), min(SMALL_TOP_K, logits.shape[-1]))
        gaps = gaps_of(jnp.concatenate(list(shards.gather(largest)), axis=1).reshape(*logits.shape[:2], -1))
        limit = _smallest_gap(gaps, jnp.ones_like(gaps), top_k)
        narrowed = _smallest_gap(gaps, kept_probs(gaps, limit), top_p_mass(limit))
        return jnp.where(top_p < 1, jnp.minimum(narrowed, limit), limit)

    def search_top_k() -> jax.Array:
        return _search_gap(gaps_of(logits), None, top_k, shards, kernels.unroll_loops)

    def search_top_p() -> jax.Array:
        gaps = gaps_of(logits)
        return _search_gap(gaps, kept_probs(gaps, limit), top_p_mass(limit), shards, kernels.unroll_loops)

    def narrow(limit: jax.Array, applies: jax.Array, find: Callable[[], jax.Array]) -> jax.Array:
        # A conditional costs a GPU more than the small top-k does. For a CPU it is the other way round.
        always_runs = small_top_k_only and kernels.unroll_loops
        found = find() if always_runs else lax.cond((applies & is_running).any(), find, lambda: limit)
        return jnp.where(applies, jnp.fmin(found, limit), limit)

    # A row's own options choose its method, so its tokens do not depend on the other rows.
    is_small = (top_k > 0) & (top_k <= SMALL_TOP_K)
    limit = narrow(jnp.full_like(best, jnp.inf), is_small, limit_among_largest)
    if not small_top_k_only:
        limit = narrow(limit, top_k > SMALL_TOP_K, search_top_k)
        limit = narrow(limit, (top_p < 1) & ~is_small, search_top_p)
    return jnp.where(is_dropped(gaps_of(logits), limit), -jnp.inf, logits)


def _smallest_gap(gaps: jax.Array, masses: jax.Array, needed: jax.Array) -> jax.Array:
    """Returns the smallest of gaps [..., n] such that the masses up to that gap add up to `needed` [..., 1].

    It compares every pair of gaps, so n must be small.
    """
    mass_before = jnp.where(gaps[..., None, :] < gaps[..., :, None], masses[..., None, :], 0).sum(-1)
    return jnp.where(mass_before < needed, gaps, 0).max(-1, keepdims=True)


def _search_gap(
    gaps: jax.Array, masses: jax.Array | None, needed: jax.Array, shards: Shards, unroll: bool
) -> jax.Array:
    """Computes `_smallest_gap` for gaps [..., vocab], or NaN if the total mass is less than `needed`.

    If `masses` is None, every token has a mass of 1. Non-negative floats sort in the same order as their bit patterns,
    so the gap is found from its highest bit to its lowest. A CPU is bound by arithmetic, and decides one bit in each
    pass. A GPU is bound by kernel launches and memory, and decides four.
    """
    bits_per_pass = 4 if unroll else 1
    bits, passes = lax.bitcast_convert_type(gaps, jnp.uint32), -(-31 // bits_per_pass)
    digits = range(1, 2**bits_per_pass)

    def next_digit(index: jax.Array, limit: jax.Array) -> jax.Array:
        shift = (bits_per_pass * (passes - 1 - index)).astype(jnp.uint32)
        parts = [jnp.where(bits < limit | (digit << shift), 1.0 if masses is None else masses, 0) for digit in digits]
        # One reduction with several results reads the vocabulary once.
        sums = lax.reduce(parts, [0.0] * len(parts), functools.partial(jax.tree.map, operator.add), [gaps.ndim - 1])
        falls_short = shards.sum(jnp.stack(sums, axis=-1)) < needed
        return limit | (falls_short.sum(-1, keepdims=True, dtype=jnp.uint32) << shift)

    limit = lax.fori_loop(0, passes, next_digit, jnp.zeros_like(bits[..., :1]), unroll=unroll)
    return lax.bitcast_convert_type(limit, jnp.float32)
