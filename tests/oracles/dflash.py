"""DFlash drafts in the original layout. The oracle is MuseGlimmerAssistantModel, which has the same architecture."""

import functools

import torch
import transformers

from tests.oracles.checkpoints import changed, random_tensors, read_tensors, shapes_of, write
from tests.oracles.targets import read_config, reference

MASK = 260
RENAMED = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}


def _taps(fields):
    """Returns the target layers whose outputs the draft reads."""
    settings = fields | fields.get("dflash_config", {})
    if (listed := settings.get("target_layer_ids")) is not None:
        return listed
    if (inputs := settings.get("layer_ids")) is not None:
        return [index - 1 for index in inputs]
    depth, count = fields["num_target_layers"], fields["num_hidden_layers"]
    return [depth // 2] if count == 1 else [round(1 + j * (depth - 4) / (count - 1)) for j in range(count)]


def build(fields):
    assert not fields.get("attention_bias"), "the transformers model has no biases"
    copied = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    copied += ["head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings"]
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    config = transformers.MuseGlimmerAssistantConfig(
        **{name: fields[name] for name in copied},
        layer_types=fields.get("layer_types") or ["full_attention"] * fields["num_hidden_layers"],
        rope_parameters={"rope_type": "default", "rope_theta": fields.get("rope_theta")} | rope,
        target_layer_ids=[*range(len(_taps(fields)))],  # The model uses only their number.
        attn_implementation="eager",
    )
    return transformers.MuseGlimmerAssistantModel(config).eval()


def save_dflash(folder, target_folder, block_size=5, seed=1, **changes):
    """Saves a random DFlash draft for the target.

    A dflash_config among the changes replaces the whole default one. Sliding layers get a window of 8.
    """
    target = reference(target_folder).config
    depth = changes.get("num_hidden_layers", len(changes.get("layer_types", range(2))))
    sliding = "sliding_attention" in changes.get("layer_types", [])
    fields = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "block_size": block_size,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": sorted({0, target.num_hidden_layers - 2})},
        "dtype": "float32",
        "eos_token_id": None,
        "head_dim": 32 if getattr(target.per_layer_config[0], "head_dim", None) == 16 else 16,
        "hidden_act": "silu",
        "hidden_size": target.hidden_size,
        "intermediate_size": 64,
        "layer_types": ["full_attention"] * depth,
        "max_position_embeddings": target.max_position_embeddings,
        "max_window_layers": depth,
        "num_attention_heads": 4,
        "num_hidden_layers": depth,
        "num_key_value_heads": 2,
        "num_target_layers": target.num_hidden_layers,
        "rms_norm_eps": 1e-6,
        "rope_scaling": None,
        "rope_theta": 300,
        "sliding_window": 8 if sliding else None,
        "tie_word_embeddings": False,
        "use_cache": True,
        "use_sliding_window": sliding,
        "vocab_size": target.vocab_size,
    }
    fields = changed(fields, changes)
    shapes = shapes_of(build(fields))
    for stored, name in RENAMED.items():
        shapes[stored] = shapes.pop(name)
    tensors = random_tensors(shapes, seed)
    for name, tensor in tensors.items():
        # Mask tokens differ only by position, so attention must be sharp to tell them apart.
        if name.endswith("q_norm.weight"):
            tensor *= 2
    return write(folder, fields, tensors, with_tokenizer=False)


@functools.cache
def load(folder):
    """Returns a draft's settings and its backbone. The tensors that DSpark and DFlash 2 add are left out."""
    fields = read_config(folder)
    model, tensors = build(fields), {RENAMED.get(name, name): one for name, one in read_tensors(folder).items()}
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return fields | fields.get("dflash_config", {}), model


@torch.no_grad()
def block_states(folder, target_folder, tokens, default_scale=None):
    """Returns the normalised hidden states [block_size, hidden] of the block that starts with the last token.

    The target has processed tokens[:-1]. In a sliding layer, a query sees the keys less than a window away, and those
    after it only if `is_causal` is false. The embeddings have the target's own scale if no other is given.
    """
    (settings, draft), target = load(folder), reference(target_folder)
    taps = _taps(settings)
    assert all(-1 <= tap < target.config.num_hidden_layers - 1 for tap in taps), "the last state is normalised"
    states = target.model(torch.tensor([list(tokens[:-1])]), use_cache=False, output_hidden_states=True).hidden_states
    block = [tokens[-1], *[settings["mask_token_id"]] * (settings["block_size"] - 1)]

    keys = torch.arange(len(tokens) - 1 + len(block))
    masks = {"full_attention": None}
    if "sliding_attention" in draft.config.layer_types:
        distance = keys[-len(block) :, None] - keys
        visible = ((distance >= 0) | (settings.get("is_causal") is False)) & (
            distance.abs() < settings["sliding_window"]
        )
        masks["sliding_attention"] = torch.where(visible, 0.0, -torch.inf)[None, None]
    embedding, scale = target.get_input_embeddings(), settings.get("input_embedding_scale", default_scale)
    # Calling the module applies Gemma's scale, and reading its weight does not.
    embedded = embedding.weight[None, block] * scale if scale else embedding(torch.tensor([block]))
    own = read_tensors(folder).get("embed_tokens.weight")
    output = draft(
        noise_embeds=embedded if own is None else own[None, block],
        context_hidden_states=torch.cat([states[tap + 1] for tap in taps], dim=-1),
        attention_mask=masks,
        position_ids=keys[None],
        use_cache=False,
    )
    return output.last_hidden_state[0]


def scaled(logits, settings):
    logits, cap = logits * settings.get("output_multiplier", 1), settings.get("final_logit_softcapping")
    return cap * torch.tanh(logits / cap) if cap else logits


@torch.no_grad()
def dflash_logits(folder, target_folder, tokens):
    """Returns the logits [block_size - 1, vocab] of the positions after the last token."""
    return scaled(
        reference(target_folder).lm_head(block_states(folder, target_folder, tokens)[1:]), load(folder)[0]
    ).numpy()
