"""NeMo's transformer encoder over stacked log-mel frames, with rotary positions that restart in each window."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.audio.layers import Dense, FeedForward, LayerNorm, blend, contract, each_head
from jaxspec.audio.stages import Stages
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.ops import rows


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    inputs: int  # The log-mel values of one position.
    width: int
    inner: int
    layers: int
    heads: int
    qk_norm: bool
    rotary: Rotary


def gelu(x: jax.Array) -> jax.Array:
    """`jax.nn.gelu` takes the slower erfc for its exact form."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


class Attention(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute):
        self.config, self.dtype, width = config, compute.dtype, config.width
        self.w_qkv, self.out_proj = Dense(width, 3 * width, compute, bias=False), Dense(width, width, compute)
        self.q_norm = LayerNorm(width // config.heads) if config.qk_norm else None
        self.k_norm = LayerNorm(width // config.heads) if config.qk_norm else None

    def __call__(self, x: jax.Array, live: jax.Array, visible: jax.Array) -> jax.Array:
        queries, keys, values = jnp.unstack(self.w_qkv(x, live).reshape(len(x), 3, self.config.heads, -1), axis=1)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        # A constant table: XLA would compute the sines anew for every head.
        frequencies = np.array(self.config.rotary.frequencies, np.float32)
        angles = np.arange(len(x), dtype=np.float32)[:, None, None] * frequencies
        rotate = functools.partial(rows.rotate, cos=jnp.asarray(np.cos(angles)), sin=jnp.asarray(np.sin(angles)))

        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            return blend(contract("qd,kd->qk", queries, keys, self.dtype), values, visible, self.dtype)

        return self.out_proj(each_head(attend, rotate(queries) * keys.shape[-1] ** -0.5, rotate(keys), values), live)


class TransformerBlock(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute):
        self.norm1, self.attn = LayerNorm(config.width), Attention(config, compute)
        self.norm2, self.ffn = LayerNorm(config.width), FeedForward(config.width, config.inner, gelu, compute)

    def __call__(self, x: jax.Array, live: jax.Array, visible: jax.Array) -> jax.Array:
        x += self.attn(self.norm1(x), live, visible)
        return x + self.ffn(self.norm2(x), live)


class FrameEmbedding(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute, with_silence: bool):
        self.proj, self.norm = Dense(config.inputs, config.width, compute, bias=False), LayerNorm(config.width)
        self.silence = nnx.Param(abstract_weight(config.width)) if with_silence else None

    def __call__(self, stacked: jax.Array, silent: jax.Array | None = None) -> jax.Array:
        """[rows, inputs] to [rows, width]. The `silent` [rows] get the learned embedding of silence."""
        x = self.proj(stacked)
        if self.silence is not None and silent is not None:
            x = jnp.where(silent[:, None], self.silence[...], x)
        return self.norm(x)


class Transformer(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute, *, with_silence: bool = False):
        self.embedding = FrameEmbedding(config, compute, with_silence)
        self.layers = nnx.List([TransformerBlock(config, compute) for _ in range(config.layers)])
        self.final_norm = LayerNorm(config.width)

    def encode(self, embedded: jax.Array, live: np.ndarray, visible: np.ndarray, run: Stages) -> jax.Array:
        """[rows, width] to the same. The `live` [rows] are computed, and attend to the `visible` [rows]."""
        x, masks = embedded, jax.device_put((live, visible))
        for layer in self.layers:
            x = run(layer, x, *masks)
        return run(self.final_norm, x)
