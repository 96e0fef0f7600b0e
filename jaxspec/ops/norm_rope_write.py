"""Everything between the QKV projection and attention, as one operation, so that a GPU can run it in one launch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxspec.ops import attention, rows


class HeadLayout(NamedTuple):
    """Says which heads of a projection are queries, keys and values. The keys may be the values too."""

    queries: range
    keys: range
    values: range

    @classmethod
    def of(cls, heads: int, kv_heads: int, *, gated: bool = False, keys_as_values: bool = False) -> "HeadLayout":
        """Returns the layout of queries, then keys, then values. If `gated`, a gate follows each query."""
        queries = range(0, heads * (1 + gated), 1 + gated)
        keys = range(queries.stop, queries.stop + kv_heads)
        return cls(queries, keys, keys if keys_as_values else range(keys.stop, keys.stop + kv_heads))


def norm_rope_write(
    terms: jax.Array,
    pages: jax.Array,
    places: tuple[jax.Array, jax.Array],
    angles: tuple[jax.Array, jax.Array],
    gains: tuple[jax.Array | None, jax.Array | None] = (None, None),
    *,
    layout: HeadLayout,
    dtype: jnp.dtype,
    epsilon: float = 0,
    normalise_values: bool = False,
    normalise: Callable[..., jax.Array] = rows.normalise,
    rotate: Callable[..., jax.Array] = rows.rotate,
    write_pages: Callable[..., Any] = attention.write_pages,
) -> tuple[jax.Array | None, jax.Array]:
    """Normalises each head, applies RoPE to the queries and the keys, and stores the keys and the values.

    Returns the queries [batch, width, heads, dim], or None if the layout has none, and the updated pages.

    Args:
        terms: [terms, batch, width, all heads, dim]. Their sum is the output of the projection.
        pages: The layer's KV cache.
        places: Each token's page id and its offset in that page, as `write_pages` takes them.
        angles: The cosines and sines, as `rotate` takes them.
        gains: The gains [dim] of the queries' norm and the keys' norm. None means that there is no such norm.
        layout: Where the queries, keys and values are among the heads.
        dtype: Each step's result is rounded to this, the dtype of the activations and the cache.
        epsilon: Every norm adds this to the mean square.
        normalise_values: If true, the values are normalised too, with no gain.
        normalise, rotate, write_pages: The three steps. The CPU kernels put their own in place of these.
    """

    def prepare(heads: jax.Array, gain: jax.Array | None) -> jax.Array:
        return rotate(heads if gain is None else normalise(heads, epsilon, gain), *angles)

    projected = functools.reduce(jnp.add, terms).astype(dtype)
    queries, keys, values = (projected[:, :, heads.start : heads.stop : heads.step] for heads in layout)
    if normalise_values:
        values = normalise(values, epsilon)
    pages = write_pages(pages, prepare(keys, gains[1]), values, *places)
    return prepare(queries, gains[0]) if layout.queries else None, pages
