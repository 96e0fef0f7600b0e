"""The FastConformer tower: subsampling, Conformer blocks, perhaps a Conformer adapter, and a projection."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.audio.features import LogMel, LogMelConfig, normalised
from jaxspec.audio.layers import EPSILON, Dense, FeedForward, Kernel, LayerNorm, blend, contract, each_head, sinusoids
from jaxspec.audio.stages import Stages, bucket, padded
from jaxspec.audio.subsampling import Subsampling
from jaxspec.layers.weights import Compute, Constant, abstract_weight

MAX_POSITIONS = 5000  # 400 s. One head's scores then take about 400 MB.


@dataclasses.dataclass(frozen=True)
class ConformerConfig:
    inputs: int
    subsampling: int  # Frames per position. With 1, the first stage is a projection.
    subsampling_channels: int
    width: int
    inner: int
    layers: int
    heads: int
    kernel: int
    bias: bool
    scales_input: bool


class RelativeAttention(nnx.Module):
    """Transformer-XL's attention: a score is one term for the key's content and one for its distance."""

    def __init__(self, config: ConformerConfig, compute: Compute):
        self.heads, self.dtype, width = config.heads, compute.dtype, config.width
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (
            Dense(width, width, compute, bias=config.bias) for _ in range(4)
        )
        self.linear_pos = Dense(width, width, compute, bias=False)
        self.pos_bias_u, self.pos_bias_v = (
            nnx.Param(abstract_weight(self.heads, width // self.heads)) for _ in range(2)
        )

    def __call__(self, x: jax.Array, live: jax.Array, distances: jax.Array) -> jax.Array:
        """`distances` [2 * rows, width] encodes how far a query is ahead of its key, from rows down to 1 - rows."""
        rows = len(x)
        in_reach = jnp.abs(jnp.arange(rows, -rows, -1)) < live.sum()
        products = [linear(x, live) for linear in (self.linear_q, self.linear_k, self.linear_v)]
        products.append(self.linear_pos(distances, in_reach))
        queries, keys, values, distance_keys = (part.reshape(len(part), self.heads, -1) for part in products)
        biased = [(queries + bias[...]) * keys.shape[-1] ** -0.5 for bias in (self.pos_bias_u, self.pos_bias_v)]

        def attend(
            for_content: jax.Array, for_distance: jax.Array, keys: jax.Array, distances: jax.Array, values: jax.Array
        ) -> jax.Array:
            by_distance = contract("qd,kd->qk", for_distance, distances, self.dtype)
            # Query q wants columns from rows - q on. Rows that are one shorter shift each by one more than the last.
            by_key = by_distance.ravel()[rows:].reshape(rows, 2 * rows - 1)[:, :rows]
            return blend(contract("qd,kd->qk", for_content, keys, self.dtype) + by_key, values, live, self.dtype)

        return self.linear_out(each_head(attend, *biased, keys, distance_keys, values), live)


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

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        gated = jnp.where(live[:, None], jax.nn.glu(self.pointwise_conv1.mix(x, self.dtype)), 0)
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

    def __call__(self, x: jax.Array, live: jax.Array, distances: jax.Array) -> jax.Array:
        x += 0.5 * self.feed_forward1(self.norm_feed_forward1(x), live)
        x += self.self_attn(self.norm_self_att(x), live, distances)
        x += self.conv(self.norm_conv(x), live)
        return self.norm_out(x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x), live))


class ConformerInput(nnx.Module):
    def __init__(self, config: ConformerConfig, compute: Compute):
        self.scale = math.sqrt(config.width) if config.scales_input else 1.0
        self.pre_encode = (
            Subsampling(config.inputs, config.subsampling, config.subsampling_channels, config.width, compute)
            if config.subsampling > 1
            else Dense(config.inputs, config.width, compute)
        )

    def __call__(self, x: jax.Array, count: jax.Array) -> jax.Array:
        """The first `count` rows of x are real."""
        real = count if isinstance(self.pre_encode, Subsampling) else jnp.arange(len(x)) < count
        return self.scale * self.pre_encode(x, real)


class Conformer(nnx.Module):
    def __init__(self, config: ConformerConfig, compute: Compute):
        self.config, self.input = config, ConformerInput(config, compute)
        self.layers = nnx.List([ConformerBlock(config, compute) for _ in range(config.layers)])

    def encode(self, inputs: np.ndarray | jax.Array, count: int, run: Stages) -> jax.Array:
        """[rows * subsampling, inputs], of which the first `count` are real, to [rows, width]."""
        x = run(self.input, inputs, np.int32(count))
        live = jax.device_put(np.arange(len(x)) * self.config.subsampling < count)
        distances = jax.device_put(sinusoids(np.arange(len(x), -len(x), -1), self.config.width))
        for layer in self.layers:
            x = run(layer, x, live, distances)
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
        rows = bucket(positions, self._most_rows())
        x = self.encoder.encode(padded(normalised(features), rows * factor), len(features), run)
        if self.modality_adapter is not None:
            x = self.modality_adapter.encode(x, positions, run)
        return np.asarray(x if self.proj is None else run(self.proj, x))[:positions]

    def _most_rows(self) -> int:
        if self.chunk_samples is None:
            return MAX_POSITIONS
        frames = max(self.chunk_samples // self.log_mel.config.hop, 2) + 2  # A short tail joins the last chunk.
        return min(-(-frames // self.frames_per_position), MAX_POSITIONS)
