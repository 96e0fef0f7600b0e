"""NeMo SpeechLM exports of three kinds, and their decoders and MTP heads over prompts with audio.

A  Nemotron-H, with its config inline, and the Nemotron 3.5 Transcribe tower. The audio placeholder token has no
   embedding row.
B  Nemotron-H with latent experts, with its config in llm_backbone/, and a FastConformer that encodes in chunks.
C  Qwen3 or Llama with unmerged LoRA and no head, and a FastConformer. The config only names the decoder.
"""

import functools
import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from tests.oracles import nemotron_h, perception
from tests.oracles.checkpoints import changed, random_tensors, read_tensors, target_shapes
from tests.oracles.nemotron_h import split_experts, stack_experts, within
from tests.oracles.targets import read_config, text_config
from tests.support import tiny

CONTEXT = 1024  # 80 seconds of audio
RANK, ALPHA = 4, 12
TIMESTAMP_CLASSES = 5


def _tokenizer(tag=None, has_embedding_row=True):
    tokenizer = tiny.tokenizer()
    if not has_embedding_row:
        tokenizer.add_tokens([f"<SPECIAL_{index}>" for index in range(len(tokenizer), tiny.VOCAB)], special_tokens=True)
    if tag:
        tokenizer.add_tokens([tag], special_tokens=True)
    return tokenizer


def _write_config(folder, fields):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=2))


def _nemotron_tensors(decoder, steps, packed, seed):
    tensors, stored = nemotron_h.decoder_tensors(decoder, steps, seed), {}
    for name, tensor in (stack_experts(tensors) if packed else tensors).items():
        name = name.replace("backbone.embeddings.", "model.embed_tokens.").replace("backbone.norm_f.", "model.norm.")
        name = re.sub(r"\.(A_log|D|dt_bias)$", r"._fp32_params.\1", name.replace("backbone.", "model."))
        if name.endswith(("experts.up_proj", "experts.down_proj")):
            name, tensor = name.replace("up_proj", "gate_and_up_proj") + "s", tensor.mT
        stored[f"llm.{name}"] = tensor
        if name.endswith("q_proj.weight"):
            stored[f"llm.{name.removesuffix('weight')}_extra_state"] = torch.arange(5, dtype=torch.uint8)
    return stored


def _kind_c_fields(family):
    return {
        "architectures": [{"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}[family]],
        "model_type": family,
        "bos_token_id": None,
        "eos_token_id": None,
        "head_dim": 16,
        "hidden_act": "silu",
        "hidden_size": 48,
        "intermediate_size": 80,
        "max_position_embeddings": CONTEXT,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_theta": 2000.0,
        "tie_word_embeddings": family == "qwen3",
        "torch_dtype": "float32",
        "vocab_size": tiny.VOCAB,
    }


def _kind_c_tensors(decoder, peft, seed):
    shapes = target_shapes(decoder)
    base, adapter, prefix = (".base_layer", ".default", "llm.base_model.model.") if peft else ("", "", "llm.")
    for name in [name for name in shapes if name.endswith(("q_proj.weight", "v_proj.weight"))]:
        stem, (rows, columns) = name.removesuffix(".weight"), shapes.pop(name)
        shapes[f"{stem}{base}.weight"] = (rows, columns)
        shapes[f"{stem}.lora_A{adapter}.weight"] = (RANK, columns)
        shapes[f"{stem}.lora_B{adapter}.weight"] = (rows, RANK)
    tensors = random_tensors(shapes, seed)
    table = tensors.pop("model.embed_tokens.weight")
    size = table.std()  # Embeddings are scaled to the size of audio frames, which would otherwise dominate the text.
    if "lm_head.weight" not in tensors:
        tensors["model.norm.weight"] *= size
    stored = {prefix + name: 0.2 * tensor if "lora_B" in name else tensor for name, tensor in tensors.items()}
    return stored | {"embed_tokens.weight": table / size}


def _tower(kind, hidden, seed, **options):
    """Returns the config fields and tensors of an audio tower whose frames are centred and of unit size.

    An offset shared by all frames would hide the audio and make the text repeat.
    """
    fields, tensors = (perception.transcribe if kind == "A" else perception.conformer)(hidden, seed, **options)
    frames = torch.tensor(perception.embed(perception.tower(fields, tensors), fields, tensors, perception.speech(2)))
    size = frames.var(0).mean().sqrt()
    tensors["perception.proj.weight"] /= size
    tensors["perception.proj.bias"] = (tensors["perception.proj.bias"] - frames.mean(0)) / size
    return fields, tensors


def save_export(
    folder, kind, packed=True, steps=1, repeated=True, seed=0, family="qwen3", peft=True, llm=(), tower=(), **changes
):
    """Saves a random export of kind A, B or C.

    `packed`, `steps` and `repeated` apply to kinds A and B, and `family` and `peft` to kind C. `steps` is the depth
    that the mtp block declares, or 0 for a disabled head. A repeated head stores one step whatever its depth.

    `llm` changes the decoder's config, and `tower` holds options for the tower's builder. The other keywords change
    config.json, whose dtype is that of the stored tensors.
    """
    path, llm = Path(folder), dict(llm)
    tag = "<|audioplaceholder|>" if kind == "C" else "<|audio|>"
    fields = {"audio_locator_tag": tag, "pretrained_weights": False, "freeze_params": [], "optimizer": {"lr": 5e-4}}
    if kind == "C":
        decoder = changed(_kind_c_fields(family), llm)
        tensors = _kind_c_tensors(decoder, peft, seed)
        source = path.resolve().with_name(f"{path.name}-llm")
        _write_config(source, decoder)
        # As on the hub, this tokenizer lacks the audio placeholder, which NeMo adds on loading.
        _tokenizer().save_pretrained(source)
        lora = {"r": RANK, "lora_alpha": ALPHA, "task_type": "CAUSAL_LM"} if peft else {"dim": RANK, "alpha": ALPHA}
        fields |= {
            "pretrained_llm": str(source),
            "prompt_format": "qwen" if family == "qwen3" else "llama3",
            "lora": lora | {"target_modules": ["q_proj", "v_proj"]},
        }
    else:
        stored_steps = min(steps, 1) if repeated else steps
        defaults = {"steps": stored_steps, "latent": kind == "B", "max_position_embeddings": CONTEXT}
        decoder = nemotron_h.decoder_fields(**defaults | llm)
        tensors = _nemotron_tensors(decoder, stored_steps, packed, seed)
        _tokenizer(tag, has_embedding_row=kind == "B").save_pretrained(path)
        fields |= {
            "model_type": "nemo_speechlm",
            "pretrained_llm": "example/nemotron-h",
            "prompt_format": "nemotron-nano-v3",
            "mtp": {
                "enabled": steps > 0,
                "num_nextn_predict_layers": max(steps, 1),
                "use_repeated_layer": repeated,
                "hybrid_override_pattern": llm.get("head_pattern", "*E"),
            },
        }
    if kind == "A":
        fields |= {"architectures": ["Nemotron3_5TranscribeForConditionalGeneration"], "llm_config": decoder}
        timing = {"decoder_layers.0": TIMESTAMP_CLASSES, "transformer.final_norm": 16, "upsample": 16}
        tensors |= {f"ctc_timestamp.decoder.{name}.bias": torch.ones(size) for name, size in timing.items()}
    if kind == "B":  # Both legacy switches say the opposite of the mtp block.
        text_config(decoder | {"num_nextn_predict_layers": int(not steps)}).save_pretrained(path / "llm_backbone")
        fields |= {"architectures": ["NeMoSpeechLMForConditionalGeneration"], "compute_mtp": not steps}
    tower_fields, tower_tensors = _tower(kind, decoder["hidden_size"], seed, **dict(tower))
    fields = changed(tower_fields | fields | {"dtype": "float32"}, changes)
    _write_config(path, fields)
    dtype, stored = getattr(torch, fields.get("dtype", "float32")), {}
    for name, tensor in (tensors | tower_tensors).items():
        exact = "_fp32_params" in name or not tensor.is_floating_point()
        stored[name] = tensor.to(tensor.dtype if exact else dtype, copy=True).contiguous()
    save_file(stored, path / "model.safetensors", metadata={"format": "pt"})
    return folder


def decoder_fields(folder):
    fields, backbone = read_config(folder), Path(folder) / "llm_backbone"
    if backbone.exists():
        return transformers.AutoConfig.from_pretrained(backbone).to_dict()
    return fields.get("llm_config") or read_config(fields["pretrained_llm"])


@functools.cache
def tokenizer(folder):
    """Returns the export's tokenizer, or else its decoder's, with the audio placeholder. Callers share it."""
    fields = read_config(folder)
    source = folder if (Path(folder) / "tokenizer.json").exists() else fields["pretrained_llm"]
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    loaded.add_tokens([fields["audio_locator_tag"]], special_tokens=True)
    return loaded


@functools.cache
def placeholder(folder):
    return tokenizer(folder).convert_tokens_to_ids(read_config(folder)["audio_locator_tag"])


def published_tensors(tensors):
    """Converts Nemotron-H tensors from the layout of nemo-automodel's state dict to the published layout."""
    renamed = {}
    for name, tensor in tensors.items():
        name = name.replace("model.embed_tokens.", "model.embeddings.").replace("model.norm.", "model.norm_f.")
        name = re.sub(r"^model\.", "backbone.", name).replace("._fp32_params", "")
        if name.endswith("_projs"):
            name, tensor = name.replace("gate_and_", "").removesuffix("s"), tensor.mT.contiguous()
        if not name.endswith("_extra_state"):
            renamed[name] = tensor
    return split_experts(renamed)


def _merge_lora(tensors, lora):
    tensors = {re.sub(r"\.base_layer|\.default", "", name): tensor.float() for name, tensor in tensors.items()}
    for stem in [name.removesuffix("lora_A.weight") for name in tensors if name.endswith("lora_A.weight")]:
        down, up = tensors.pop(f"{stem}lora_A.weight"), tensors.pop(f"{stem}lora_B.weight")
        scale = lora.get("lora_alpha", lora.get("alpha")) / len(down)
        tensors[f"{stem}weight"] = tensors[f"{stem}weight"] + scale * up @ down
    return tensors


@functools.cache
def decoder(folder):
    """Returns the text model in float32, with LoRA merged. It is shared between callers, so do not change it."""
    fields, stored = decoder_fields(folder), read_tensors(folder)
    tensors = within(stored, "llm.base_model.model.") or within(stored, "llm.")
    if fields["model_type"] == "nemotron_h":
        tensors = stack_experts(published_tensors(tensors))
        tensors = {name.replace("backbone.", "model."): t for name, t in tensors.items() if not name.startswith("mtp.")}
    else:
        tensors = _merge_lora(tensors, read_config(folder).get("lora"))
        tensors["model.embed_tokens.weight"] = stored["embed_tokens.weight"]
        tensors.setdefault("lm_head.weight", stored["embed_tokens.weight"])
    model = transformers.AutoModelForCausalLM.from_config(
        text_config(fields), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    model.load_state_dict(tensors)
    return model.eval()


@functools.cache
def _head(folder):
    return nemotron_h.build_head(decoder_fields(folder), published_tensors(within(read_tensors(folder), "llm.")))


@functools.cache
def _frames_of_bytes(folder, samples):
    return torch.tensor(np.asarray(perception.audio_embeddings(folder, np.frombuffer(samples, np.float32).copy())))


def _frames(folder, clip):
    return _frames_of_bytes(folder, np.asarray(clip, np.float32).tobytes())


def _layout(folder, tokens, clips):
    """Returns the token id of each position, and whether the position holds audio.

    An audio placeholder after that of the last clip counts as a generated token.
    """
    ids, audio, remaining_clips = [], [], list(clips)
    for token in tokens:
        is_audio = bool(token == placeholder(folder) and remaining_clips)
        count = len(_frames(folder, remaining_clips.pop(0))) if is_audio else 1
        ids += [int(token)] * count
        audio += [is_audio] * count
    assert not remaining_clips, "there are more clips than audio placeholders"
    return torch.tensor(ids), torch.tensor(audio)


def expand(folder, tokens, clips):
    """Returns the tokens with each clip's audio placeholder repeated once for every frame."""
    return _layout(folder, tokens, clips)[0].tolist()


def _embeddings(folder, tokens, clips):
    """Returns the embeddings [positions, hidden] twice: with audio frames, and with that of token 0 in their place."""
    ids, audio = _layout(folder, tokens, clips)
    without_audio = decoder(folder).get_input_embeddings()(ids.masked_fill(audio, 0))
    with_audio = without_audio.clone()
    if len(clips):
        with_audio[audio] = torch.cat([_frames(folder, clip) for clip in clips])
    return with_audio, without_audio


@torch.no_grad()
def logits(folder, tokens, clips=()):
    """Returns the logits [positions, vocab] from one teacher-forced pass.

    The tokens hold one audio placeholder for each clip of 16 kHz samples.
    """
    with_audio, _ = _embeddings(folder, tokens, clips)
    return decoder(folder)(inputs_embeds=with_audio[None], use_cache=False).logits[0].numpy()


@torch.no_grad()
def head_logits(folder, tokens, clips, drafts, placeholders=False):
    """Computes `nemotron_h.head_logits` for a prompt with audio.

    With `placeholders`, the head gets the embedding of token 0 where the target gets audio.
    """
    with_audio, without_audio = _embeddings(folder, tokens, clips)
    return nemotron_h.chain_logits(
        decoder(folder), _head(folder), with_audio, drafts, without_audio if placeholders else with_audio
    )


@functools.cache
def transformers_model(folder):
    """Loads an export of kind A with transformers' own conversion. Its word-timing head is left random."""
    fields = read_config(folder)
    config = transformers.Nemotron3_5TranscribeConfig(
        audio_config=perception.transformers_audio_config(fields),
        text_config=text_config(fields["llm_config"]),
        audio_token_id=placeholder(folder),
        word_timestamp_config={
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "vocab_size": TIMESTAMP_CLASSES,
            "blank_token_id": TIMESTAMP_CLASSES - 1,
        },
    )
    model, report = transformers.Nemotron3_5TranscribeForConditionalGeneration.from_pretrained(
        folder, config=config, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert all("word_timestamp" in name for name in report["missing_keys"]), report
    return model.eval()


def _extractor(folder):
    fields = read_config(folder)
    bins, dtype = fields["perception"]["preprocessor"]["features"], fields.get("dtype", "float32")
    return transformers.NemotronAsrStreamingFeatureExtractor(bins, mel_filters_dtype=dtype)


def transformers_greedy(folder, tokens, clips, count):
    """Returns the next `count` token ids from the `generate` method of `transformers_model`."""
    model, ids, audio = transformers_model(folder), torch.tensor([expand(folder, tokens, clips)]), {}
    if len(clips):
        features = _extractor(folder)(list(clips), sampling_rate=16000, return_tensors="pt")
        padding = -features["input_features"].shape[1] % 8
        audio["input_features"] = torch.nn.functional.pad(features["input_features"], (0, 0, 0, padding))
        audio["input_features_mask"] = torch.nn.functional.pad(features["attention_mask"], (0, padding))
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **audio, **options)[0, ids.shape[1] :].tolist()


def save_as_transformers(folder, export):
    """Saves an export of kind A with `save_pretrained`, which leaves out the MTP head."""
    transformers_model(export).save_pretrained(folder)
    tokenizer(export).save_pretrained(folder)
    return folder
