"""Qwen3-MoE, Qwen3.5, Qwen3-Next and MiMo targets, and the MTP heads stored inside the last three."""

import copy
import functools
import re

import torch
from transformers.modeling_layers import MtpModel

from tests.oracles.checkpoints import changed, random_tensors, read_tensors, target_shapes, under_language_model, write
from tests.oracles.targets import read_config, reference
from tests.support import tiny

# These map transformers' names of the modules around a head's decoder layer to their names in the checkpoint.
QWEN_PARTS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
MIMO_PARTS = {
    "enorm": "token_layernorm",
    "hnorm": "hidden_layernorm",
    "eh_proj": "input_proj",
    "post_norm": "final_layernorm",
}


def common_fields():
    return {
        "attention_bias": False,
        "attention_dropout": 0.0,
        "eos_token_id": None,
        "head_dim": 16,
        "hidden_act": "silu",
        "hidden_size": 48,
        "intermediate_size": 80,
        "max_position_embeddings": tiny.CONTEXT,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "use_cache": True,
        "vocab_size": tiny.VOCAB,
    }


def within(named, prefix):
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def prefixed(named, prefix):
    return {prefix + name: value for name, value in named.items()}


def part_shapes(parts, width):
    return {f"{name}.weight": (width, 2 * width) if part == "eh_proj" else (width,) for part, name in parts.items()}


def split_experts(tensors, prefix=""):
    """Splits each stacked expert tensor under the prefix into one tensor for each expert and projection."""
    split = dict(tensors)
    for name in tensors:
        if name.startswith(prefix) and name.endswith("experts.gate_up_proj"):
            stem = name.removesuffix("gate_up_proj")
            gate, up = split.pop(name).chunk(2, dim=1)
            for kind, stack in {"gate": gate, "up": up, "down": split.pop(f"{stem}down_proj")}.items():
                split |= {f"{stem}{expert}.{kind}_proj.weight": weight for expert, weight in enumerate(stack)}
    return split


def fuse_experts(layer, count):
    def stack(kind):
        return torch.stack([layer.pop(f"mlp.experts.{expert}.{kind}_proj.weight") for expert in range(count)])

    layer["mlp.experts.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], dim=1)
    layer["mlp.experts.down_proj"] = stack("down")


def save_qwen3_moe(folder, fused=False, seed=0, **changes):
    """Saves a random Qwen3-MoE target. For one seed, the fused and per-expert layouts hold the same weights."""
    fields = common_fields() | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "bos_token_id": None,
        "decoder_sparse_step": 1,
        "max_window_layers": 2,
        "mlp_only_layers": [],
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "rope_scaling": None,
        "rope_theta": 2000.0,
        "router_aux_loss_coef": 0.001,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "torch_dtype": changes.pop("dtype", "float32"),
        "use_sliding_window": False,
    }
    fields = changed(fields, changes)
    tensors = random_tensors(target_shapes(fields), seed)
    return write(folder, fields, tensors if fused else split_experts(tensors))


def save_qwen3_5(folder, moe=False, steps=1, multimodal=True, fused_head_experts=False, seed=0, **changes):
    """Saves a random Qwen3.5 target whose MTP head has `steps` modules.

    With steps=0, the config still declares a head. The target's weights depend on neither `steps` nor the layout.
    """
    family, stem = ("qwen3_5_moe", "Qwen3_5Moe") if moe else ("qwen3_5", "Qwen3_5")
    depth = changes.get("num_hidden_layers", len(changes.get("layer_types", range(3))))
    interval = changes.get("full_attention_interval", 3)
    text = common_fields() | {
        "model_type": f"{family}_text",
        "attn_output_gate": True,
        "dtype": "float32",
        "full_attention_interval": interval,
        "head_dim": 32,
        "layer_types": ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(depth)],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 32,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": max(steps, 1),
        "mtp_use_dedicated_embeddings": False,
        "num_hidden_layers": depth,
        # A repeated token makes the delta rule's output nearly 0. With an epsilon of 1e-6, the norm after it would
        # magnify rounding errors a hundredfold.
        "rms_norm_eps": 1e-3,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
            "rope_type": "default",
            "rope_theta": 2000,
            "partial_rotary_factor": 0.25,
        },
    }
    if moe:
        text |= {
            "intermediate_size": ...,
            "moe_intermediate_size": 32,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "router_aux_loss_coef": 0.001,
            "shared_expert_intermediate_size": 16,
        }
    text = changed(text, changes)
    width, tied = text["hidden_size"], text.get("tie_word_embeddings", False)

    shapes = target_shapes(text)
    layer = within(shapes, f"model.layers.{text['layer_types'].index('full_attention')}.")
    if steps:
        shapes |= prefixed(part_shapes(QWEN_PARTS, width), "mtp.")
    for step in range(steps):
        shapes |= prefixed(layer, f"mtp.layers.{step}.")
    tensors = random_tensors(shapes, seed, gain_offset=1)
    if not fused_head_experts:
        tensors = split_experts(tensors, "mtp.")
    if not multimodal:
        return write(folder, text | {"architectures": [f"{stem}ForCausalLM"], "tie_word_embeddings": tied}, tensors)

    fields = {
        "architectures": [f"{stem}ForConditionalGeneration"],
        "model_type": family,
        "image_token_id": 266,
        "video_token_id": 267,
        "vision_start_token_id": 268,
        "vision_end_token_id": 269,
        "text_config": text,
        "tie_word_embeddings": tied,
        "vision_config": {
            "deepstack_visual_indexes": [],
            "depth": 1,
            "hidden_act": "gelu_pytorch_tanh",
            "hidden_size": 16,
            "in_channels": 3,
            "intermediate_size": 16,
            "model_type": family,
            "num_heads": 2,
            "num_position_embeddings": 4,
            "out_hidden_size": width,
            "patch_size": 2,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
    }
    tower = {
        "model.visual.patch_embed.proj.weight": (16, 3, 2, 2, 2),
        "model.visual.pos_embed.weight": (4, 16),
        "model.visual.blocks.0.attn.qkv.weight": (48, 16),
        "model.visual.merger.norm.weight": (16,),
        "model.visual.merger.linear_fc2.bias": (width,),
    }
    return write(folder, fields, under_language_model(tensors) | random_tensors(tower, seed))


def save_qwen3_next(folder, **changes):
    """Saves a random Qwen3-Next target with its MTP head. It has several key heads, each with several value heads."""
    fields = common_fields() | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    fields |= {"full_attention_interval": 2, "head_dim": 32, "rope_theta": 2000, "rms_norm_eps": 1e-3}
    fields |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    fields |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "shared_expert_intermediate_size": 16}
    fields = changed(fields | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, changes)
    shapes = target_shapes(fields)
    head = prefixed(within(shapes, "model.layers.1."), "layers.0.") | part_shapes(QWEN_PARTS, fields["hidden_size"])
    return write(folder, fields, split_experts(random_tensors(shapes | prefixed(head, "mtp."), 0, gain_offset=1)))


def save_mimo(folder, steps=1, seed=0, **changes):
    """Saves a random MiMo target whose MTP head has `steps` modules. The target's weights do not depend on `steps`."""
    fields = common_fields() | {
        "architectures": ["MiMoForCausalLM"],
        "model_type": "mimo",
        "attention_bias": True,
        "max_window_layers": 2,
        "num_nextn_predict_layers": steps,
        "rms_norm_eps": 1e-5,
        "rope_theta": 2000,
        "sliding_window": tiny.CONTEXT,
        "tie_word_embeddings": False,
        "torch_dtype": changes.pop("dtype", "float32"),
        "use_mrope": False,
        "use_sliding_window": False,
    }
    fields = changed(fields, changes)
    shapes = target_shapes(fields)
    layer = within(shapes, "model.layers.0.") | part_shapes(MIMO_PARTS, fields["hidden_size"])
    for step in range(steps):
        shapes |= prefixed(layer, f"model.mtp_layers.{step}.")
    return write(folder, fields, random_tensors(shapes, seed))


@functools.cache
def _head(folder):
    mimo = read_config(folder)["model_type"] == "mimo"
    prefix, parts = ("model.mtp_layers.", MIMO_PARTS) if mimo else ("mtp.layers.", QWEN_PARTS)
    tensors = read_tensors(folder)
    steps = len({re.match(r"\d+", name)[0] for name in within(tensors, prefix)})
    assert steps, "the checkpoint has no MTP head"

    target = copy.deepcopy(reference(folder))
    target.config.update(
        {"num_mtp_layers": steps, "mtp_layer_types": ["full_attention"] * steps, "mtp_hidden_states_first": mimo}
    )
    # MtpModel takes its norm class from the last layer, which therefore must not be a recurrent one.
    target.model.layers = torch.nn.ModuleList(layer for layer in target.model.layers if hasattr(layer, "self_attn"))
    head = MtpModel(target, steps)
    for step, module in enumerate(head.layers):
        layer = within(tensors, f"{prefix}{step}.")
        around = {
            f"{part}.weight": layer.pop(f"{name}.weight") if mimo else tensors[f"mtp.{name}.weight"]
            for part, name in parts.items()
        }
        if "mlp.experts.0.gate_proj.weight" in layer:
            fuse_experts(layer, target.config.num_experts)
        module.load_state_dict(around | prefixed(layer, "mtp_block."))
    head.tie_with_main_model(reference(folder))
    return head.float().eval()


@torch.no_grad()
def mtp_logits(folder, tokens, drafts, load_head=_head):
    """Returns the logits [len(drafts) + 1, vocab], of which row d scores draft d, given drafts[:d].

    The target has processed tokens[:-1]. MTP step k runs over the whole sequence: its position t combines the output of
    step k - 1 at t (the target's, for step 0) with token t + k + 1. Each draft past the last step adds one position to
    that step, whose input is the step's own latest output.
    """
    head, sequence = load_head(folder), torch.tensor([[*tokens, *drafts]])
    output = reference(folder).model(sequence[:, : len(tokens) - 1], use_cache=False).last_hidden_state
    states, rows = None, []
    for draft in range(len(drafts) + 1):
        step = min(draft, len(head.layers) - 1)
        states = output if step == draft else torch.cat([states, output[:, -1:]], dim=1)
        positions = torch.arange(step + 1, len(tokens) + draft)
        if not hasattr(head, "forward_layer"):
            raise ImportError(name="transformers.modeling_layers.MtpModel.forward_layer")
        output = head.forward_layer(step, states, positions[None], None, input_ids=sequence[:, positions])
        rows.append(head.shared_head(output[0, -1]))
    return torch.stack(rows).numpy()
