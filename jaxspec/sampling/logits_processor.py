"""Runs the user's own function on the logits of each position."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxspec.distributed.sharding import Shards
from jaxspec.errors import OptionError, brief
from jaxspec.sampling_params import LARGE

# This takes logits [vocab], token ids [context] that are 0 from `length` on, that length, and the prompt's.
LogitsProcessor = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def check(processor: LogitsProcessor, vocab_size: int, max_context: int) -> None:
    """Traces the function once, so that a fault shows before anything compiles."""
    integers = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(max_context,), (), ()]]
    try:
        result = jax.eval_shape(processor, jax.ShapeDtypeStruct((vocab_size,), jnp.float32), *integers)
    except Exception as error:  # The user's code can raise anything.
        raise OptionError(
            f"logits_processor must be a JAX function of (logits, token_ids, length, prompt_length): {error}"
        ) from error
    if getattr(result, "shape", None) != (vocab_size,):
        raise OptionError(f"logits_processor must return logits of shape [{vocab_size}], not {brief(result)}.")


def apply(
    processor: LogitsProcessor,
    logits: jax.Array,
    token_ids: jax.Array,
    lengths: jax.Array,
    prompt_lengths: jax.Array,
    shards: Shards,
) -> jax.Array:
    """Takes this shard's logits [batch, width, vocab], token_ids [batch, width, context] and lengths [batch, width].

    The function gets the whole vocabulary's logits, and each shard keeps the results for its own tokens.
    """
    at_each_position = jax.vmap(jax.vmap(processor, (0, 0, 0, None)))
    processed = at_each_position(shards.max(logits), token_ids, lengths, prompt_lengths).astype(jnp.float32)
    return jnp.where(jnp.isneginf(logits), -jnp.inf, jnp.minimum(processed, LARGE))  # +inf forces a token.
