"""EAGLE-3 drafts in the original layout. The oracle wires up transformers' own decoder layer."""

import functools

import torch
import transformers

from tests.oracles.checkpoints import changed, random_tensors, read_tensors, write
from tests.oracles.targets import read_config, reference, text_config


def build(fields):
    """Returns a one-layer transformers model with EAGLE-3's further modules."""
    model = transformers.AutoModel.from_config(text_config(fields), attn_implementation="eager", dtype=torch.float32)
    hidden, layer = model.config.hidden_size, model.layers[0]
    for name in ("q_proj", "k_proj", "v_proj"):
        narrow = getattr(layer.self_attn, name)
        setattr(layer.self_attn, name, torch.nn.Linear(2 * hidden, narrow.out_features, narrow.bias is not None))
    layer.hidden_norm = type(model.norm)(hidden, model.config.rms_norm_eps)
    model.fc = torch.nn.Linear(3 * hidden, hidden, bias=False)
    del model.embed_tokens
    return model.eval()


def save_eagle3(folder, target_folder, **changes):
    """Saves a random draft with the target's model type, which has no embedding and no LM head."""
    own = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "layer_types": ...}
    fields = changed(read_config(target_folder), own | changes)
    shapes = {name.replace("layers.0.", "midlayer."): t.shape for name, t in build(fields).state_dict().items()}
    return write(folder, fields, random_tensors(shapes, seed=1), with_tokenizer=False)


@functools.cache
def _draft(folder, target_folder):
    model, target = build(read_config(folder)), reference(target_folder)
    tensors = {name.replace("midlayer.", "layers.0."): tensor.float() for name, tensor in read_tensors(folder).items()}
    embedding = tensors.pop("embed_tokens.weight", target.model.embed_tokens.weight)
    head = tensors.pop("lm_head.weight", target.lm_head.weight)
    model.load_state_dict(tensors)
    return model, embedding, head


@torch.no_grad()
def eagle3_logits(folder, target_folder, taps, tokens, drafts):
    """Returns the logits [vocab] of the draft that follows `drafts`. The target has processed tokens[:-1]."""
    model, embedding, head = _draft(folder, target_folder)
    before_norm = []  # transformers' last hidden state comes after the final norm.
    hook = reference(target_folder).model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.extend(inputs))
    target = reference(target_folder).model(torch.tensor([tokens[:-1]]), use_cache=False, output_hidden_states=True)
    hook.remove()
    residuals = *target.hidden_states[:-1], *before_norm
    states, layer = model.fc(torch.cat([residuals[tap] for tap in taps], dim=-1)), model.layers[0]
    for count in range(len(drafts) + 1):
        following = [*tokens[1:], *drafts[:count]]
        joined = torch.cat([layer.input_layernorm(embedding[None, following]), layer.hidden_norm(states)], dim=-1)
        angles = model.rotary_emb(states, torch.arange(len(following))[None])
        mask = torch.full((1, 1, len(following), len(following)), -torch.inf).triu(1)
        x = states + layer.self_attn(joined, position_embeddings=angles, attention_mask=mask)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        states = torch.cat([states, x[:, -1:]], dim=1)
    return (model.norm(x[0, -1]) @ head.T).numpy()
