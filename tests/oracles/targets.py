"""Loads any target folder as a transformers model."""

import copy
import functools
import json
from pathlib import Path

import torch
import transformers

NOT_TEXT = ("mtp.", "model.mtp_layers.", "model.visual.", "model.vision_tower.", "model.audio_tower.")
NOT_TEXT += ("model.embed_vision.", "model.embed_audio.", "vision_tower.", "multi_modal_projector.")
NOT_TEXT += ("model.multi_modal_projector.",)
READ_AS = {"mimo": "qwen2", "kimi_k2": "deepseek_v3"}
TEXT_PREFIXES = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def text_config(fields):
    """Returns the transformers config of the text model that a config.json describes."""
    fields = copy.deepcopy(fields.get("text_config", fields))
    family = fields.pop("model_type")
    if family == "mistral" and "layer_types" in fields:  # `AutoConfig.from_pretrained` has this rule.
        family = "ministral"
    return transformers.AutoConfig.for_model(READ_AS.get(family, family), **fields)


@functools.cache
def reference(folder):
    """Returns the text model of a target folder, in float32. It is shared between callers, so do not change it."""
    fields = read_config(folder)
    is_mxfp4 = fields.get("quantization_config", {}).get("quant_method") == "mxfp4"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=text_config(fields),
        key_mapping=TEXT_PREFIXES if "text_config" in fields else None,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        quantization_config=transformers.Mxfp4Config(dequantize=True) if is_mxfp4 else None,
    )
    assert not report["missing_keys"], report
    head = (f"model.layers.{model.config.num_hidden_layers + step}." for step in range(2))
    unused = (*NOT_TEXT, *head) if fields.get("num_nextn_predict_layers") else NOT_TEXT
    assert all(name.startswith(unused) for name in report["unexpected_keys"]), report
    return model.float().eval()  # MXFP4 is always unpacked to bfloat16, which holds it exactly.


@torch.no_grad()
def target_logits(folder, tokens):
    """Returns the logits [len(tokens), vocab] from one teacher-forced pass."""
    return reference(folder)(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()
