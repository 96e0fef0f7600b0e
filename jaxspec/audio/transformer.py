"""NeMo's transformer encoder over stacked log-mel frames, with rotary positions that restart in each window."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.audio.layers import Dense, FeedForward, LayerNorm, contract, map_heads, softmax_attention
from jaxspec.audio.stages import Stages
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.ops import rows


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    inputs: int  # This is the number of log-mel values in one position.
    width: int
    inner: int
    layers: int
    heads: int
    qk_norm: bool
    rotary: Rotary


def gelu(x: jax.Array) -> jax.Array:
    """Computes the exact GELU with erf. `jax.nn.gelu` uses erfc, which is slower."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


class Attention(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute):
        self.config, self.dtype, width = config, compute.dtype, config.width
        self.w_qkv, self.out_proj = Dense(width, 3 * width, compute, bias=False), Dense(width, width, compute)
        self.q_norm = LayerNorm(width // config.heads) if config.qk_norm else None
        self.k_norm = LayerNorm(width // config.heads) if config.qk_norm else None

    def __call__(self, x: jax.Array, valid: jax.Array, visible: jax.Array) -> jax.Array:
        queries, keys, values = jnp.unstack(self.w_qkv(x, valid).reshape(len(x), 3, self.config.heads, -1), axis=1)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        # Compute the rotary table in NumPy, because XLA would recompute the sines for every head.
        frequencies = np.array(self.config.rotary.frequencies, np.float32)
        angles = np.arange(len(x), dtype=np.float32)[:, None, None] * frequencies
        rotate = functools.partial(rows.rotate, cos=jnp.asarray(np.cos(angles)), sin=jnp.asarray(np.sin(angles)))

        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            return softmax_attention(contract("qd,kd->qk", queries, keys, self.dtype), values, visible, self.dtype)

        return self.out_proj(map_heads(attend, rotate(queries) * keys.shape[-1] ** -0.5, rotate(keys), values), valid)


class TransformerBlock(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute):
        self.norm1, self.attn = LayerNorm(config.width), Attention(config, compute)
        self.norm2, self.ffn = LayerNorm(config.width), FeedForward(config.width, config.inner, gelu, compute)

    def __call__(self, x: jax.Array, valid: jax.Array, visible: jax.Array) -> jax.Array:
        x += self.attn(self.norm1(x), valid, visible)
        return x + self.ffn(self.norm2(x), valid)


class FrameEmbedding(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute, with_silence: bool):
        self.proj, self.norm = Dense(config.inputs, config.width, compute, bias=False), LayerNorm(config.width)
        self.silence = nnx.Param(abstract_weight(config.width)) if with_silence else None

    def __call__(self, stacked: jax.Array, silent: jax.Array | None = None) -> jax.Array:
        """Maps [rows, inputs] to [rows, width]. Rows marked in `silent` get the learned embedding of silence."""
        x = self.proj(stacked)
        if self.silence is not None and silent is not None:
            x = jnp.where(silent[:, None], self.silence[...], x)
        return self.norm(x)


class Transformer(nnx.Module):
    def __init__(self, config: TransformerConfig, compute: Compute, *, with_silence: bool = False):
        self.embedding = FrameEmbedding(config, compute, with_silence)
        self.layers = nnx.List([TransformerBlock(config, compute) for _ in range(config.layers)])
        self.final_norm = LayerNorm(config.width)

    def encode(self, embedded: jax.Array, valid: np.ndarray, visible: np.ndarray, run: Stages) -> jax.Array:
        """Encodes [rows, width]. The rows marked in `valid` are computed, and attend to those marked in `visible`."""
        x, masks = embedded, jax.device_put((valid, visible))
        for layer in self.layers:
            x = run(layer, x, *masks)
        return run(self.final_norm, x)
