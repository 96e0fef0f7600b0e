"""A streaming Sortformer, which tells who is speaking at each position."""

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

    def __call__(self, states: jax.Array, live: jax.Array) -> jax.Array:
        """[rows, width] to [rows, speakers]: probabilities, predicted for each frame and averaged over a position."""
        rows = len(states)
        x = jnp.pad(jnp.where(live[:, None], self.encoder_proj(states, live), 0), ((1, 1), (0, 0)))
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
        """Log-mels [frames, bins], not normalised, to [positions, speakers]."""
        policy, factor = self.config.cache, self.config.frames_per_position
        positions = -(-len(features) // factor)
        # Upstream's transform yields one frame past the end, which is masked and may begin a position of its own.
        # Nothing attends to that position, but the head's convolution reads it.
        stacked = padded(features, (len(features) // factor + 1) * factor).reshape(-1, self.config.encoder.inputs)
        cache, results = SpeakerCache(policy), []
        for window in windows.over(positions, padding=len(stacked) - positions):
            recalled = len(cache.positions)
            heard = np.concatenate([cache.positions, window.seen])
            rows = bucket(len(heard), policy.capacity + policy.queue_capacity + windows.widest)
            live, visible = np.arange(rows) < len(heard), padded(heard < positions, rows)
            embedded = run(self.encoder.embedding, padded(stacked[heard], rows), padded(heard == SILENCE, rows))
            states = self.encoder.encode(embedded, live, visible, run)
            probabilities = np.asarray(run(self.sortformer_modules, states, live))
            results.append(probabilities[recalled:][window.own])
            cache.add(window.seen[window.own], np.concatenate([probabilities[:recalled], results[-1]]))
        return np.concatenate(results)
