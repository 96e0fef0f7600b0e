"""The audio tower of Nemotron 3.5 Transcribe. It runs a speech encoder and a diarizer over the same windows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.audio.diarizer import Diarizer, DiarizerConfig
from jaxspec.audio.features import LogMel, LogMelConfig, normalised
from jaxspec.audio.layers import Dense, LayerNorm, contract, sinusoids
from jaxspec.audio.stages import Stages, bucket, padded
from jaxspec.audio.transformer import Transformer, TransformerConfig
from jaxspec.audio.windows import Windows
from jaxspec.layers.weights import Compute


@dataclasses.dataclass(frozen=True)
class TranscribeConfig:
    log_mel: LogMelConfig
    encoder: TransformerConfig
    diarizer: DiarizerConfig
    windows: Windows
    activity_threshold: float


class SpeakerFusion(nnx.Module):
    def __init__(self, width: int, speakers: int, hidden: int, compute: Compute):
        self.asr_norm, self.diar_norm, self.proj = LayerNorm(width), LayerNorm(speakers), Dense(width, hidden, compute)

    def __call__(self, states: jax.Array, active: jax.Array, valid: jax.Array) -> jax.Array:
        """Combines encoder states [rows, width] and speaker activity [rows, speakers] into [rows, hidden]."""
        codes = jnp.asarray(sinusoids(np.arange(active.shape[1]), states.shape[1]))
        speakers = contract("rs,sw->rw", self.diar_norm(active.astype(jnp.float32)), codes, codes.dtype)
        return self.proj(self.asr_norm(states) + speakers, valid)


class TranscribeTower(nnx.Module):
    # This tower splits a clip into windows itself, which bounds the cost, so it needs no chunks and no length limit.
    chunk_samples: int | None = None
    max_positions: int | None = None

    def __init__(self, config: TranscribeConfig, hidden: int, compute: Compute):
        self.config, self.frames_per_position = config, config.diarizer.frames_per_position
        self.log_mel = LogMel(config.log_mel)
        self.asr_encoder = Transformer(config.encoder, compute)
        self.diarization_model = Diarizer(config.diarizer, compute)
        self.fusion = SpeakerFusion(config.encoder.width, config.diarizer.cache.speakers, hidden, compute)

    def encode(self, features: np.ndarray, run: Stages) -> np.ndarray:
        windows, positions = self.config.windows, -(-len(features) // self.frames_per_position)
        active = self.diarization_model.probabilities(features, windows, run) > self.config.activity_threshold
        stacked = padded(normalised(features), positions * self.frames_per_position).reshape(positions, -1)
        results = []
        for window_positions, kept in windows.over(positions):
            rows = bucket(len(window_positions), windows.widest)
            valid = np.arange(rows) < len(window_positions)
            embedded = run(self.asr_encoder.embedding, padded(stacked[window_positions], rows))
            states = self.asr_encoder.encode(embedded, valid, valid, run)
            results.append(np.asarray(run(self.fusion, states, padded(active[window_positions], rows), valid))[kept])
        return np.concatenate(results)
