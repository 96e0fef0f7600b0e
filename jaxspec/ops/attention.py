"""Writes to the paged KV cache, and paged attention with several new tokens per sequence."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.ops.matmul import exact_precision

PAGES_PER_BLOCK = 8


def write_pages(
    pages: jax.Array, keys: jax.Array, values: jax.Array, page_ids: jax.Array, offsets: jax.Array
) -> jax.Array:
    """Stores keys and values [batch, width, kv_heads, dim] at the given pages and offsets, each [batch, width].

    A token whose page id is out of range is dropped. A kernel may use any layout within a page, as long as its own
    attention reads that layout.
    """
    # Store a non-finite value as 0 and its key as NaN. Only queries that attend to this position then get NaN.
    # A NaN value would reach masked queries too, because it is multiplied by their zero weight, and 0 * NaN is NaN.
    finite = jnp.isfinite(values)
    entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
    _, _, kv_heads, page_size, dim = pages.shape
    # XLA scatters in place only along leading axes, so the cache is addressed as rows of one head each.
    rows = (page_ids[..., None] * 2 * kv_heads + jnp.arange(2 * kv_heads)) * page_size + offsets[..., None]
    return pages.reshape(-1, dim).at[rows.ravel()].set(entries.reshape(-1, dim), mode="drop").reshape(pages.shape)


def write_latents(pages: jax.Array, latents: jax.Array, page_ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """Stores the keys [batch, width, 1, dim] of latent attention, as `write_pages` does, for every backend.

    The last number of a key is never part of its value, so a NaN there alone marks a key that is not finite.
    """
    dim = pages.shape[-1]
    marked = jnp.zeros(dim, latents.dtype).at[-1].set(jnp.nan)
    entries = jnp.where(jnp.isfinite(latents).all(axis=-1, keepdims=True), latents, marked).reshape(-1, dim)
    # With the pages reshaped to rows, XLA would copy a head's whole cache to write a single token.
    return pages.at[page_ids.ravel(), 0, 0, offsets.ravel()].set(entries, mode="drop")


def paged_attention(
    queries: jax.Array,
    pages: jax.Array,
    page_table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    anchors: jax.Array | None = None,
    causal: bool = True,
    sinks: jax.Array | None = None,
    value_dim: int | None = None,
) -> jax.Array:
    """Returns the attention output [batch, width, heads, value_dim or dim], with zeros for padding.

    It loops over blocks of keys with an online softmax, so that its cost follows the longest sequence and not the page
    table's width.

    Args:
        queries: [batch, width, heads, dim]. Query i of a sequence is at position start + i.
        pages: [pages, 2, kv_heads, page_size, dim], keys then values, including those of the new tokens. A
            sequence's values must be finite, but anything may be stored past its end.
        page_table: [batch, table_width], each sequence's pages in order.
        starts: [batch], the position of each sequence's first query.
        counts: [batch], how many of its queries are real. The sequence ends at start + count.
        scale: The scores are multiplied by this.
        window: A query at position p sees nothing before p - window + 1.
        anchors: [batch], where each window stops sliding. A later query sees as far back as one at the anchor.
        causal: If false, the new tokens all see one another.
        sinks: float32 [heads], a logit that joins each head's softmax and has no value. It is not scaled.
        value_dim: This selects latent attention, in which a value is the first `value_dim` numbers of its key. The
            pages then hold only keys, as [pages, 1, 1, page_size, dim].
    """
    batch, width, heads, dim = queries.shape
    _, _, kv_heads, page_size, _ = pages.shape
    block_size = PAGES_PER_BLOCK * page_size
    grouped = queries.reshape(batch, width, kv_heads, heads // kv_heads, dim)
    offsets = jnp.arange(width)
    positions = starts[:, None] + offsets  # [batch, width]
    ends = positions + 1 if causal else (starts + counts)[:, None]
    ends = jnp.where(offsets < counts[:, None], jnp.minimum(ends, page_table.shape[1] * page_size), 0)
    measured_from = positions if anchors is None else jnp.minimum(positions, anchors[:, None])
    begins = jnp.maximum(measured_from + 1 - window, 0) if window else jnp.zeros_like(positions)

    def contract(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        precision = exact_precision(pages.dtype)
        return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)

    def add_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        row_max, row_sum, acc = carry
        ids = jnp.take(page_table, block * PAGES_PER_BLOCK + jnp.arange(PAGES_PER_BLOCK), axis=1, mode="clip")
        entries = pages[ids].transpose(2, 0, 3, 1, 4, 5).reshape(-1, batch, kv_heads, block_size, dim)
        keys, values = entries[0], entries[-1, ..., :value_dim]
        key_positions = block * block_size + jnp.arange(block_size)
        values = jnp.where((key_positions < ends.max(1, keepdims=True))[:, None, :, None], values, 0)
        visible = (begins[..., None] <= key_positions) & (key_positions < ends[..., None])  # [batch, width, keys]
        scores = jnp.where(visible[:, None, :, None], contract("bwhgd,bhkd->bhwgk", grouped, keys) * scale, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        block_output = contract("bhwgk,bhkd->bhwgd", weights.astype(values.dtype), values)
        return new_max, rescale * row_sum + weights.sum(-1, keepdims=True), rescale * acc + block_output

    zeros = jnp.zeros((batch, kv_heads, width, heads // kv_heads, 1))
    no_keys = (jnp.finfo(jnp.float32).min, 0) if sinks is None else (sinks.reshape(kv_heads, 1, -1, 1), 1)
    initial = tuple(zeros + part for part in (*no_keys, jnp.zeros(value_dim or dim)))
    first_block = jnp.where(ends > 0, begins, ends.max()).min() // block_size
    _, row_sum, acc = lax.fori_loop(first_block, -(-ends.max() // block_size), add_block, initial)
    attended = acc / jnp.where(row_sum == 0, 1, row_sum)
    return attended.transpose(0, 2, 1, 3, 4).reshape(batch, width, heads, -1).astype(queries.dtype)
