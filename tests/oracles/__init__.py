"""Tiny random checkpoints of several families, and transformers as their oracle. Nothing here calls jaxspec."""

import functools

import torch
import transformers

from tests.oracles.checkpoints import read_config, text_config

NOT_TEXT = ("mtp.", "model.mtp_layers.", "model.visual.", "model.vision_tower.", "model.audio_tower.")
NOT_TEXT += ("model.embed_vision.", "model.embed_audio.")


@functools.cache
def reference(folder):
    """The text model of a target folder, in float32. It is shared between callers: do not change it."""
    fields = read_config(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=text_config(fields),
        key_mapping={r"^model\.language_model\.": "model."} if "text_config" in fields else None,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    assert all(name.startswith(NOT_TEXT) for name in report["unexpected_keys"]), report
    return model.eval()


@torch.no_grad()
def target_logits(folder, tokens):
    """[len(tokens), vocab], from one teacher-forced pass."""
    return reference(folder)(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()
