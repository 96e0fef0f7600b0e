"""The FastConformer audio tower: subsampling, Conformer blocks, then an optional adapter and projection."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.audio.features import LogMel, LogMelConfig, normalised
from jaxspec.audio.layers import (
    EPSILON,
    Dense,
    FeedForward,
    Kernel,
    LayerNorm,
    contract,
    map_heads,
    sinusoids,
    softmax_attention,
)
from jaxspec.audio.stages import Stages, bucket, padded
from jaxspec.audio.subsampling import Subsampling
from jaxspec.layers.weights import Compute, Constant, abstract_weight

MAX_POSITIONS = 5000  # This is 400 s of audio. One head's attention scores then take about 400 MB.


@dataclasses.dataclass(frozen=True)
class ConformerConfig:
    inputs: int
    subsampling: int  # This many frames make one position. If it is 1, the first stage is a linear layer.
    subsampling_channels: int
    width: int
    inner: int
    layers: int
    heads: int
    kernel: int
    bias: bool
    scales_input: bool


class RelativeAttention(nnx.Module):
    """Transformer-XL attention. Each score sums a term for the key's content and a term for its relative position."""

    def __init__(self, config: ConformerConfig, compute: Compute):
        self.heads, self.dtype, width = config.heads, compute.dtype, config.width
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (
            Dense(width, width, compute, bias=config.bias) for _ in range(4)
        )
        self.linear_pos = Dense(width, width, compute, bias=False)
        self.pos_bias_u, self.pos_bias_v = (
            nnx.Param(abstract_weight(self.heads, width // self.heads)) for _ in range(2)
        )

    def __call__(self, x: jax.Array, valid: jax.Array, distances: jax.Array) -> jax.Array:
        """`distances` [2 * rows, width] encodes the query position minus the key position, from rows to 1 - rows."""
        rows = len(x)
        is_used = jnp.abs(jnp.arange(rows, -rows, -1)) < valid.sum()
        products = [linear(x, valid) for linear in (self.linear_q, self.linear_k, self.linear_v)]
        products.append(self.linear_pos(distances, is_used))
        queries, keys, values, distance_keys = (part.reshape(len(part), self.heads, -1) for part in products)
        biased = [(queries + bias[...]) * keys.shape[-1] ** -0.5 for bias in (self.pos_bias_u, self.pos_bias_v)]

        def attend(
            for_content: jax.Array, for_distance: jax.Array, keys: jax.Array, distances: jax.Array, values: jax.Array
        ) -> jax.Array:
            by_distance = contract("qd,kd->qk", for_distance, distances, self.dtype)
            # This is the relative shift: query q needs the columns from rows - q on. Reshaping to rows that are one
            # element shorter shifts each row by one column more than the row before it.
            by_key = by_distance.ravel()[rows:].reshape(rows, 2 * rows - 1)[:, :rows]
            return softmax_attention(
                contract("qd,kd->qk", for_content, keys, self.dtype) + by_key, values, valid, self.dtype
            )

        return self.linear_out(map_heads(attend, *biased, keys, distance_keys, values), valid)


class BatchNorm(nnx.Module):
    def __init__(self, size: int):
        self.weight, self.bias = nnx.Param(abstract_weight(size)), nnx.Param(abstract_weight(size))
        self.running_mean, self.running_var = Constant(abstract_weight(size)), Constant(abstract_weight(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        gain = self.weight[...] * lax.rsqrt(self.running_var[...] + EPSILON)
        return (x - self.running_mean[...]) * gain + self.bias[...]


class Convolution(nnx.Module):
    def __init__(self, config: ConformerConfig, compute: Compute):
        self.taps, self.dtype, width = config.kernel, compute.dtype, config.width
        self.pointwise_conv1 = Kernel(2 * width, width, 1, bias=config.bias)
        self.depthwise_conv = Kernel(width, 1, config.kernel, bias=config.bias)
        self.batch_norm = BatchNorm(width)
        self.pointwise_conv2 = Kernel(width, width, 1, bias=config.bias)

    def __call__(self, x: jax.Array, valid: jax.Array) -> jax.Array:
        gated = jnp.where(valid[:, None], jax.nn.glu(self.pointwise_conv1.mix(x, self.dtype)), 0)
        gated = jnp.pad(gated, ((self.taps // 2, self.taps // 2), (0, 0)))
        convolved = self.depthwise_conv.per_channel([gated[tap : tap + len(x)] for tap in range(self.taps)])
        return self.pointwise_conv2.mix(jax.nn.silu(self.batch_norm(convolved)), self.dtype)


class ConformerBlock(nnx.Module):
    def __init__(self, config: ConformerConfig, compute: Compute):
        self.feed_forward1, self.feed_forward2 = (
            FeedForward(config.width, config.inner, jax.nn.silu, compute, config.bias) for _ in range(2)
        )
        self.self_attn, self.conv = RelativeAttention(config, compute), Convolution(config, compute)
        self.norm_feed_forward1, self.norm_self_att, self.norm_conv, self.norm_feed_forward2, self.norm_out = (
            LayerNorm(config.width) for _ in range(5)
        )

    def __call__(self, x: jax.Array, valid: jax.Array, distances: jax.Array) -> jax.Array:
        x += 0.5 * self.feed_forward1(self.norm_feed_forward1(x), valid)
        x += self.self_attn(self.norm_self_att(x), valid, distances)
        x += self.conv(self.norm_conv(x), valid)
        return self.norm_out(x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x), valid))


class ConformerInput(nnx.Module):
    def __init__(self, config: ConformerConfig, compute: Compute):
        self.scale = math.sqrt(config.width) if config.scales_input else 1.0
        self.pre_encode = (
            Subsampling(config.inputs, config.subsampling, config.subsampling_channels, config.width, compute)
            if config.subsampling > 1
            else Dense(config.inputs, config.width, compute)
        )

    def __call__(self, x: jax.Array, count: jax.Array) -> jax.Array:
        """Maps x to [positions, width]. The rows of x after the first `count` are padding."""
        count_or_mask = count if isinstance(self.pre_encode, Subsampling) else jnp.arange(len(x)) < count
        return self.scale * self.pre_encode(x, count_or_mask)


class Conformer(nnx.Module):
    def __init__(self, config: ConformerConfig, compute: Compute):
        self.config, self.input = config, ConformerInput(config, compute)
        self.layers = nnx.List([ConformerBlock(config, compute) for _ in range(config.layers)])

    def encode(self, inputs: np.ndarray | jax.Array, count: int, run: Stages) -> jax.Array:
        """Maps [rows * subsampling, inputs] to [rows, width]. The input rows after the first `count` are padding."""
        x = run(self.input, inputs, np.int32(count))
        valid = jax.device_put(np.arange(len(x)) * self.config.subsampling < count)
        distances = jax.device_put(sinusoids(np.arange(len(x), -len(x), -1), self.config.width))
        for layer in self.layers:
            x = run(layer, x, valid, distances)
        return x


@dataclasses.dataclass(frozen=True)
class ConformerTowerConfig:
    log_mel: LogMelConfig
    encoder: ConformerConfig
    adapter: ConformerConfig | None
    projects: bool
    chunk_samples: int | None


class ConformerTower(nnx.Module):
    max_positions: int | None = MAX_POSITIONS

    def __init__(self, config: ConformerTowerConfig, hidden: int, compute: Compute):
        self.frames_per_position, self.chunk_samples = config.encoder.subsampling, config.chunk_samples
        self.log_mel = LogMel(config.log_mel)
        self.encoder = Conformer(config.encoder, compute)
        self.modality_adapter = Conformer(config.adapter, compute) if config.adapter else None
        self.proj = Dense((config.adapter or config.encoder).width, hidden, compute) if config.projects else None

    def encode(self, features: np.ndarray, run: Stages) -> np.ndarray:
        factor = self.frames_per_position
        positions = -(-len(features) // factor)
        rows = bucket(positions, self._max_rows())
        x = self.encoder.encode(padded(normalised(features), rows * factor), len(features), run)
        if self.modality_adapter is not None:
            x = self.modality_adapter.encode(x, positions, run)
        return np.asarray(x if self.proj is None else run(self.proj, x))[:positions]

    def _max_rows(self) -> int:
        if self.chunk_samples is None:
            return MAX_POSITIONS
        # The last chunk may have up to 2 extra frames, because a short tail is merged into it.
        frames = max(self.chunk_samples // self.log_mel.config.hop, 2) + 2
        return min(-(-frames // self.frames_per_position), MAX_POSITIONS)
