"""Nemotron-H targets, and the MTP head stored inside them."""

import copy
import functools
import re

import torch
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHBlock, NemotronHRMSNorm

from tests.oracles.checkpoints import changed, random_tensors, read_tensors, target_shapes, write
from tests.oracles.targets import read_config, reference, target_logits, text_config
from tests.support import tiny

# This maps a tensor that only one block type has to that type's name in transformers.
BLOCKS = {"A_log": "linear_attention", "q_proj.weight": "full_attention", "gate.weight": "moe", "up_proj.weight": "mlp"}


def decoder_fields(pattern="M*E-", steps=1, latent=False, head_pattern="*E", **changes):
    """Returns the config fields.

    A layers_block_type or mtp_layers_block_type among the changes replaces the corresponding pattern.
    """
    fields = {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "attention_bias": False,
        "bos_token_id": None,
        "chunk_size": 16,
        "conv_kernel": 4,
        "dtype": "float32",
        "eos_token_id": None,
        "expand": 2,
        "head_dim": 16,
        "hidden_size": 48,
        "hybrid_override_pattern": pattern,
        "intermediate_size": 80,
        "layer_norm_epsilon": 1e-5,
        "mamba_head_dim": 12,
        "mamba_hidden_act": "silu",
        "mamba_num_heads": 6,
        "mamba_proj_bias": False,
        "mamba_ssm_cache_dtype": "float32",
        "max_position_embeddings": tiny.CONTEXT,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "moe_intermediate_size": 32,
        "moe_latent_size": 24 if latent else None,
        "moe_shared_expert_intermediate_size": 40,
        "mtp_hybrid_override_pattern": head_pattern,
        "n_group": 1,
        "n_groups": 2,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "norm_eps": 1e-5,
        "norm_topk_prob": True,
        "num_attention_heads": 4,
        "num_experts_per_tok": 2,
        "num_hidden_layers": len(changes.get("layers_block_type", pattern)),
        "num_key_value_heads": 2,
        "num_nextn_predict_layers": steps,
        "pad_token_id": 0,
        "partial_rotary_factor": 1.0,
        "residual_in_fp32": False,
        "rope_theta": 10000,
        "routed_scaling_factor": 2.5,
        "sliding_window": None,
        "ssm_state_size": 8,
        "tie_word_embeddings": False,
        "time_step_floor": 0.0001,
        "time_step_max": 0.1,
        "time_step_min": 0.001,
        "topk_group": 1,
        "use_bias": False,
        "use_cache": True,
        "use_conv_bias": True,
        "vocab_size": tiny.VOCAB,
    }
    for prefix in ("", "mtp_"):
        if f"{prefix}layers_block_type" in changes:
            del fields[f"{prefix}hybrid_override_pattern"]
    return changed(fields, changes)


def within(named, prefix):
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def stack_experts(tensors):
    """Stacks the tensors of single experts to [experts, out, in], as transformers holds them."""
    stacked, stacks = {}, {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name):
            stacks.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = tensor
        else:
            stacked[name] = tensor
    return stacked | {name: torch.stack([parts[i] for i in sorted(parts)]) for name, parts in stacks.items()}


def split_experts(tensors):
    split = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(up_proj|down_proj)", name):
            split |= {f"{match[1]}.{expert}.{match[2]}.weight": weight for expert, weight in enumerate(tensor)}
        else:
            split[name] = tensor
    return split


def _head_shapes(fields, steps):
    config = text_config(fields)
    config.layers_block_type = config.mtp_layers_block_type
    width, layers_per_step, shapes = config.hidden_size, len(config.layers_block_type), {}
    for index in range(steps * layers_per_step):
        with torch.device("meta"):
            layer = {
                name: tuple(t.shape) for name, t in NemotronHBlock(config, index % layers_per_step).state_dict().items()
            }
        if index % layers_per_step == 0:
            layer |= {"enorm.weight": (width,), "hnorm.weight": (width,), "eh_proj.weight": (width, 2 * width)}
        if index % layers_per_step == layers_per_step - 1:
            layer["final_layernorm.weight"] = (width,)
        shapes |= {f"mtp.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def decoder_tensors(fields, steps, seed):
    """Returns random tensors in the published layout. The target's weights do not depend on `steps`."""
    shapes = {re.sub(r"^model\.", "backbone.", name): shape for name, shape in target_shapes(fields).items()}
    tensors = random_tensors(shapes | _head_shapes(fields, steps), seed)
    tensors["backbone.embeddings.weight"] *= fields["hidden_size"] ** 0.5
    for name, tensor in tensors.items():
        # Squared activations would otherwise dominate the residual stream.
        if "down_proj" in name and not name.endswith("bias"):
            tensor *= 0.25 if ".experts." in name else 0.5
        # The bias is large enough to affect routing, and small enough to leave every expert in use.
        if name.endswith("e_score_correction_bias"):
            tensor *= 0.5
    return split_experts(tensors)


def save_nemotron_h(folder, pattern="M*E-", steps=1, latent=False, head_pattern="*E", seed=0, **changes):
    """Saves a random Nemotron-H target whose MTP head has `steps` modules. With 0, it has no head."""
    fields = decoder_fields(pattern, steps, latent, head_pattern, **changes)
    return write(folder, fields, decoder_tensors(fields, steps, seed))


def logits(folder, tokens):
    """Returns the logits [len(tokens), vocab] from one teacher-forced pass."""
    return target_logits(folder, tokens)


def build_head(fields, tensors):
    """Returns the blocks of each MTP step, from tensors in the published layout.

    The tensors, not the config, decide the layer pattern and the number of steps.
    """
    tensors, steps = stack_experts(within(tensors, "mtp.layers.")), []
    assert tensors, "the checkpoint has no MTP head"
    base = text_config(fields)
    base._attn_implementation = base._experts_implementation = "eager"
    width = base.hidden_size
    for index in range(len({name.split(".")[0] for name in tensors})):
        layer, config = within(tensors, f"{index}."), copy.deepcopy(base)
        config.layers_block_type = [kind for mark, kind in BLOCKS.items() if f"mixer.{mark}" in layer]
        block = NemotronHBlock(config, 0)
        if "eh_proj.weight" in layer:
            steps.append([])
            block.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        for name in ("enorm", "hnorm", "final_layernorm"):
            if f"{name}.weight" in layer:
                block.add_module(name, NemotronHRMSNorm(width, config.layer_norm_epsilon))
        block.load_state_dict(layer)
        steps[-1].append(block.float().eval())
    return steps


def _run_step(blocks, embeddings, states):
    first, length = blocks[0], len(states)
    hidden = first.eh_proj(torch.cat([first.enorm(embeddings), first.hnorm(states)], dim=-1))[None]
    causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
    for block in blocks:
        hidden = block(hidden, attention_mask=causal if block.block_type == "full_attention" else None)
    return blocks[-1].final_layernorm(hidden[0])


@torch.no_grad()
def chain_logits(target, head, embeddings, drafts, head_embeddings=None):
    """Computes `head_logits` for a sequence that is given as embeddings [positions, hidden].

    If `head_embeddings` is given, the head gets those in place of the target's embeddings.
    """
    output = target.model(inputs_embeds=embeddings[None, :-1], use_cache=False).last_hidden_state[0]
    drafted = target.get_input_embeddings()(torch.tensor(list(drafts), dtype=torch.long))
    sequence = torch.cat([embeddings if head_embeddings is None else head_embeddings, drafted])
    states, rows = None, []
    for draft in range(len(drafts) + 1):
        step = min(draft, len(head) - 1)
        states = output if step == draft else torch.cat([states, output[-1:]])
        output = _run_step(head[step], sequence[step + 1 : len(embeddings) + draft], states)
        rows.append(target.lm_head(output[-1]))
    return torch.stack(rows).numpy()


@functools.cache
def _head(folder):
    return build_head(read_config(folder), read_tensors(folder))


@torch.no_grad()
def head_logits(folder, tokens, drafts):
    """Returns the logits [len(drafts) + 1, vocab], of which row d scores draft d, given drafts[:d].

    The MTP steps are chained as in `qwen.mtp_logits`.
    """
    target = reference(folder)
    return chain_logits(target, _head(folder), target.get_input_embeddings()(torch.tensor(list(tokens))), drafts)
