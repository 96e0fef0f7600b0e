"""The paged KV cache on the device: each layer's pages, and where a forward pass reads and writes them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import NULL_PAGE, PAGE_SIZE, CacheConfig, pages_for


class AttentionMetadata(NamedTuple):
    """Gives the positions, pages and slots of the tokens [batch, width] in one forward pass."""

    slots: jax.Array  # [batch]: the index of each row's per-request state; out of range for a padding row
    page_table: jax.Array  # [batch, table_width]
    starts: jax.Array  # [batch]: the position of each row's first token
    counts: jax.Array  # [batch]: how many of its tokens are real; the rest are padding
    anchors: jax.Array | None = None  # [batch]: positions past which a sliding window stops moving
    # bool [batch], only in a packed prompt chunk: whether a row continues the request of the row before it
    continues: jax.Array | None = None

    def positions(self, width: int) -> jax.Array:
        return self.starts[:, None] + jnp.arange(width)

    def is_real(self, width: int) -> jax.Array:
        return jnp.arange(width) < self.counts[:, None]

    def zero_padding(self, x: jax.Array) -> jax.Array:
        """Zeroes the padding in x [batch, width, size]. Zeros stay zeros, and the CPU kernels and experts skip them."""
        return jnp.where(self.is_real(x.shape[1])[..., None], x, 0)

    def newest(self, x: jax.Array) -> jax.Array:
        """Returns the entry of each row's last real token in x [batch, width, size], as [batch, 1, size]."""
        return jnp.take_along_axis(x, jnp.maximum(self.counts - 1, 0)[:, None, None], axis=1)


def holds_history_in_slots(part: Any) -> bool:
    """Returns whether this part of a cache keeps a request's history in its slot. Such a part has `copy_slot`."""
    return getattr(part, "holds_history_in_slots", False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedKVCache:
    """Holds one layer's keys and values: the null page, the `shared` pages of the pool, then a ring buffer per slot.

    A ring buffer has `per_slot` pages, and stores the positions for which the page table has no page. A sliding-window
    layer uses only ring buffers, so its memory follows the window and not the context length.
    """

    pages: jax.Array  # [1 + shared + slots * per_slot, 2, kv_heads, PAGE_SIZE, dim], as `Kernels.write_pages` fills it
    shared: int = dataclasses.field(metadata={"static": True})
    per_slot: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, cache_config: CacheConfig, allocate: Callable[[int], jax.Array], window: int | None, overhang: int
    ) -> "PagedKVCache":
        """Allocates the cache by calling `allocate` with a page count.

        `overhang` is how many positions a forward pass may write beyond its request's pages, as a DFlash block does.
        """
        shared, per_slot = cache_config.pages, pages_for(overhang) + 1 if overhang else 0
        # The ring is longer than the window, so that a forward pass overwrites no key that it still reads, or that is
        # back inside the window once drafts are rejected.
        if (
            window
            and (ring_pages := pages_for(window + max(cache_config.longest_write, overhang))) < cache_config.table_width
        ):
            shared, per_slot = 0, ring_pages
        return cls(allocate(1 + shared + cache_config.slots * per_slot), shared, per_slot)

    @property
    def holds_history_in_slots(self) -> bool:
        return not self.shared

    def copy_slot(self, source: jax.Array, destination: jax.Array) -> "PagedKVCache":
        ring = lax.dynamic_slice_in_dim(self.pages, 1 + source * self.per_slot, self.per_slot)
        return self.with_pages(lax.dynamic_update_slice_in_dim(self.pages, ring, 1 + destination * self.per_slot, 0))

    def table(self, view: AttentionMetadata) -> jax.Array:
        """Returns this layer's page table [batch, columns], which includes the pages of each row's ring buffer."""
        if not self.per_slot:
            return view.page_table
        pool_table = jnp.pad(view.page_table, ((0, 0), (0, self.per_slot)), constant_values=NULL_PAGE)
        ring_table = (
            1 + self.shared + view.slots[:, None] * self.per_slot + jnp.arange(pool_table.shape[1]) % self.per_slot
        )
        return jnp.where(pool_table == NULL_PAGE, ring_table, pool_table) if self.shared else ring_table

    def places(self, view: AttentionMetadata, width: int) -> tuple[jax.Array, jax.Array]:
        """Returns each token's page id and offset, as [batch, width]. Padding gets an id that is out of range."""
        columns, offsets = jnp.divmod(view.positions(width), PAGE_SIZE)
        page_ids = jnp.take_along_axis(self.table(view), columns, axis=1, mode="fill", fill_value=NULL_PAGE)
        return jnp.where(view.is_real(width), page_ids, len(self.pages)), offsets

    def with_pages(self, pages: jax.Array) -> "PagedKVCache":
        return dataclasses.replace(self, pages=pages)
