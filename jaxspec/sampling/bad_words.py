"""Bans the token that would complete one of a request's `bad_words`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import OptionError, brief
from jaxspec.inputs.text import Tokenizer
from jaxspec.sampling_params import MAX_BAD_WORDS

# Each word has two spellings, with and without a leading space. A short one is padded on the left with ANY_TOKEN.
SHAPE, ANY_TOKEN = (2 * MAX_BAD_WORDS, 16), -1


def tokenize(words: Sequence[str], tokenizer: Tokenizer | None) -> tuple[tuple[int, ...], ...]:
    if words and tokenizer is None:
        raise OptionError("bad_words need a tokenizer, and this model has none. Use logit_bias.")
    spellings = []
    for word in words:
        for text in (word.lstrip(" ") or word, f" {word.lstrip(' ')}"):
            assert tokenizer is not None
            if not 1 <= len(tokens := tokenizer.encode(text, add_special_tokens=False)) <= SHAPE[1]:
                raise OptionError(f"Each of bad_words must have from 1 to {SHAPE[1]} tokens, unlike {brief(text)}.")
            spellings.append(tuple(tokens))
    return tuple(spellings)


def as_array(spellings: Sequence[Sequence[int]]) -> np.ndarray:
    array = np.full(SHAPE, ANY_TOKEN, np.int32)
    for row, tokens in zip(array, spellings, strict=False):
        row[-len(tokens) :] = tokens
    return array


def ban(logits: jax.Array, spellings: jax.Array, latest: jax.Array) -> jax.Array:
    """Returns the logits [batch, width, vocab] with -inf for each token that would complete a spelling.

    `spellings` has each row's `as_array`. `latest` [batch, width, 15] has the output's tokens before each position, and
    is negative where the output is shorter.
    """
    (batch, width, vocab_size), starts, ends = logits.shape, spellings[:, None, :, :-1], spellings[:, None, :, -1]
    completes = ((starts == latest[:, :, None]) | (starts == ANY_TOKEN)).all(axis=3) & (ends != ANY_TOKEN)
    where = jnp.arange(batch)[:, None, None], jnp.arange(width)[:, None], jnp.where(completes, ends, vocab_size)
    return logits.at[where].add(-jnp.inf, mode="drop")
