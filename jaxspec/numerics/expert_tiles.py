"""Groups rows by the expert that they chose, in tiles of a static height. XLA and the Pallas kernel share the plan."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class ExpertTiles(NamedTuple):
    rows: jax.Array  # [tiles, height]: the rows of each tile, padded with row 0
    experts: jax.Array  # [tiles]
    used: jax.Array  # []: the leading tiles that hold any row
    places: jax.Array  # [rows]: tile * height + the row's place in it; out of range for a row with no expert

    @classmethod
    def plan(cls, experts: jax.Array, expert_count: int, height: int) -> "ExpertTiles":
        """For experts [rows], where -1 is none."""
        rows = len(experts)
        most = min(rows, rows // height + expert_count)
        chose = (experts[:, None] == jnp.arange(expert_count)).astype(jnp.int32)  # [rows, experts]
        needed = -(-chose.sum(axis=0) // height)
        ends = jnp.cumsum(needed)
        places = (chose * ((ends - needed) * height + jnp.cumsum(chose, axis=0) - 1)).sum(axis=1)
        places = jnp.where(experts >= 0, places, most * height)
        members = jnp.zeros(most * height, jnp.int32).at[places].set(jnp.arange(rows), mode="drop")
        owners = (jnp.arange(most)[:, None] >= ends[:-1]).sum(axis=1)
        return cls(members.reshape(most, height), owners, ends[-1], places)

    def ungroup(self, results: jax.Array) -> jax.Array:
        """[tiles, height, outputs] to [rows, outputs], with zeros for a row with no expert."""
        return results.reshape(-1, results.shape[-1]).at[self.places].get(mode="fill", fill_value=0)
