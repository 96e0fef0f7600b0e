"""The tokens and sampling options of the running requests. All are arrays, so a new value never causes a recompile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxspec.sampling import bad_words
from jaxspec.sampling_params import SamplingParams, sampler_arrays


class Sequences(NamedTuple):
    """Every array has a leading row axis, with a row for each slot in the state, or for each request in a batch."""

    tokens: jax.Array  # [rows, max_context]: the prompt, then the output
    length: jax.Array  # [rows]: the number of tokens. While decoding, the target has not yet run the last one.
    finished: jax.Array  # bool [rows]
    prompt_length: jax.Array  # [rows]
    reused: jax.Array  # [rows]: leading positions from the prefix cache, whose pages must not be written
    max_length: jax.Array  # [rows]: the limit on `length`
    serial: jax.Array  # [rows]: this numbers the admissions to the slots, from 1
    key: jax.Array  # uint32 [rows, 2]: the key of the request's sampling noise
    wants_logprobs: jax.Array  # bool [rows]
    is_stop: jax.Array  # bool [rows, vocab]
    is_held_back: jax.Array  # bool [rows, vocab]: the stop tokens and EOS, which are banned before `min_length`
    bad_words: jax.Array  # [rows, spellings, tokens], as `bad_words.as_array` makes it
    options: dict[str, jax.Array]  # [rows] or [rows, vocab] each: the `SamplingParams` that the sampler reads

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
            serial=zeros(jnp.int32),
            key=zeros(jnp.uint32, 2),
            wants_logprobs=zeros(bool),
            is_stop=zeros(bool, vocab_size),
            is_held_back=zeros(bool, vocab_size),
            bad_words=zeros(jnp.int32, *bad_words.SHAPE),
            options={name: zeros(one.dtype, *one.shape) for name, one in options.items()},
        )

    def gather(self, slots: jax.Array) -> "Sequences":
        """Returns the rows of one batch. A padding row, whose slot is out of range, is marked as finished."""
        rows = jax.tree.map(lambda field: field.at[slots].get(mode="clip"), self)
        return rows._replace(finished=rows.finished | (slots >= len(self.length)))

    def append(self, slots: jax.Array, tokens: jax.Array, counts: jax.Array, finished: jax.Array) -> "Sequences":
        """Appends the first counts [batch] of tokens [batch, width] to these slots, and sets their `finished` flags."""
        offsets = jnp.arange(tokens.shape[1])
        positions = jnp.where(offsets < counts[:, None], self.length[slots, None] + offsets, self.tokens.shape[1])
        return self._replace(
            tokens=self.tokens.at[slots[:, None], positions].set(tokens, mode="drop"),
            length=self.length.at[slots].add(counts, mode="drop"),
            finished=self.finished.at[slots].set(finished, mode="drop"),
        )

    def read(self, starts: jax.Array, width: int) -> jax.Array:
        """Returns the tokens [rows, width] from the positions starts [rows]. Ignore the entries past a row's length."""
        return jnp.take_along_axis(self.tokens, starts[:, None] + jnp.arange(width), axis=1, mode="clip")

    def history(self, drafts: jax.Array, drafts_seen: jax.Array, positions: jax.Array, fill: int) -> jax.Array:
        """Returns the tokens at positions [rows, width, n], or what broadcasts to that, and `fill` past the end.

        In entry i, a row's tokens are followed by the first drafts_seen[i] of its drafts [rows, depth].
        """
        positions = jnp.broadcast_to(positions, (len(drafts), len(drafts_seen), positions.shape[-1]))
        past_end = positions - self.length[:, None, None]
        kept = jnp.take_along_axis(self.tokens[:, None], positions, axis=2, mode="clip")
        drafted = jnp.take_along_axis(jnp.pad(drafts, ((0, 0), (0, 1)))[:, None], past_end, axis=2, mode="clip")
        return jnp.where(past_end < 0, kept, jnp.where(past_end < drafts_seen[:, None], drafted, fill))

    @property
    def min_length(self) -> jax.Array:
        """Returns the length [rows] that each row must reach before it may stop."""
        return self.prompt_length + jnp.minimum(self.min_tokens, self.max_length - self.prompt_length)

    @property
    def room(self) -> jax.Array:
        """Returns how many more tokens [rows] each row may generate, which is 0 for a finished row."""
        return jnp.where(self.finished, 0, self.max_length - self.length)
