"""Checks a converted folder: its model against transformers, layer by layer, and every tensor against its source."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.config import CacheConfig, pages_for
from jaxspec.convert import weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.contents import Contents
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.torch_files import import_torch
from jaxspec.convert.files.upstream import quietly, transformers
from jaxspec.distributed.devices import Devices
from jaxspec.errors import CheckpointError
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import SHAPES_ONLY
from jaxspec.numerics.quantization import Precision
from jaxspec.ops.kernels import choose_kernels
from jaxspec.utils.progress import status_message

NUM_TOKENS = 48
# The tolerance is relative to each position's largest value. Both sides compute in float32, and usually agree to 1e-5.
TOLERANCE = 2e-3


def verify(folder: Path, original: Checkpoint | DraftCheckpoint, contents: Contents) -> float:
    """Raises if the converted folder differs from its source, and returns the largest relative error in the logits.

    The result is 0 for a trained drafter, which is not compared with transformers.
    """
    converted, difference = Source(folder, None, "result"), 0.0
    if isinstance(original, Checkpoint):
        count = min(NUM_TOKENS, original.max_context)
        tokens = np.random.default_rng(0).integers(0, original.config.vocab_size, count, np.int32)
        with status_message("Comparing with transformers"):
            expected = _run_transformers(original, contents, tokens)
            actual = _run_jaxspec(open_model(converted), tokens)
        layers = [f"layer {index}" for index in range(len(actual) - 3)]
        places = ["the embedding", *layers, f"layer {len(layers)} or the final norm", "the logits"]
        for place, ours, theirs in zip(places, actual, expected, strict=True):
            theirs = theirs[:, : ours.shape[1]]
            difference = float((np.abs(ours - theirs) / np.abs(theirs).max(1, keepdims=True).clip(1e-30)).max())
            if not difference <= TOLERANCE:
                raise CheckpointError(
                    f"The conversion of {original.name} first differs from transformers in {place}, by "
                    f"{difference:.2g} of the largest value there (the tolerance is {TOLERANCE}). It was not kept."
                )
    written = read_tensors(converted).headers
    for name, header in contents.headers.items():
        if written[name].read().tobytes() != header.read().tobytes():
            raise CheckpointError(f"{name} of {original.source.name} did not read back as written. It was not kept.")
    return difference


def _run_jaxspec(checkpoint: Checkpoint, tokens: np.ndarray) -> list[np.ndarray]:
    """Returns each layer's input, the final hidden states and the logits, all [tokens, size]."""
    devices, pages = Devices(), pages_for(len(tokens))
    compute = dataclasses.replace(SHAPES_ONLY, kernels=choose_kernels("auto", devices.local[0]))
    # A matrix of integers that cannot stay so must widen exactly, as it does for transformers.
    dtype, precision = compute.dtype if checkpoint.tensors.quantised_bits else None, Precision(keeps_integers=True)
    plan, tensors = checkpoint.plan(compute), checkpoint.tensors
    graph, arrays = nnx.split(weights.load_weights(plan, tensors, compute.kernels, dtype, devices, precision=precision))

    def run(arrays: Any) -> list[jax.Array]:
        model, zero = nnx.merge(graph, arrays), jnp.zeros(1, jnp.int32)
        view = AttentionMetadata(zero, 1 + jnp.arange(pages)[None], zero, zero + len(tokens))
        cache = model.init_cache(CacheConfig(pages, 1, len(tokens), len(tokens)))
        features, _, _ = model(jnp.asarray(tokens)[None], cache, view, tuple(range(len(model.layers))))
        return [
            *features.taps,
            features.hidden / model.logit_scale,
            model.head.local_logits(features.hidden, model.vocab_size),
        ]

    return [np.asarray(states[0]) for states in jax.jit(run)(arrays)]


def _run_transformers(checkpoint: Checkpoint, contents: Contents, tokens: np.ndarray) -> list[np.ndarray]:
    """Returns the same arrays as `_run_jaxspec`, computed by transformers.

    transformers gets the source's tensors after merging, dequantising and rounding.
    """
    torch, library = import_torch("verify"), transformers()
    config, names = checkpoint.for_transformers()
    state = {
        theirs: torch.from_numpy(contents.headers[ours].read().astype(np.float32)) for theirs, ours in names.items()
    }
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    try:
        with quietly(), torch.no_grad():
            model, loaded = library.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
                None, config=config, state_dict=state, output_loading_info=True, **options
            )
            if loaded["missing_keys"]:
                raise ValueError(f"it finds no {min(loaded['missing_keys'])}")
            result = model.eval()(torch.from_numpy(tokens).long()[None], output_hidden_states=True, use_cache=False)
    except Exception as error:  # The model code in transformers may raise any exception.
        raise CheckpointError(
            f"transformers cannot run {checkpoint.name} in this layout ({error}). Convert it without verify."
        ) from error
    return [states[0].numpy() for states in (*result.hidden_states, result.logits)]
