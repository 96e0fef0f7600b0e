"""Makes random tensors, and writes them as checkpoints."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.oracles.targets import text_config
from tests.support import tiny


def changed(fields, changes):
    """Returns the fields with the changes applied. A field that is set to ... is removed."""
    return {name: value for name, value in (fields | changes).items() if value is not ...}


def read_tensors(folder):
    return load_file(Path(folder) / "model.safetensors")


def shapes_of(model):
    """Returns the shape of each tensor that a checkpoint of this model stores, by name."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if getattr(model.config, "tie_word_embeddings", False):
        shapes.pop("lm_head.weight", None)
    return shapes


def target_shapes(fields):
    with torch.device("meta"):
        return shapes_of(transformers.AutoModelForCausalLM.from_config(text_config(fields)))


def random_tensors(shapes, seed, gain_offset=0):
    """Returns random weights that keep activations near unit size. Norms multiply by gain_offset + weight."""
    generator = torch.Generator().manual_seed(seed)
    tied = "lm_head.weight" not in shapes

    def draw(name, shape):
        if name.endswith("token_ordering"):
            return torch.randperm(shape[0], generator=generator)
        noise = torch.randn(shape, generator=generator)
        gain = (0.25 * noise).exp()
        if name.endswith("A_log"):  # The heads' states decay over about 200 tokens down to about 2.
            return torch.linspace(-5, -0.5, shape[0]) + 0.2 * noise
        if name.endswith("bias"):
            return (0.5 if name.endswith("dt_bias") else 0.2) * noise
        if name.endswith("layer_scalar"):  # The scalar is never close to 1, so omitting it would show.
            return 0.75 + 0.15 * noise.tanh()
        if name.endswith("embed_tokens.weight") and not tied:
            return 0.5 * noise
        if len(shape) > 1:
            return noise / shape[-1] ** 0.5
        if name == "model.norm.weight" and tied:  # With positive gains, a tied head keeps repeating its input.
            gain[::2] *= -1
        return gain if name.endswith("linear_attn.norm.weight") else gain - gain_offset

    return {name: draw(name, shape) for name, shape in shapes.items()}


def under_language_model(tensors):
    """Renames a text model's tensors as a multimodal checkpoint names them."""
    return {
        f"model.language_model.{name.removeprefix('model.')}" if name.startswith("model.") else name: tensor
        for name, tensor in tensors.items()
    }


def write(folder, fields, tensors, with_tokenizer=True):
    """Writes a checkpoint, with its tensors in the dtype that the config names."""
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    text = fields.get("text_config", fields)
    dtype = getattr(torch, text.get("dtype") or text.get("torch_dtype") or "float32")
    stored = {name: t.to(dtype if t.is_floating_point() else t.dtype, copy=True) for name, t in tensors.items()}
    save_file(stored, path / "model.safetensors", metadata={"format": "pt"})
    (path / "config.json").write_text(json.dumps(fields, indent=2))
    if with_tokenizer:
        special = {name: text[name] for name in ("bos_token_id", "eos_token_id") if text.get(name) is not None}
        (path / "generation_config.json").write_text(json.dumps(special))
        tiny.tokenizer().save_pretrained(path)
    return folder
