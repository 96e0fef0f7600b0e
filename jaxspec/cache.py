"""The paged KV cache on the device: its sizes, one forward pass's view of it, and writes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

PAGE_SIZE = 16
NULL_PAGE = 0  # Fills the unused part of every page table and belongs to no request, so stray writes are harmless.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes of all device state. One page id names the same positions in every layer of target and drafter."""

    pages: int  # Usable pages, with ids from 1.
    slots: int  # Requests that can run at once.
    max_context: int

    @property
    def table_width(self) -> int:
        return pages_for(self.max_context)

    def pages_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """Of one layer's keys and values."""
        return self.pages + 1, 2, kv_heads, PAGE_SIZE, head_dim


class View(NamedTuple):
    """Where the tokens [batch, width] of one forward pass belong."""

    slots: jax.Array  # [batch]: the index of each row's per-request state; out of range for a padding row
    page_table: jax.Array  # [batch, table_width]
    starts: jax.Array  # [batch]: the position of each row's first token
    counts: jax.Array  # [batch]: how many of its tokens are real; the rest are padding

    def positions(self, width: int) -> jax.Array:
        return self.starts[:, None] + jnp.arange(width)

    def is_real(self, width: int) -> jax.Array:
        return jnp.arange(width) < self.counts[:, None]


def write(pages: jax.Array, keys: jax.Array, values: jax.Array, view: View) -> jax.Array:
    """Stores the real tokens' keys and values, each [batch, width, kv_heads, dim]."""
    # A masked value still meets its zero weight, and 0 * NaN would reach earlier tokens of the same pass.
    # A masked key is dropped, so the fault moves there and harms only the queries that really see it.
    finite = jnp.isfinite(values)
    entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)

    _, width, kv_heads, dim = keys.shape
    columns, offsets = jnp.divmod(view.positions(width), PAGE_SIZE)
    page_ids = jnp.take_along_axis(view.page_table, columns, axis=1, mode="fill", fill_value=NULL_PAGE)
    page_ids = jnp.where(view.is_real(width), page_ids, len(pages))
    # XLA scatters in place only along leading axes, so the pool is addressed as rows of one head each.
    rows = (page_ids[..., None] * 2 * kv_heads + jnp.arange(2 * kv_heads)) * PAGE_SIZE + offsets[..., None]
    return pages.reshape(-1, dim).at[rows.ravel()].set(entries.reshape(-1, dim), mode="drop").reshape(pages.shape)
