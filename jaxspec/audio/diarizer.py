"""A streaming Sortformer diarizer, which predicts who is speaking at each position."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.audio.layers import Dense, Kernel
from jaxspec.audio.speaker_cache import SILENCE, CachePolicy, SpeakerCache
from jaxspec.audio.stages import Stages, bucket, padded
from jaxspec.audio.transformer import Transformer, TransformerConfig
from jaxspec.audio.windows import Windows
from jaxspec.layers.weights import Compute


@dataclasses.dataclass(frozen=True)
class DiarizerConfig:
    encoder: TransformerConfig
    head_width: int
    frames_per_position: int
    cache: CachePolicy


class SpeakerHead(nnx.Module):
    def __init__(self, config: DiarizerConfig, compute: Compute):
        self.frames, self.dtype, width = config.frames_per_position, compute.dtype, config.head_width
        self.encoder_proj = Dense(config.encoder.width, width, compute)
        self.subpixel_upsample = Kernel(self.frames * width, width, 3)
        self.first_hidden_to_hidden = Dense(width, width, compute)
        self.single_hidden_to_spks = Dense(width, config.cache.speakers, compute)

    def __call__(self, states: jax.Array, valid: jax.Array) -> jax.Array:
        """Maps [rows, width] to speaker probabilities [rows, speakers], each averaged over its position's frames."""
        rows = len(states)
        x = jnp.pad(jnp.where(valid[:, None], self.encoder_proj(states, valid), 0), ((1, 1), (0, 0)))
        patches = jnp.stack([x[tap : tap + rows] for tap in range(3)], axis=-1).reshape(rows, -1)
        frames = self.subpixel_upsample.mix(patches, self.dtype).reshape(rows, self.frames, -1)
        logits = self.single_hidden_to_spks(jax.nn.relu(self.first_hidden_to_hidden(jax.nn.relu(frames))))
        return jax.nn.sigmoid(logits).mean(axis=1)


class Diarizer(nnx.Module):
    def __init__(self, config: DiarizerConfig, compute: Compute):
        self.config = config
        self.encoder = Transformer(config.encoder, compute, with_silence=True)
        self.sortformer_modules = SpeakerHead(config, compute)

    def probabilities(self, features: np.ndarray, windows: Windows, run: Stages) -> np.ndarray:
        """Maps unnormalised log-mels [frames, bins] to speaker probabilities [positions, speakers]."""
        policy, factor = self.config.cache, self.config.frames_per_position
        positions = -(-len(features) // factor)
        # The reference STFT yields one extra, masked frame at the end, which may start an extra position.
        # Nothing attends to that position, but the head's convolution reads it.
        stacked = padded(features, (len(features) // factor + 1) * factor).reshape(-1, self.config.encoder.inputs)
        cache, results = SpeakerCache(policy), []
        for window in windows.over(positions, padding=len(stacked) - positions):
            cached_count = len(cache.positions)
            attended = np.concatenate([cache.positions, window.positions])
            rows = bucket(len(attended), policy.capacity + policy.queue_capacity + windows.widest)
            valid, visible = np.arange(rows) < len(attended), padded(attended < positions, rows)
            embedded = run(self.encoder.embedding, padded(stacked[attended], rows), padded(attended == SILENCE, rows))
            states = self.encoder.encode(embedded, valid, visible, run)
            probabilities = np.asarray(run(self.sortformer_modules, states, valid))
            results.append(probabilities[cached_count:][window.kept])
            cache.add(window.positions[window.kept], np.concatenate([probabilities[:cached_count], results[-1]]))
        return np.concatenate(results)
