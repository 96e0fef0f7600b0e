"""Gemma 4 targets and their assistant drafts."""

import copy
import functools

import torch
import transformers

from tests.oracles.checkpoints import changed, random_tensors, shapes_of, target_shapes, under_language_model, write
from tests.oracles.targets import reference, text_config
from tests.support import tiny

SLIDING, FULL = "sliding_attention", "full_attention"
SIZES = {
    "e2b": {
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 16,
        "num_key_value_heads": 1,
        "use_double_wide_mlp": True,
    },
    "e4b": {
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 16,
        "num_key_value_heads": 2,
    },
    "26b": {
        "layer_types": [SLIDING, SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "moe_intermediate_size": 32,
        "num_experts": 6,
        "top_k_experts": 2,
        "use_bidirectional_attention": "vision",
    },
    "31b": {
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "use_bidirectional_attention": "vision",
    },
}
MEDIA_TOKENS = {
    "audio_token_id": 264,
    "boa_token_id": 265,
    "boi_token_id": 266,
    "eoa_token_id": 267,
    "eoi_token_id": 268,
    "image_token_id": 269,
}


def _text_fields(changes):
    fields = {
        "model_type": "gemma4_text",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "attention_k_eq_v": False,
        "bos_token_id": None,
        "dtype": "float32",
        "enable_moe_block": False,
        "eos_token_id": None,
        "final_logit_softcapping": 4.0,
        "global_head_dim": 32,
        "head_dim": 16,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 48,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 80,
        "max_position_embeddings": tiny.CONTEXT,
        "num_attention_heads": 4,
        "num_global_key_value_heads": None,
        "num_hidden_layers": len(changes["layer_types"]),
        "num_kv_shared_layers": 0,
        "pad_token_id": 0,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            FULL: {"partial_rotary_factor": 0.25, "rope_theta": 5000.0, "rope_type": "proportional"},
            SLIDING: {"rope_theta": 100.0, "rope_type": "default"},
        },
        "sliding_window": 8,
        "tie_word_embeddings": True,
        "use_cache": True,
        "use_double_wide_mlp": False,
        "vocab_size": tiny.VOCAB,
        "vocab_size_per_layer_input": changes.get("vocab_size", tiny.VOCAB),
    }
    return changed(fields, changes)


def _random_tensors(shapes, seed):
    tensors = random_tensors(shapes, seed)
    for name, tensor in tensors.items():
        if name.endswith("q_norm.weight"):  # Scores are not scaled, so unit gains would make attention one-hot.
            tensor *= 1.5 / len(tensor) ** 0.5
        # A large attention output averages the context, which makes greedy text repeat.
        if name.endswith("post_attention_layernorm.weight"):
            tensor *= 0.5
    return tensors


def save_gemma4(folder, size, multimodal=True, seed=0, **changes):
    """Saves a random Gemma 4 target. To change the number of layers, pass layer_types.

    For one seed, the multimodal and text-only layouts hold the same weights.
    """
    text = _text_fields(SIZES[size] | changes)
    width, depth = text["hidden_size"], text["num_hidden_layers"]
    shapes = target_shapes(text)
    if not multimodal:
        model = transformers.Gemma4ForCausalLM(text_config(text))
        tensors = _random_tensors(shapes, seed)
        model.load_state_dict({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors)
        return tiny.save(model.to(getattr(torch, text["dtype"])), folder)

    if size == "e4b":  # The KV-sharing layers also store key and value weights, which must not be used.
        for layer in range(depth - text["num_kv_shared_layers"], depth):
            source = text["layer_types"].index(text["layer_types"][layer])
            for part in ("k_proj", "v_proj", "k_norm"):
                name = f"model.layers.{{}}.self_attn.{part}.weight"
                shapes[name.format(layer)] = shapes[name.format(source)]

    tower = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    fields = MEDIA_TOKENS | {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "audio_config": None,
        "dtype": text["dtype"],
        "eoa_token_index": MEDIA_TOKENS["eoa_token_id"],
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "video_token_id": 263,
        "vision_config": tower
        | {"model_type": "gemma4_vision", "head_dim": 8, "num_key_value_heads": 2, "patch_size": 2},
        "vision_soft_tokens_per_image": 4,
    }
    towers = {
        "model.vision_tower.patch_embedder.input_proj.weight": (16, 12),
        "model.vision_tower.encoder.layers.0.input_layernorm.weight": (16,),
        "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight": (16, 16),
        "model.embed_vision.embedding_projection.weight": (width, 16),
    }
    towers = random_tensors(towers, seed)
    if size in ("e2b", "e4b"):
        fields["audio_config"] = tower | {"model_type": "gemma4_audio", "output_proj_dims": 16}
        audio = {
            "model.audio_tower.layers.0.self_attn.q_proj.linear.weight": (16, 16),
            "model.audio_tower.layers.0.self_attn.q_proj.input_max": (),
            "model.audio_tower.output_proj.bias": (16,),
            "model.embed_audio.embedding_projection.weight": (width, 16),
        }
        towers |= random_tensors(audio, seed)
    return write(folder, fields, under_language_model(_random_tensors(shapes, seed)) | towers)


def save_assistant(folder, target_folder, centroids=True, seed=1, **changes):
    """Saves a random assistant. The changes go to text_config, except for fields that exist only at the top level."""
    target = reference(target_folder).config
    sliding, full = (target.per_layer_config[target.layer_types.index(kind)] for kind in (SLIDING, FULL))
    own = {
        "backbone_hidden_size": target.hidden_size,
        "centroid_intermediate_top_k": 4,
        "num_centroids": 27,
        "use_ordered_embeddings": centroids,
    }
    own = changed(own, {name: changes.pop(name) for name in own if name in changes})
    layer_types = changes.get("layer_types", [SLIDING, FULL])
    text = {
        "attention_k_eq_v": target.attention_k_eq_v,
        "final_logit_softcapping": None,
        "global_head_dim": full.head_dim,
        "head_dim": sliding.head_dim,
        "hidden_size": 32,
        "intermediate_size": 64,
        "layer_types": layer_types,
        "max_position_embeddings": target.max_position_embeddings,
        "num_attention_heads": 8,
        "num_global_key_value_heads": full.num_key_value_heads if target.attention_k_eq_v else ...,
        "num_key_value_heads": sliding.num_key_value_heads,
        "num_kv_shared_layers": len(layer_types),
        "rope_parameters": target.rope_parameters,
        "sliding_window": target.sliding_window,
        "vocab_size": target.vocab_size,
        "vocab_size_per_layer_input": 0,
    }
    text = _text_fields(text | changes)
    fields = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "dtype": text["dtype"],
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        **own,
        **MEDIA_TOKENS,
    }
    with torch.device("meta"):
        model = transformers.Gemma4AssistantForCausalLM(transformers.Gemma4AssistantConfig(**copy.deepcopy(fields)))
    return write(folder, fields, _random_tensors(shapes_of(model), seed), with_tokenizer=False)


@functools.cache
def _assistant(folder):
    model, report = transformers.Gemma4AssistantForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] | report["unexpected_keys"], report
    return model.eval()


@torch.no_grad()
def assistant_logits(folder, target_folder, tokens, drafts):
    """Returns the logits [len(drafts) + 1, vocab], of which row d scores draft d, given drafts[:d].

    The target has processed tokens[:-1]. Every query is at the position of the last token, and sliding layers see the
    last window + 1 keys.
    """
    assistant, target = _assistant(folder), reference(target_folder).model
    seen = target(torch.tensor([list(tokens[:-1])]), use_cache=False, return_shared_kv_states=True)
    start = {FULL: 0, SLIDING: -assistant.config.text_config.sliding_window - 1}
    shared = {kind: tuple(part[:, :, start[kind] :] for part in seen.shared_kv_states[kind]) for kind in start}
    state, rows = seen.last_hidden_state[:, -1:], []
    for token in [tokens[-1], *drafts]:
        output = assistant(
            inputs_embeds=torch.cat([target.embed_tokens(torch.tensor([[token]])), state], dim=-1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )
        state, row = output.last_hidden_state, output.logits[0, 0]
        if (masking := assistant.masked_embedding) and masking.centroid_intermediate_top_k < masking.num_centroids:
            row[row == row.min()] = -torch.inf  # transformers gives all unscored tokens one value below the others.
        rows.append(row)
    return torch.stack(rows).numpy()
