"""Runs an MTP head over whole rows of text, at every draft depth, as inference would run it after each token.

The head is the module that inference uses. Only its cache and its kernels are swapped, for differentiable ones.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.drafters.mtp import Step
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import Kernels

Entries = tuple[tuple[jax.Array, jax.Array], ...]  # Keys and values [batch, rows, kv_heads, dim], for each pass.


class Passes(NamedTuple):
    """Replaces a `PagedKVCache`. Its first pass holds the true rows, and each later one a further draft after each."""

    pages: Entries = ()

    def write(self, keys: jax.Array, values: jax.Array, view: AttentionMetadata, kernels: Kernels) -> "Passes":
        return Passes((*self.pages, (keys, values)))

    def table(self, view: AttentionMetadata) -> None:
        return None


def unroll(
    steps: Sequence[Step], embeddings: jax.Array, states: jax.Array, widths: Sequence[int]
) -> Iterator[jax.Array]:
    """For each depth, the outputs [batch, width, hidden] of the rounds that begin at the last `width` rows.

    `states` [batch, rows, hidden] are the target's, and `embeddings` [batch, rows + depths, hidden] are those of the
    tokens at the same positions and beyond. Widths must not grow, and each stored step must run all rows.
    """
    batch, rows, _ = states.shape
    cache: list[Any] = []
    for depth, width in enumerate(widths):
        step, first = steps[min(depth, len(steps) - 1)], rows - width
        if depth < len(steps):
            cache = [Passes()] * len(step.layers)
        starts = jnp.full(batch, first + max(depth + 1 - len(steps), 0))
        view = AttentionMetadata(starts, starts, starts, starts)  # Only the positions are read.
        states, cache = step(embeddings[:, first + depth + 1 : rows + depth + 1], states[:, -width:], cache, view)
        yield states


def _attention(
    queries: jax.Array, passes: Entries, *pages: Any, scale: float, window: int | None, **rest: Any
) -> jax.Array:
    """A query sees the true rows up to its round's, within the window there, and its own round's drafts."""
    (keys, values), *drafts = passes
    (batch, width, _, dim), (rows, kv_heads) = queries.shape, keys.shape[1:3]
    grouped = scale * queries.reshape(batch, width, kv_heads, -1, dim)
    distances = jnp.arange(rows - width, rows)[:, None, None] - jnp.arange(rows)
    visible = (distances >= 0) & (distances < (window or rows))
    true_scores = jnp.where(visible, jnp.einsum("bwhgd,bkhd->bhwgk", grouped, keys), -jnp.inf)
    own_scores = [(grouped * own[:, -width:, :, None]).sum(-1, keepdims=True).swapaxes(1, 2) for own, _ in drafts]
    top = lax.stop_gradient(jnp.max(jnp.stack([true_scores.max(-1, keepdims=True), *own_scores]), axis=0))
    weights = jnp.exp(true_scores - top)
    blend, total = jnp.einsum("bhwgk,bkhd->bhwgd", weights, values), weights.sum(-1, keepdims=True)
    for score, (_, own) in zip(own_scores, drafts, strict=True):
        blend += jnp.exp(score - top) * own[:, -width:, :, None].swapaxes(1, 2)
        total += jnp.exp(score - top)
    return (blend / total).swapaxes(1, 2).reshape(queries.shape)


def _expert_matmul(x: jax.Array, stack: Any, experts: jax.Array, outputs: int) -> jax.Array:
    order, known = jnp.argsort(experts), jnp.maximum(experts, 0)
    products = lax.ragged_dot(x[order], stack.mT, jnp.bincount(known, length=len(stack)))[jnp.argsort(order)]
    return jnp.where(experts[:, None] >= 0, products, 0)


def _matmul(x: jax.Array, weight: Any, outputs: int) -> jax.Array:
    return x @ weight.T  # At the default precision, which lets a GPU use its tensor cores.


TRAINING = Compute(
    Kernels(matmul=_matmul, expert_matmul=_expert_matmul, paged_attention=_attention), jnp.dtype("float32")
)
