"""The running requests as the device sees them: tokens and options, all as arrays, so no value ever recompiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Sequences(NamedTuple):
    """Every field leads with a row axis: one row per slot in the stored state, one per batch row within a step."""

    tokens: jax.Array  # [rows, max_context]: the prompt, then the output
    length: jax.Array  # [rows]: real tokens. While decoding, the last is the one the target has not processed.
    finished: jax.Array  # bool [rows]
    prompt_length: jax.Array  # [rows]
    reused: jax.Array  # [rows]: leading positions whose pages an earlier request wrote. They must not be written.
    min_length: jax.Array  # [rows]: `is_held_back` tokens are banned before this position
    max_length: jax.Array  # [rows]
    key: jax.Array  # uint32 [rows, 2]
    temperature: jax.Array  # [rows]
    top_k: jax.Array  # [rows]: 0 for all
    top_p: jax.Array  # [rows]
    min_p: jax.Array  # [rows]
    repetition_penalty: jax.Array  # [rows]
    presence_penalty: jax.Array  # [rows]
    frequency_penalty: jax.Array  # [rows]
    wants_logprobs: jax.Array  # bool [rows]
    logit_bias: jax.Array  # [rows, vocab]
    is_stop: jax.Array  # bool [rows, vocab]
    is_held_back: jax.Array  # bool [rows, vocab]

    @classmethod
    def empty(cls, slots: int, max_context: int, vocab_size: int) -> "Sequences":
        def zeros(dtype: type, *shape: int) -> jax.Array:
            return jnp.zeros((slots, *shape), dtype)

        integers = "length", "prompt_length", "reused", "min_length", "max_length", "top_k"
        reals = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
        return cls(
            tokens=zeros(jnp.int32, max_context),
            finished=zeros(bool),
            wants_logprobs=zeros(bool),
            key=zeros(jnp.uint32, 2),
            logit_bias=zeros(jnp.float32, vocab_size),
            is_stop=zeros(bool, vocab_size),
            is_held_back=zeros(bool, vocab_size),
            **{name: zeros(jnp.int32) for name in integers},
            **{name: zeros(jnp.float32) for name in reals},
        )

    def gather(self, slots: jax.Array) -> "Sequences":
        """The rows of one batch. A padding row's slot is out of range, and it reads as finished."""
        rows = jax.tree.map(lambda field: field.at[slots].get(mode="clip"), self)
        return rows._replace(finished=rows.finished | (slots >= len(self.length)))

    def append(self, slots: jax.Array, tokens: jax.Array, counts: jax.Array, finished: jax.Array) -> "Sequences":
        """Adds the first counts [batch] of tokens [batch, width]."""
        offsets = jnp.arange(tokens.shape[1])
        positions = jnp.where(offsets < counts[:, None], self.length[slots, None] + offsets, self.tokens.shape[1])
        return self._replace(
            tokens=self.tokens.at[slots[:, None], positions].set(tokens, mode="drop"),
            length=self.length.at[slots].add(counts, mode="drop"),
            finished=self.finished.at[slots].set(finished, mode="drop"),
        )

    def read(self, starts: jax.Array, width: int) -> jax.Array:
        """[rows, width] tokens, from each row's start."""
        return jnp.take_along_axis(self.tokens, starts[:, None] + jnp.arange(width), axis=1, mode="clip")

    @property
    def room(self) -> jax.Array:
        """[rows]: how many more tokens each may get."""
        return jnp.where(self.finished, 0, self.max_length - self.length)
