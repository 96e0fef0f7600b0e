"""Provides the head that training starts from: a new one, or one that is loaded from a checkpoint."""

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

# A training row has this many tokens. A new head's attention window has the same length, so at inference it never
# attends over more positions than in training.
ROW_TOKENS = 256
RIDGE = 0.1  # This is the L2 penalty of the regression in `initialise`.


class Start(NamedTuple):
    """The architecture that a run starts from, and its weights unless the head is new."""

    name: str | None
    # These are a layer's settings. None means that the head is built like the checkpoint's own.
    layer: dict[str, Any] | None
    head: MTP | None = None  # This is None for a new head.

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
    """Copies the target's LM head rows for these tokens into the head's own LM head, which is not trained."""
    table: Any = head.vocabulary.lm_head
    table.token_ids.set_value(token_ids)
    table.weight.set_value(np.asarray(target.head.embed(jnp.asarray(token_ids)), np.float32))


def new_layer(hidden: int) -> dict[str, Any]:
    """Returns the settings of a new head's layer, whose architecture is the same for every model family.

    The attention heads divide evenly between 2 or 4 devices, and between 8 for a wide model.
    """
    heads = max(4, hidden // 512 * 8)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": 4 if heads <= 16 else 8,
        "head_dim": 64 if hidden >= 256 else 16,
        "intermediate_size": -(-2 * hidden // 64) * 64,
        "sliding_window": ROW_TOKENS,
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-6,
    }


def initialise(head: MTP, embeddings: np.ndarray, states: np.ndarray, seed: int) -> None:
    """Initialises a new head as a ridge regression that predicts the next hidden state.

    `embeddings` and `states` [positions, hidden] come from consecutive tokens of the training data.
    """
    (step,), generator = head.steps, np.random.default_rng(seed)
    for path, weight in nnx.iter_graph(step):
        if isinstance(weight, Matrix):
            scale = 0.1 if path[-2] in ("o_proj", "down_proj") else 1  # The layer starts close to the identity.
            weight.set_value(generator.standard_normal(weight.shape, np.float32) * (scale / weight.shape[1] ** 0.5))
        elif isinstance(weight, nnx.Param):
            weight.set_value(np.ones(weight.shape, np.float32))
    # A few dimensions of the hidden states are far larger than the rest. The input norms' weights equalise the
    # dimensions, and the output norm's weights restore their scale.
    halves = _normalised(embeddings[1:]), _normalised(states[:-1])
    for norm, half in zip((step.embedding_norm, step.state_norm), halves, strict=True):
        norm.weight.set_value(1 / _dimension_rms(half))
    step.output_norm.weight.set_value(_dimension_rms(states))
    inputs = np.concatenate([half / _dimension_rms(half) for half in halves], axis=1)
    gram_matrix = inputs.T @ inputs + RIDGE * len(inputs) * np.eye(inputs.shape[1], dtype=np.float32)
    step.join.weight.set_value(np.linalg.solve(gram_matrix, inputs.T @ (states[1:] / _dimension_rms(states))).T.copy())


def _normalised(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-12)


def _dimension_rms(x: np.ndarray) -> np.ndarray:
    """Returns each dimension's root mean square, with a floor for dimensions that are always near zero."""
    rms = np.sqrt(np.mean(x * x, axis=0))
    return np.maximum(rms, 0.1 * rms.mean() + 1e-12)
