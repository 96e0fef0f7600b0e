"""Runs an MTP head over whole rows of text at every draft depth, as if a round of drafts started at each position.

The head is the same module that inference uses. Only its KV cache and its kernels are replaced, by differentiable ones.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.drafters.mtp import Step
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import Kernels
from jaxspec.ops.norm_rope_write import norm_rope_write

# Each forward pass adds its keys and values [batch, positions, kv_heads, dim].
Entries = tuple[tuple[jax.Array, jax.Array], ...]


class UnrolledCache(NamedTuple):
    """A differentiable replacement for `PagedKVCache`, with one entry for each forward pass.

    The first entry holds the keys and values of the text itself. Each later one holds one more draft of every round.
    """

    pages: Entries = ()

    def places(self, view: AttentionMetadata, width: int) -> tuple[()]:
        return ()

    def with_pages(self, pages: Entries) -> "UnrolledCache":
        return UnrolledCache(pages)

    def table(self, view: AttentionMetadata) -> None:
        return None


def unroll(
    steps: Sequence[Step], embeddings: jax.Array, states: jax.Array, widths: Sequence[int]
) -> Iterator[jax.Array]:
    """Yields, for each depth, the outputs [batch, width, hidden] of the rounds that start at the last `width` rows.

    A row is a position of the text. `states` [batch, rows, hidden] are the target's hidden states, and `embeddings`
    [batch, rows + depths, hidden] cover the same positions and those that follow. The widths must not increase, and the
    first `len(steps)` of them must equal `rows`.
    """
    batch, rows, _ = states.shape
    cache: list[Any] = []
    for depth, width in enumerate(widths):
        step, first = steps[min(depth, len(steps) - 1)], rows - width
        if depth < len(steps):
            cache = [UnrolledCache()] * len(step.layers)
        starts = jnp.full(batch, first + max(depth + 1 - len(steps), 0))
        view = AttentionMetadata(starts, starts, starts, starts)  # Only the positions are read.
        states, cache = step(embeddings[:, first + depth + 1 : rows + depth + 1], states[:, -width:], cache, view)
        yield states


def _attention(
    queries: jax.Array,
    passes: Entries,
    *pages: Any,
    scale: float,
    window: int | None = None,
    value_dim: int | None = None,
    **rest: Any,
) -> jax.Array:
    """Attends to the text up to the start of the query's round, and to that round's drafts so far.

    The sliding window ends at the start of the round, as it does at inference.
    """
    (keys, values), *drafts = ((keys, values[..., :value_dim]) for keys, values in passes)
    (batch, width, _, dim), (rows, kv_heads) = queries.shape, keys.shape[1:3]
    grouped = scale * queries.reshape(batch, width, kv_heads, -1, dim)
    distances = jnp.arange(rows - width, rows)[:, None, None] - jnp.arange(rows)
    visible = (distances >= 0) & (distances < (window or rows))
    text_scores = jnp.where(visible, jnp.einsum("bwhgd,bkhd->bhwgk", grouped, keys), -jnp.inf)
    draft_scores = [(grouped * key[:, -width:, :, None]).sum(-1, keepdims=True).swapaxes(1, 2) for key, _ in drafts]
    max_score = lax.stop_gradient(jnp.max(jnp.stack([text_scores.max(-1, keepdims=True), *draft_scores]), axis=0))
    weights = jnp.exp(text_scores - max_score)
    weighted_sum, total = jnp.einsum("bhwgk,bkhd->bhwgd", weights, values), weights.sum(-1, keepdims=True)
    for score, (_, value) in zip(draft_scores, drafts, strict=True):
        weighted_sum += jnp.exp(score - max_score) * value[:, -width:, :, None].swapaxes(1, 2)
        total += jnp.exp(score - max_score)
    return (weighted_sum / total).swapaxes(1, 2).reshape(*queries.shape[:3], -1)


def _append_pass(passes: Entries, keys: jax.Array, values: jax.Array) -> Entries:
    return (*passes, (keys, values))


def _expert_matmul(x: jax.Array, stack: Any, experts: jax.Array, outputs: int) -> jax.Array:
    order, valid_experts = jnp.argsort(experts), jnp.maximum(experts, 0)
    products = lax.ragged_dot(x[order], stack.mT, jnp.bincount(valid_experts, length=len(stack)))[jnp.argsort(order)]
    return jnp.where(experts[:, None] >= 0, products, 0)


def _matmul(x: jax.Array, weight: Any, outputs: int) -> jax.Array:
    return x @ weight.T  # The default precision lets a GPU use its tensor cores.


TRAINING = Compute(
    Kernels(
        matmul=_matmul,
        expert_matmul=_expert_matmul,
        paged_attention=_attention,
        write_latents=lambda passes, latents: _append_pass(passes, latents, latents),
        norm_rope_write=functools.partial(norm_rope_write, write_pages=_append_pass),
    ),
    jnp.dtype("float32"),
)
