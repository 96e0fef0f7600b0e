"""Attention and the expert matmul for whole sequences, with gradients. The references' loops have none."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.numerics.expert_tiles import ExpertTiles
from jaxspec.ops.matmul import exact_precision, matmul

QUERY_BLOCK = 256
SMALLEST_TILE, LARGEST_TILE = 8, 512


def keep_entries(pages: Any, keys: jax.Array, values: jax.Array, *places: Any) -> tuple[jax.Array, jax.Array]:
    """Stands in for `write_pages`. The cache of a whole sequence is just its keys and values."""
    return keys, values


def keep_latents(pages: Any, latents: jax.Array, *places: Any) -> tuple[jax.Array, jax.Array]:
    return latents, latents


def attention(
    queries: jax.Array,
    entries: tuple[jax.Array, jax.Array],
    *paging: Any,
    scale: float,
    window: int | None = None,
    sinks: jax.Array | None = None,
    value_dim: int | None = None,
    **rest: Any,
) -> jax.Array:
    """Returns causal attention for queries [batch, length, heads, dim], and keys and values with fewer heads.

    It runs a block of queries at a time, and the gradient computes a block's scores again, so memory is linear in the
    length.
    """
    (batch, length, heads, dim), keys, values = queries.shape, entries[0], entries[1][..., :value_dim]
    contract = functools.partial(jnp.einsum, precision=exact_precision(keys.dtype), preferred_element_type=jnp.float32)
    size = -(-length // -(-length // QUERY_BLOCK))  # Equal blocks need the least padding.
    group = heads // keys.shape[2]

    @jax.checkpoint
    def attend(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        grouped, positions = block
        distances = positions[:, None, None] - jnp.arange(length)  # [size, 1, length]
        scores = contract("bwhgd,bkhd->bhwgk", grouped, keys) * scale
        scores = jnp.where((distances >= 0) & (distances < (window or length)), scores, -jnp.inf)
        weights = jax.nn.softmax(scores)
        if sinks is not None:  # The keys keep this share of the softmax.
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks.reshape(-1, 1, group, 1))
        return contract("bhwgk,bkhd->bwhgd", weights.astype(values.dtype), values).astype(queries.dtype)

    padded = jnp.pad(queries, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
    blocks = padded.reshape(batch, -1, size, keys.shape[2], group, dim).swapaxes(0, 1)
    positions = jnp.minimum(jnp.arange(padded.shape[1]), length - 1).reshape(-1, size)
    return lax.map(attend, (blocks, positions)).swapaxes(0, 1).reshape(*padded.shape[:3], -1)[:, :length]


def expert_matmul(x: jax.Array, stack: jax.Array, experts: jax.Array, outputs: int) -> jax.Array:
    """Computes `ops.matmul.expert_matmul`. XLA's `ragged_dot` would instead multiply every row by every expert."""
    height = min(max(len(x) // (4 * len(stack)), SMALLEST_TILE), LARGEST_TILE)
    return _multiply(x, stack, ExpertTiles.plan(experts, len(stack), height))[:, :outputs]


def _by_tiles(x: jax.Array, stack: jax.Array, tiles: ExpertTiles, *, transposed: bool = False) -> jax.Array:
    outputs = stack.shape[2 if transposed else 1]

    def multiply(tile: jax.Array, products: jax.Array) -> jax.Array:
        matrix = stack[tiles.experts[tile]]
        return products.at[tile].set(matmul(x[tiles.rows[tile]], matrix.T if transposed else matrix, outputs))

    return tiles.ungroup(lax.fori_loop(0, tiles.used, multiply, jnp.zeros((*tiles.rows.shape, outputs), jnp.float32)))


@jax.custom_vjp
def _multiply(x: jax.Array, stack: jax.Array, tiles: ExpertTiles) -> jax.Array:
    return _by_tiles(x, stack, tiles)


def _multiply_backward(inputs: tuple[jax.Array, jax.Array, ExpertTiles], gradient: jax.Array) -> tuple:
    x, stack, tiles = inputs
    gradient = gradient.astype(x.dtype)
    # The padding of a tile gets zeros, so it adds nothing to its expert's gradient.
    by_tile = jnp.zeros((tiles.rows.size, gradient.shape[1]), x.dtype).at[tiles.positions].set(gradient, mode="drop")
    by_tile = by_tile.reshape(*tiles.rows.shape, -1)

    def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        return total.at[tiles.experts[tile]].add(matmul(by_tile[tile].T, x[tiles.rows[tile]].T, x.shape[1]))

    stack_gradient = lax.fori_loop(0, tiles.used, add_tile, jnp.zeros(stack.shape, jnp.float32))
    return _by_tiles(gradient, stack, tiles, transposed=True).astype(x.dtype), stack_gradient.astype(stack.dtype), None


_multiply.defvjp(lambda *inputs: (_by_tiles(*inputs), inputs), _multiply_backward)
