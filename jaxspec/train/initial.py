"""A head before training: new, or taken from a checkpoint."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.convert import weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.drafters import trained_head
from jaxspec.convert.files.source import Source
from jaxspec.distributed.devices import Devices
from jaxspec.drafters.mtp import MTP
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Matrix
from jaxspec.models.base import Target
from jaxspec.train.unroll import TRAINING

ROUNDS = 256  # In a row of training text. A new head's window is as long, so no context is longer than it has seen.
RIDGE = 0.1


class Start(NamedTuple):
    """What a run starts from."""

    name: str | None
    layer: dict[str, Any] | None  # As `trained_head.describe` takes it.
    head: MTP | None = None  # With its weights, unless it is new.

    @classmethod
    def of(cls, init: Any, model: Checkpoint) -> "Start":
        if init is None or init is False:
            return cls(None, new_layer(model.config.hidden_size))
        if init is True or init == "mtp":
            if (plan := model.plan_head(TRAINING)) is None:
                raise CheckpointError(f"{model.name} has no MTP head to start from. Leave out init to train a new one.")
            name, layer, tensors = "mtp", None, model.tensors
        else:
            source = Source(init, None, "head to start from")
            if not trained_head.recognises(source.config):
                raise CheckpointError(f"{source.name} is not a head that `jaxspec train` wrote, so init cannot use it.")
            earlier = DraftCheckpoint(source, model, warn=False)
            name, layer, plan, tensors = source.origin, source.config["layer"], earlier.plan(TRAINING), earlier.tensors
        return cls(name, layer, weights.load_weights(plan, tensors, TRAINING.kernels, TRAINING.dtype, Devices()))

    def copy_to(self, head: MTP) -> None:
        if self.head is not None:
            head.steps, head.vocabulary.embed_tokens = self.head.steps, self.head.vocabulary.embed_tokens


def copy_vocabulary(head: MTP, target: Target, token_ids: np.ndarray) -> None:
    """The LM head is the target's rows for these tokens, and is not trained."""
    table: Any = head.vocabulary.lm_head
    table.token_ids.set_value(token_ids)
    table.weight.set_value(np.asarray(target.head.embed(jnp.asarray(token_ids)), np.float32))


def new_layer(hidden: int) -> dict[str, Any]:
    """The same kind for every family. Head counts divide between 2, 4 or 8 devices as far as the width allows."""
    heads = max(4, hidden // 512 * 8)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": 4 if heads <= 16 else 8,
        "head_dim": 64 if hidden >= 256 else 16,
        "intermediate_size": -(-2 * hidden // 64) * 64,
        "sliding_window": ROUNDS,
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-6,
    }


def initialise(head: MTP, embeddings: np.ndarray, states: np.ndarray, seed: int) -> None:
    """Makes a new head the best linear guess of the next state, from a stretch of text [positions, hidden]."""
    (step,), generator = head.steps, np.random.default_rng(seed)
    for path, weight in nnx.iter_graph(step):
        if isinstance(weight, Matrix):
            size = 0.1 if path[-2] in ("o_proj", "down_proj") else 1  # The layer starts close to doing nothing.
            weight.set_value(generator.standard_normal(weight.shape, np.float32) * (size / weight.shape[1] ** 0.5))
        elif isinstance(weight, nnx.Param):
            weight.set_value(np.ones(weight.shape, np.float32))
    # A few dimensions of the states are far larger than the rest. The gains even them out, and restore them.
    halves = _normalised(embeddings[1:]), _normalised(states[:-1])
    for norm, half in zip((step.embedding_norm, step.state_norm), halves, strict=True):
        norm.weight.set_value(1 / _size(half))
    step.output_norm.weight.set_value(_size(states))
    inputs = np.concatenate([half / _size(half) for half in halves], axis=1)
    moments = inputs.T @ inputs + RIDGE * len(inputs) * np.eye(inputs.shape[1], dtype=np.float32)
    step.join.weight.set_value(np.linalg.solve(moments, inputs.T @ (states[1:] / _size(states))).T.copy())


def _normalised(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-12)


def _size(x: np.ndarray) -> np.ndarray:
    """Each dimension's root mean square, with a floor for those that never move."""
    sizes = np.sqrt(np.mean(x * x, axis=0))
    return np.maximum(sizes, 0.1 * sizes.mean() + 1e-12)
