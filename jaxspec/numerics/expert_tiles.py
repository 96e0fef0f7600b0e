"""Groups rows by expert into tiles of a static height, for the expert matmul in both XLA and Pallas."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class ExpertTiles(NamedTuple):
    rows: jax.Array  # [tiles, height]: the rows of each tile, padded with row 0
    experts: jax.Array  # [tiles]: the expert of each tile
    used: jax.Array  # []: how many tiles hold rows; they come first
    positions: jax.Array  # [rows]: tile * height + the row's index in the tile; out of range for a row with no expert

    @classmethod
    def plan(cls, experts: jax.Array, expert_count: int, height: int) -> "ExpertTiles":
        """Assigns rows to tiles. `experts` [rows] gives each row's expert, or -1 for a row that has none."""
        rows = len(experts)
        max_tiles = min(rows, rows // height + expert_count)
        one_hot = (experts[:, None] == jnp.arange(expert_count)).astype(jnp.int32)  # [rows, experts]
        tile_counts = -(-one_hot.sum(axis=0) // height)
        ends = jnp.cumsum(tile_counts)
        positions = (one_hot * ((ends - tile_counts) * height + jnp.cumsum(one_hot, axis=0) - 1)).sum(axis=1)
        positions = jnp.where(experts >= 0, positions, max_tiles * height)
        tile_rows = jnp.zeros(max_tiles * height, jnp.int32).at[positions].set(jnp.arange(rows), mode="drop")
        tile_experts = (jnp.arange(max_tiles)[:, None] >= ends[:-1]).sum(axis=1)
        return cls(tile_rows.reshape(max_tiles, height), tile_experts, ends[-1], positions)

    def ungroup(self, results: jax.Array) -> jax.Array:
        """Puts results [tiles, height, outputs] back in row order, as [rows, outputs]. A row with no expert is zero."""
        return results.reshape(-1, results.shape[-1]).at[self.positions].get(mode="fill", fill_value=0)
