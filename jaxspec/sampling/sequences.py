"""The running requests as the device sees them: tokens and options, all as arrays, so no value ever recompiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxspec.sampling_params import SamplingParams, sampler_arrays


class Sequences(NamedTuple):
    """Every array has a leading row axis, with a row for each slot in the state, or for each request in a batch."""

    tokens: jax.Array  # [rows, max_context]: the prompt, then the output
    length: jax.Array  # [rows]: real tokens. While decoding, the last is the one the target has not processed.
    finished: jax.Array  # bool [rows]
    prompt_length: jax.Array  # [rows]
    reused: jax.Array  # [rows]: leading positions from the prefix cache, whose pages must not be written
    max_length: jax.Array  # [rows]
    key: jax.Array  # uint32 [rows, 2]
    wants_logprobs: jax.Array  # bool [rows]
    is_stop: jax.Array  # bool [rows, vocab]
    is_held_back: jax.Array  # bool [rows, vocab]: the stop tokens and EOS, which are banned before `min_length`
    options: dict[str, jax.Array]  # Each [rows] or [rows, vocab]: the `SamplingParams` that the sampler reads

    def __getattr__(self, name: str) -> jax.Array:
        """Lets an option be read like a field, as in `rows.temperature`."""
        if name not in self.options:
            raise AttributeError(name)
        return self.options[name]

    @classmethod
    def empty(cls, slots: int, max_context: int, vocab_size: int) -> "Sequences":
        def zeros(dtype: jax.typing.DTypeLike, *shape: int) -> jax.Array:
            return jnp.zeros((slots, *shape), dtype)

        options = sampler_arrays(SamplingParams(), vocab_size)
        return cls(
            tokens=zeros(jnp.int32, max_context),
            length=zeros(jnp.int32),
            finished=zeros(bool),
            prompt_length=zeros(jnp.int32),
            reused=zeros(jnp.int32),
            max_length=zeros(jnp.int32),
            key=zeros(jnp.uint32, 2),
            wants_logprobs=zeros(bool),
            is_stop=zeros(bool, vocab_size),
            is_held_back=zeros(bool, vocab_size),
            options={name: zeros(one.dtype, *one.shape) for name, one in options.items()},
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
    def min_length(self) -> jax.Array:
        """[rows]: the length that each row must reach before it may stop."""
        return self.prompt_length + jnp.minimum(self.min_tokens, self.max_length - self.prompt_length)

    @property
    def room(self) -> jax.Array:
        """[rows]: how many more tokens each may get."""
        return jnp.where(self.finished, 0, self.max_length - self.length)
