"""The paged KV cache on the device: each layer's pages, and where a forward pass reads and writes them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.config import NULL_PAGE, PAGE_SIZE, CacheConfig, pages_for
from jaxspec.ops.kernels import Kernels


class AttentionMetadata(NamedTuple):
    """Where the tokens [batch, width] of one forward pass belong."""

    slots: jax.Array  # [batch]: the index of each row's per-request state; out of range for a padding row
    page_table: jax.Array  # [batch, table_width]
    starts: jax.Array  # [batch]: the position of each row's first token
    counts: jax.Array  # [batch]: how many of its tokens are real; the rest are padding
    anchors: jax.Array | None = None  # [batch]: positions past which a sliding window stops moving

    def positions(self, width: int) -> jax.Array:
        return self.starts[:, None] + jnp.arange(width)

    def is_real(self, width: int) -> jax.Array:
        return jnp.arange(width) < self.counts[:, None]

    def zero_padding(self, x: jax.Array) -> jax.Array:
        """Of [batch, width, size]. Zeros stay zeros through the layers, and the CPU kernels and experts skip them."""
        return jnp.where(self.is_real(x.shape[1])[..., None], x, 0)

    def newest(self, x: jax.Array) -> jax.Array:
        """[batch, width, size] to [batch, 1, size]: each row's last real entry."""
        return jnp.take_along_axis(x, jnp.maximum(self.counts - 1, 0)[:, None, None], axis=1)


def holds_history_in_slots(part: Any) -> bool:
    """Whether a part of a cache keeps a request's past outside its pages. Such a part has `copy_slot`."""
    return getattr(part, "holds_history_in_slots", False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedKVCache:
    """One layer's keys and values: the null page, the pages that page tables name, then each slot's own pages.

    A slot's own pages are a ring, which takes every position that has no shared page. A sliding layer has only the
    ring, so it holds its window and no more.
    """

    pages: jax.Array  # [1 + shared + slots * per_slot, 2, kv_heads, PAGE_SIZE, dim], as `Kernels.write_pages` fills it
    shared: int = dataclasses.field(metadata={"static": True})
    per_slot: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, cache_config: CacheConfig, allocate: Callable[[int], jax.Array], window: int | None, overhang: int
    ) -> "PagedKVCache":
        """`allocate` takes a page count. A pass may write `overhang` positions for which its request has no pages."""
        shared, per_slot = cache_config.pages, pages_for(overhang) + 1 if overhang else 0
        # The slack keeps a pass from overwriting keys that it still reads, or that a rollback brings back into view.
        if (
            window
            and (ring := pages_for(window + max(cache_config.longest_write, overhang))) < cache_config.table_width
        ):
            shared, per_slot = 0, ring
        return cls(allocate(1 + shared + cache_config.slots * per_slot), shared, per_slot)

    @property
    def holds_history_in_slots(self) -> bool:
        return not self.shared

    def copy_slot(self, source: jax.Array, destination: jax.Array) -> "PagedKVCache":
        ring = lax.dynamic_slice_in_dim(self.pages, 1 + source * self.per_slot, self.per_slot)
        pages = lax.dynamic_update_slice_in_dim(self.pages, ring, 1 + destination * self.per_slot, axis=0)
        return dataclasses.replace(self, pages=pages)

    def table(self, view: AttentionMetadata) -> jax.Array:
        """[batch, columns]: the page of every PAGE_SIZE positions."""
        if not self.per_slot:
            return view.page_table
        named = jnp.pad(view.page_table, ((0, 0), (0, self.per_slot)), constant_values=NULL_PAGE)
        own = 1 + self.shared + view.slots[:, None] * self.per_slot + jnp.arange(named.shape[1]) % self.per_slot
        return jnp.where(named == NULL_PAGE, own, named) if self.shared else own

    def write(self, keys: jax.Array, values: jax.Array, view: AttentionMetadata, kernels: Kernels) -> "PagedKVCache":
        """Stores the real tokens' keys and values, each [batch, width, kv_heads, dim]."""
        width = keys.shape[1]
        columns, offsets = jnp.divmod(view.positions(width), PAGE_SIZE)
        page_ids = jnp.take_along_axis(self.table(view), columns, axis=1, mode="fill", fill_value=NULL_PAGE)
        page_ids = jnp.where(view.is_real(width), page_ids, len(self.pages))
        return dataclasses.replace(self, pages=kernels.write_pages(self.pages, keys, values, page_ids, offsets))
