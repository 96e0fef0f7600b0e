"""Layers that are one weight matrix: projections, embeddings and LM heads."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.layers.weights import Compute, Matrix, unfilled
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


class TokenTable(nnx.Module):
    """One vector per token: an embedding, an LM head or both.

    A reduced head has `token_ids` [size], the target's id for each of its rows.
    """

    def __init__(self, size: int, hidden: int, compute: Compute, *, soft_cap: float | None = None):
        self.size, self.compute, self.soft_cap = size, compute, soft_cap
        self.weight = Matrix(unfilled(size, hidden))
        self.token_ids: jax.Array | None = nnx.data(None)

    def embed(self, tokens: jax.Array) -> jax.Array:
        """[...] to [..., hidden]. A draft may meet an id from its target's padding, for which any row will do."""
        rows = self.compute.kernels.take_rows(self.weight[...], jnp.clip(tokens, 0, self.size - 1))
        return rows.astype(self.compute.dtype)

    def logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        """[..., hidden] to float32 [..., vocab_size], over the target's vocabulary."""
        rows = hidden.reshape(-1, hidden.shape[-1])
        products = self.compute.kernels.matmul(rows, self.weight[...], self._width(vocab_size, self.size))
        logits = vocabulary_logits(products, vocab_size, self.soft_cap, self.token_ids)
        return logits.reshape(*hidden.shape[:-1], vocab_size)

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`noisy_argmax` of `logits`, without storing them."""
        shape = hidden.shape[:-1]
        ids, scores = self.compute.kernels.local_argmax(
            hidden.reshape(-1, hidden.shape[-1]),
            self.weight[...],
            jnp.broadcast_to(temperatures, shape).ravel(),
            keys.reshape(-1, 2),
            vocab_size=self._width(vocab_size, vocab_size),
            soft_cap=self.soft_cap,
            token_ids=self.token_ids,
        )
        return ids.reshape(shape), scores.reshape(shape)

    def _width(self, vocab_size: int, if_reduced: int) -> int:
        return min(self.size, vocab_size) if self.token_ids is None else if_reduced
