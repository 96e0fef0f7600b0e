"""Local argmax: the LM head fused with sampling. This reference stores the logits, which the kernels never do."""

import jax
import jax.numpy as jnp

from jaxspec.numerics import noise
from jaxspec.numerics.quantization import Weight
from jaxspec.ops.matmul import matmul


def local_argmax(
    x: jax.Array,
    weight: Weight,
    temperatures: jax.Array,
    keys: jax.Array,
    *,
    vocab_size: int,
    soft_cap: float | None = None,
    token_ids: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's chosen token and its score, which are `noisy_argmax` of `vocabulary_logits`.

    Args:
        x: [rows, hidden].
        weight: [outputs, hidden], the LM head.
        temperatures: [rows], 0 for greedy.
        keys: uint32 [rows, 2], from `noise.position_keys`.
        vocab_size: Ids from this one on are padding and are never chosen. Without `token_ids`, it is at most `outputs`.
        soft_cap: If given, each logit becomes soft_cap * tanh(logit / soft_cap).
        token_ids: [outputs], the distinct token id of each output, for a head with a reduced vocabulary.
    """
    products = matmul(x, weight, vocab_size if token_ids is None else len(token_ids))
    return noisy_argmax(vocabulary_logits(products, vocab_size, soft_cap, token_ids), temperatures, keys)


def vocabulary_logits(
    products: jax.Array, vocab_size: int, soft_cap: float | None, token_ids: jax.Array | None
) -> jax.Array:
    """Turns a head's outputs [rows, outputs] into logits [rows, vocab_size], with -inf for the tokens it lacks."""
    if soft_cap:
        products = soft_cap * jnp.tanh(products / soft_cap)
    if token_ids is None:
        return jnp.pad(products, ((0, 0), (0, vocab_size - products.shape[1])), constant_values=-jnp.inf)
    return jnp.full((len(products), vocab_size), -jnp.inf).at[:, token_ids].set(products, mode="drop")


def noisy_argmax(logits: jax.Array, temperatures: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples softmax(logits / T) exactly, as the argmax of logits + T * Gumbel noise. T = 0 is greedy.

    Takes logits [..., vocab], temperatures [...] and keys [..., 2]. The lowest id wins a tie. A row with a NaN, or
    with nothing above -inf, gives id 0 and a score that is not finite.
    """
    ids = jnp.argmax(_add_noise(logits, temperatures, keys), axis=-1).astype(jnp.int32)
    best = jnp.take_along_axis(logits, ids[..., None], -1)[..., 0]
    best += temperatures * noise.gumbel(keys[..., 0], keys[..., 1], ids)
    return jnp.where(best > -jnp.inf, ids, 0), best


def top_two(logits: jax.Array, temperatures: jax.Array, keys: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the results of `noisy_argmax`, and the second-best score. That is undefined if the best is not finite."""
    ids, scores = noisy_argmax(logits, temperatures, keys)
    is_other = jnp.arange(logits.shape[-1]) != ids[..., None]
    return ids, scores, jnp.where(is_other, _add_noise(logits, temperatures, keys), -jnp.inf).max(axis=-1)


def _add_noise(logits: jax.Array, temperatures: jax.Array, keys: jax.Array) -> jax.Array:
    return logits + temperatures[..., None] * noise.gumbel(keys[..., :1], keys[..., 1:], jnp.arange(logits.shape[-1]))
