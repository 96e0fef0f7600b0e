"""Layers that are one weight matrix: projections, embeddings and LM heads."""

from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.layers.weights import Compute, Matrix, TokenIds, unfilled
from jaxspec.ops.argmax import vocabulary_logits


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, compute: Compute, *, bias: bool = False):
        self.outputs, self.kernels = outputs, compute.kernels
        self.weight = Matrix(unfilled(outputs, inputs))
        self.bias = nnx.Param(unfilled(outputs)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.kernels.matmul(x.reshape(-1, x.shape[-1]), self.weight[...], self.outputs)
        if self.bias is not None:
            y += self.bias[...]
        return y.reshape(*x.shape[:-1], self.outputs).astype(x.dtype)


class Head(Protocol):
    """Scores the target's vocabulary."""

    def logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        """[..., hidden] to float32 [..., vocab_size], with -inf for the tokens that it leaves out."""

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`noisy_argmax` of `logits`, without storing them."""


class TokenTable(nnx.Module):
    """One vector per token: an embedding, a `Head` or both.

    A head that is `reduced_from` a larger vocabulary has `token_ids` [size], the target's id for each of its rows.
    """

    def __init__(
        self, size: int, hidden: int, compute: Compute, *, soft_cap: float | None = None, reduced_from: int = 0
    ):
        self.size, self.compute, self.soft_cap = size, compute, soft_cap
        self.weight = Matrix(unfilled(size, hidden))
        self.token_ids = TokenIds.unfilled(size, reduced_from) if reduced_from else None

    def embed(self, tokens: jax.Array) -> jax.Array:
        """[...] to [..., hidden]. A draft may meet an id from its target's padding, for which any row will do."""
        rows = self.compute.kernels.take_rows(self.weight[...], jnp.clip(tokens, 0, self.size - 1))
        return rows.astype(self.compute.dtype)

    def logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        rows, outputs = hidden.reshape(-1, hidden.shape[-1]), self._width(vocab_size, self.size)
        products = self.compute.kernels.matmul(rows, self.weight[...], outputs)
        logits = vocabulary_logits(products, vocab_size, self.soft_cap, self._token_ids())
        return logits.reshape(*hidden.shape[:-1], vocab_size)

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        shape = hidden.shape[:-1]
        ids, scores = self.compute.kernels.local_argmax(
            hidden.reshape(-1, hidden.shape[-1]),
            self.weight[...],
            jnp.broadcast_to(temperatures, shape).ravel(),
            keys.reshape(-1, 2),
            vocab_size=self._width(vocab_size, vocab_size),
            soft_cap=self.soft_cap,
            token_ids=self._token_ids(),
        )
        return ids.reshape(shape), scores.reshape(shape)

    def _token_ids(self) -> jax.Array | None:
        return None if self.token_ids is None else self.token_ids[...]

    def _width(self, vocab_size: int, if_reduced: int) -> int:
        return min(self.size, vocab_size) if self.token_ids is None else if_reduced
