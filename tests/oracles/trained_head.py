"""Saves a trained head's folder with random weights, and computes its draft logits in NumPy from docs/training.md."""

import functools

import numpy as np
import orbax.checkpoint as ocp
import torch
from flax import nnx

from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.drafters import trained_head
from jaxspec.convert.files.source import Source
from jaxspec.train import export, initial, unroll
from tests.oracles.targets import read_config, reference


def save_head(folder, target, window=8, rows=200):
    model, generator = open_model(Source(target, None, "model")), np.random.default_rng(0)
    layer = initial.new_layer(model.config.hidden_size) | {"sliding_window": window, "num_attention_heads": 8}
    config = trained_head.describe(model, layer, rows)
    head = trained_head.build(config, model, unroll.TRAINING)
    for _, weight in nnx.iter_graph(head):
        if isinstance(weight, nnx.Param):
            weight.set_value(0.2 * generator.standard_normal(weight.shape, np.float32) + (len(weight.shape) == 1))
    head.vocabulary.lm_head.token_ids.set_value(generator.permutation(model.config.vocab_size)[:rows].astype(np.int32))
    folder.mkdir()
    export.export(head, config, np.dtype("float32"), folder, folder / "stage")
    return folder


@torch.no_grad()
def final_states(target, tokens):
    """Returns the target's hidden states [len(tokens), hidden] after the final norm."""
    outputs = reference(target)(torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
    return outputs.hidden_states[-1][0].numpy()


def read_weights(folder):
    return ocp.PyTreeCheckpointer().restore(folder / "weights")


@functools.cache
def _stored(folder):
    return read_config(folder), read_weights(folder)


def head_logits(folder, target, tokens, drafts):
    """Returns the logits [vocab] of the draft that follows the tokens and the step's earlier drafts."""
    config, weights = _stored(folder)
    table = reference(target).get_input_embeddings().weight.detach().numpy()
    states, following, last_verified = final_states(target, tokens[:-1]), tokens[1:], len(tokens) - 2
    for draft in drafts:
        newest = _last_output(config["layer"], weights, table[following], states, last_verified)
        states, following = np.vstack([states, newest]), [*following, draft]
    output = _last_output(config["layer"], weights, table[following], states, last_verified)
    logits = np.full(len(table), -np.inf)
    logits[weights["vocabulary.lm_head.token_ids"]] = weights["vocabulary.lm_head.weight"] @ output
    return logits


def _last_output(layer, weights, embeddings, states, last_verified):
    def weight(name):
        return weights[f"steps.0.{name}.weight"].astype(np.float64)

    def norm(name, x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + layer["rms_norm_eps"]) * weight(name)

    def rotate(x):
        half = int(layer["head_dim"] * layer["partial_rotary_factor"]) // 2
        angles = np.arange(len(x))[:, None, None] * layer["rope_theta"] ** (-np.arange(half) / half)
        rotated = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag, x[..., 2 * half :]], -1)

    x = np.hstack([norm("embedding_norm", embeddings), norm("state_norm", states)]) @ weight("join").T
    heads, kv_heads, dim = layer["num_attention_heads"], layer["num_key_value_heads"], layer["head_dim"]
    projected = norm("layers.0.input_layernorm", x) @ weight("layers.0.mixer.qkv_proj").T
    queries, keys, values = np.split(projected.reshape(len(x), -1, dim), [heads, heads + kv_heads], 1)
    query, keys = rotate(norm("layers.0.mixer.q_norm", queries))[-1], rotate(norm("layers.0.mixer.k_norm", keys))
    first = max(last_verified + 1 - layer["sliding_window"], 0)
    keys, values = (one[first:].repeat(heads // kv_heads, 1) for one in (keys, values))
    probs = np.exp(np.einsum("hd,khd->hk", query, keys) / dim**0.5)
    attended = np.einsum("hk,khd->hd", probs / probs.sum(1, keepdims=True), values)
    x = x[-1] + weight("layers.0.mixer.o_proj") @ attended.ravel()
    gate, up = np.split(weight("layers.0.mlp.gate_up_proj") @ norm("layers.0.post_attention_layernorm", x), 2)
    return norm("output_norm", x + weight("layers.0.mlp.down_proj") @ (gate / (1 + np.exp(-gate)) * up))
