"""Loads a short vector, such as one attention head, straight from global memory into registers."""

import math

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.pallas_kernels.mosaic.backend import Ref

SHORTEST_VECTOR = 32  # Every length must be a multiple of this.


def load_vector(ref: Ref) -> jax.Array:
    """The default layout needs an element for each of 128 threads. Here every warp holds the vector, two to a lane."""
    tile = math.gcd(ref.shape[0], 64)
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((tile,), (2,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-2,) if tile == 64 else (plgpu.Replicated(2), -2),
        vector_dim=-1,
    )
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]
