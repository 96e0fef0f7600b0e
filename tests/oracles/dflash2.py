"""DFlash 2 drafts in the original layout. The additions are written from their maths, on top of the DFlash oracle."""

import contextlib

import torch

from tests.oracles import dflash
from tests.oracles.checkpoints import random_tensors, read_tensors, write
from tests.oracles.targets import read_config, reference

# Each convolution lies around a sublayer, and reads the norm before it.
WRAPPED = {"attention_conv": ("input_layernorm", "self_attn"), "mlp_conv": ("post_attention_layernorm", "mlp")}
# With two taps, a kernel whose sides and taps were swapped would have the right shape.
SETTINGS = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 32, "selector_top_k": 24}


def save_dflash2(folder, target_folder, block_size=8, settings=None, suffix="", **changes):
    """Saves a random DFlash 2 draft. `settings` go into dflash_config, and `suffix` ends the codebooks' names."""
    dflash.save_dflash(folder, target_folder, block_size, **changes)
    fields = read_config(folder) | {"architectures": ["DFlash2DraftModel"], "is_causal": False}
    own = fields["dflash_config"] = fields["dflash_config"] | SETTINGS | (settings or {})
    own["block_size"] = fields.pop("block_size")
    hidden, taps, rank = fields["hidden_size"], own["conv_kernel_size"], own["selector_rank"]
    codebooks = [f"candidate_selector.{name}_codebook{suffix}" for name in ("predecessor", "successor")]
    shapes = dict.fromkeys(codebooks, (fields["vocab_size"], rank))
    shapes["candidate_selector.hidden_projection.weight"] = rank, hidden
    for name in (f"layers.{index}.{one}" for index in range(fields["num_hidden_layers"]) for one in WRAPPED):
        shapes[f"{name}.base_kernel"] = 2, taps, hidden
        shapes[f"{name}.kernel_projection.weight"] = 2 * taps * hidden // own["conv_group_size"], hidden
    tensors = random_tensors(shapes, seed=2)
    tensors[codebooks[0]] *= rank**0.5
    for name, tensor in tensors.items():
        if "_conv." in name:  # Both parts of a kernel matter, and its output keeps about the size of its input.
            tensor *= 3 if name.endswith("base_kernel") else 0.3
    return write(folder, fields, read_tensors(folder) | tensors, with_tokenizer=False)


def _convolve(values, base, dynamic):
    """Takes values [block, hidden], and one side's base [taps, hidden] and dynamic [block, taps, groups]."""
    groups = torch.arange(base.shape[1]) * dynamic.shape[2] // base.shape[1]
    output = torch.zeros_like(values)
    for t in range(len(values)):
        for i in range(min(len(base), t + 1)):
            output[t] += (base[i] + dynamic[t, i, groups]) * values[t - i]
    return output


def _hook_convolutions(hooks, norm, sublayer, base, projection):
    dynamic = []

    def after_norm(module, inputs, x):
        dynamic.append((x[0] @ projection.T).unflatten(1, (2, base.shape[1], -1)))
        return _convolve(x[0], base[0], dynamic[0][:, 0])[None]

    def after_sublayer(module, inputs, output):
        convolved = _convolve(output[0].squeeze(0), base[1], dynamic[0][:, 1])[None]
        return (convolved, *output[1:]) if isinstance(output, tuple) else convolved

    hooks.enter_context(norm.register_forward_hook(after_norm))
    hooks.enter_context(sublayer.register_forward_hook(after_sublayer))


@torch.no_grad()
def dflash2_logits(folder, target_folder, tokens, drafts):
    """Returns the scores [vocab] of the draft that follows `drafts`, with -inf for all but the candidates."""
    (settings, model), weights = dflash.load(folder), read_tensors(folder)
    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.layers):
            for name, parts in WRAPPED.items():
                kernel = (
                    weights[f"layers.{index}.{name}.{one}"] for one in ("base_kernel", "kernel_projection.weight")
                )
                _hook_convolutions(hooks, *map(layer.get_submodule, parts), *kernel)
        rows = dflash.block_states(folder, target_folder, tokens, default_scale=1.0)
    row = rows[len(drafts) + (not settings.get("sample_from_anchor"))]
    logits, ids = dflash.scaled(reference(target_folder).lm_head(row), settings).topk(settings["selector_top_k"])
    selector = {name.split(".")[1]: one for name, one in weights.items() if name.startswith("candidate_selector.")}
    context = selector["predecessor_codebook"][[*tokens, *drafts][-1]] * (selector["hidden_projection"] @ row)
    scores = torch.full([settings["vocab_size"]], -torch.inf)
    scores[ids] = logits + selector["successor_codebook"][ids] @ context
    return scores.numpy()
