"""FastConformer's first stage: 3 x 3 convolutions of stride 2 over time and mel bins, depthwise after the first."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.audio.layers import Dense, Kernel
from jaxspec.layers.weights import Compute

TILE_POSITIONS = 8  # The first convolution outputs about 250 kB per position, so 8 fill the CPU cache.


class Subsampling(nnx.Module):
    def __init__(self, bins: int, factor: int, channels: int, width: int, compute: Compute):
        self.factor, self.dtype, halvings = factor, compute.dtype, factor.bit_length() - 1
        self.strided = nnx.List([Kernel(channels, 1, 3, 3) for _ in range(halvings)])
        self.pointwise = nnx.List([Kernel(channels, channels, 1, 1) for _ in range(halvings - 1)])
        self.out = Dense(channels * -(-bins // factor), width, compute)

    def __call__(self, features: jax.Array, frames: jax.Array) -> jax.Array:
        """Maps [rows * factor, bins] to [rows, width]. The input rows after the first `frames` must be zero."""
        rows, tile_frames, left_context = len(features) // self.factor, TILE_POSITIONS * self.factor, self.factor - 1
        features = jnp.pad(features, ((left_context, -len(features) % tile_frames), (0, 0)))

        def tile(first: jax.Array) -> jax.Array:
            return self._convolve(
                lax.dynamic_slice_in_dim(features, first, left_context + tile_frames), first - left_context, frames
            )

        tiles = lax.map(tile, jnp.arange(0, rows * self.factor, tile_frames))  # [tiles, positions, bins, channels]
        flat = tiles.swapaxes(2, 3).reshape(len(tiles) * TILE_POSITIONS, -1)[:rows]
        return self.out(flat, jnp.arange(rows) * self.factor < frames)

    def _convolve(self, features: jax.Array, first: jax.Array, length: jax.Array) -> jax.Array:
        """Convolves one tile, which starts at frame `first` of a clip of `length` frames.

        Each layer's output is set to zero outside the clip, as zero padding requires.
        """
        x = features[..., None]
        for level, kernel in enumerate(self.strided):
            if level == 0:
                x = kernel.mix(jnp.concatenate(_taps(x), axis=-1), self.dtype)
            else:
                x = self.pointwise[level - 1].mix(kernel.per_channel(_taps(x)), self.dtype)
            first, length = (first + 1) // 2, (length + 1) // 2
            times = first + jnp.arange(len(x))
            x = jnp.where(((times >= 0) & (times < length))[:, None, None], jax.nn.relu(x), 0)
        return x


def _taps(x: jax.Array) -> list[jax.Array]:
    """Returns nine strided slices of [2 * times + 1, bins, channels], one for each tap of a 3 x 3 kernel.

    Each slice is [times, ceil(bins / 2), channels].
    """
    times, bins, channels = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    return [lax.slice(x, (t, b, 0), (times - 2 + t, bins + b, channels), (2, 2, 1)) for t in range(3) for b in range(3)]
