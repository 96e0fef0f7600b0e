"""Random DeepSeek-V3, Kimi and GLM targets, and the MTP heads that are stored after their last layers."""

import copy
import functools

from transformers.modeling_layers import MtpModel

from tests.oracles import common, qwen
from tests.oracles.checkpoints import changed, random_tensors, read_tensors, target_shapes, write
from tests.oracles.targets import reference

PARTS = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 1, "moe_intermediate_size": 32}
EXPERTS |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1}
# The sizes all differ, so that none can stand in for another.
LATENT = {"q_lora_rank": 40, "kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"head_dim": ..., "num_key_value_heads": 4}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32, "mscale": 0.7, "mscale_all_dim": 1.3}
DEEPSEEK_V3 = common.text_fields("deepseek_v3", "DeepseekV3", **EXPERTS | LATENT, rope_scaling=YARN)
DEEPSEEK_V3 |= {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
KIMI_K2 = DEEPSEEK_V3 | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1}
GLM_FLASH = common.text_fields("glm4_moe_lite", "Glm4MoeLite", **EXPERTS | LATENT, rms_norm_eps=1e-2)
GLM = common.text_fields("glm4_moe", "Glm4Moe", **EXPERTS, attention_bias=True, use_qk_norm=True)


def tensors_of(fields, steps=0, copies=False):
    shapes, layers, width = target_shapes(fields), fields["num_hidden_layers"], fields["hidden_size"]
    head = qwen.within(shapes, f"model.layers.{layers - 1}.") | qwen.part_shapes(PARTS, width)
    if copies:
        head |= dict.fromkeys(["embed_tokens.weight", "shared_head.head.weight"], (fields["vocab_size"], width))
    for step in range(steps):
        shapes |= qwen.prefixed(head, f"model.layers.{layers + step}.")
    return qwen.split_experts(random_tensors(shapes, 0))


def save(folder, fields, steps=1, copies=False, **changes):
    """With `copies`, each of the head's `steps` modules also stores an embedding and an LM head, which are not used."""
    fields = changed(fields, changes) | {"num_nextn_predict_layers": steps}
    return write(folder, fields, tensors_of(fields, steps, copies))


def save_kimi_k25(folder):
    return common.wrapped(folder, "kimi_k25", "KimiK25", KIMI_K2, tensors_of(KIMI_K2), tie_word_embeddings=False)


@functools.cache
def _head(folder):
    target, tensors = copy.deepcopy(reference(folder)), read_tensors(folder)
    steps, first = target.config.num_nextn_predict_layers, target.config.num_hidden_layers
    if hasattr(target.config, "mlp_layer_types"):
        target.config.update({"num_mtp_layers": steps, "mtp_mlp_layer_types": ["sparse"] * steps})
    head = MtpModel(target, steps)
    for step, module in enumerate(head.layers):
        layer = qwen.within(tensors, f"model.layers.{first + step}.")
        around = {f"{part}.weight": layer.pop(f"{name}.weight") for part, name in PARTS.items()}
        layer = {name: tensor for name, tensor in layer.items() if not name.startswith(("embed_tokens", "shared_head"))}
        qwen.fuse_experts(layer, target.config.n_routed_experts)
        module.load_state_dict(around | qwen.prefixed(layer, "mtp_block."))
    return head.float().eval()


mtp_logits = functools.partial(qwen.mtp_logits, load_head=_head)
