"""Synthesised speech, tiny audio encoders in the layout of a NeMo export, and their embeddings from transformers."""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.nemotron3_5_transcribe.modeling_nemotron3_5_transcribe import normalize_per_feature

from tests.oracles.checkpoints import random_tensors, read_tensors

RATE, HOP = 16000, 160
MODULES = "nemo.collections.asr.modules."
IDENTITY = "nemo.collections.speechlm2.modules.perception.IdentityConnector"
FILTERS, WINDOW = "perception.preprocessor.featurizer.fb", "perception.preprocessor.featurizer.window"
SORTFORMER = "perception.encoder.diarization_model.sortformer_modules."

VOWELS = np.array([(730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410)])
VOICES = (110, 1.0), (205, 1.17)  # Each voice has a pitch in hertz and a scale for its formants.
MAX_HERTZ = 7000  # No tone is higher, so every sample rate from 16 kHz up gives the same signal.

# Each pair holds a part of a tensor name in NeMo and in transformers. They are replaced in order, in either direction.
TRANSCRIBE_NAMES = [
    (".diarization_model.encoder.", ".diarization_model.model.audio_tower."),
    (".sortformer_modules.encoder_proj.", ".model.proj."),
    (".sortformer_modules.subpixel_upsample.", ".model.upsampler.conv."),
    (".sortformer_modules.first_hidden_to_hidden.", ".classifier.dense."),
    (".sortformer_modules.single_hidden_to_spks.", ".classifier.out_proj."),
    (".sortformer_modules.learnable_sil_emb", ".silence_embeds"),
    (".diar_norm.", ".speaker_norm."),
    (".pre_encode.proj.", ".embedder.projection."),
    (".embed_norm.", ".input_layer_norm."),
    (".final_norm.", ".layer_norm."),
    (".norm1.", ".layer_norm1."),
    (".norm2.", ".layer_norm2."),
    (".attn.out_proj.", ".self_attn.o_proj."),
    (".attn.", ".self_attn."),
    (".ffn.net.0.", ".mlp.fc1."),
    (".ffn.net.3.", ".mlp.fc2."),
]
CONFORMER_NAMES = [
    (".pre_encode.conv.", ".subsampling.layers."),
    (".pre_encode.out.", ".subsampling.linear."),
    (".modality_adapter.pre_encode.", ".modality_adapter.subsampling."),
    *((f".linear_{part}.", f".{part}_proj.") for part in "qkv"),
    (".linear_out.", ".o_proj."),
    (".linear_pos.", ".relative_k_proj."),
    (".pos_bias_", ".bias_"),
    (".conv.batch_norm.", ".conv.norm."),
]


def speech(seconds, seed=0, rate=RATE):
    """Returns float32 samples of two voices that take turns. A syllable is a hiss and a vowel gliding into another."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate)) / rate

    def noise(at, hertz):
        period = 1 / 5  # Tones on a 5 Hz grid sound like noise, and one period of them serves for any length.
        tones, phases = np.round(hertz * period) / period, rng.uniform(0, 2 * np.pi, len(hertz))
        cycle = np.sin(2 * np.pi * at[: round(period * rate), None] * tones + phases).sum(1)
        return np.resize(cycle, len(at)) / np.sqrt(len(hertz))

    room_noise = noise(times, rng.uniform(20, MAX_HERTZ, 600))
    signal = 2e-3 * room_noise * (1 + 0.3 * np.sin(2 * np.pi * 0.73 * times))
    start, turn = 0.0, 0
    while start < seconds:
        pitch, scale = VOICES[turn % 2]
        for _ in range(rng.integers(2, 6)):
            duration, tone = rng.uniform(0.14, 0.3), pitch * rng.uniform(0.9, 1.15)
            first, last = scale * VOWELS[rng.integers(len(VOWELS), size=2)]
            span = slice(*np.searchsorted(times, [start, start + duration]))
            at = times[span] - start
            progress, harmonics = at / duration, np.arange(1, int(4500 / tone))
            gains = [
                (1 / (1 + ((tone * harmonics[:, None] - formants) / 90) ** 2) / [1, 2, 4]).sum(1)
                for formants in (first, last)
            ]
            waves = np.sin(2 * np.pi * tone * (at * (1 - 0.04 * progress))[:, None] * harmonics)
            vowel = (1 - progress) * (waves @ gains[0]) + progress * (waves @ gains[1])
            hiss = noise(at, rng.uniform(rng.uniform(2000, 5000), MAX_HERTZ, 40))
            signal[span] += np.sin(np.pi * progress) ** 2 * (0.15 * vowel + 0.3 * np.exp(-12 * progress) * hiss)
            start += duration + rng.uniform(0, 0.04)
        start, turn = start + rng.uniform(0.1, 0.35), turn + 1
    return signal.astype(np.float32)


def merged(fields, changes):
    """Returns the fields with the changes merged in, also in nested dicts. A field that is set to ... is removed."""
    result = dict(fields)
    for name, value in changes.items():
        both_blocks = isinstance(value, dict) and isinstance(fields.get(name), dict)
        result[name] = merged(fields[name], value) if both_blocks else value
    return {name: value for name, value in result.items() if value is not ...}


def _preprocessor(bins):
    return {
        "_target_": MODULES + "AudioToMelSpectrogramPreprocessor",
        "sample_rate": RATE,
        "normalize": "per_feature",
        "window_size": 0.025,
        "window_stride": 0.01,
        "window": "hann",
        "features": bins,
        "n_fft": 512,
        "log": True,
        "frame_splicing": 1,
        "dither": 1e-5,
        "pad_to": 0,
        "pad_value": 0.0,
    }


def transcribe_fields(hidden, bins=32, **changes):
    """Returns the config of a Transcribe tower with windows of 1.28 s. `changes` go to `pe_encoder_config`."""
    shared = {
        "_target_": MODULES + "TransformerEncoder",
        "feat_in": bins,
        "n_layers": 2,
        "n_heads": 2,
        "ff_expansion": 2,
        "subsampling": "feature_stacking",
        "subsampling_factor": 8,
        "qkv_bias": False,
        "pre_block_norm": True,
        "self_attention_model": "rope",
        "attn_mode": "full",
        "rope_base": 10000.0,
    }
    sortformer = {
        "num_spks": 4,
        "fc_d_model": 24,
        "tf_d_model": 16,
        "spkcache_sil_frames_per_spk": 1,
        "pred_score_threshold": 0.25,
        "scores_boost_latest": 0.05,
        "strong_boost_rate": 0.75,
        "weak_boost_rate": 1.5,
        "min_pos_scores_rate": 0.5,
        "use_learnable_sil_emb": True,
    }
    experts = {
        "asr_encoder_type": "transformer",
        "asr_encoder_cfg": shared | {"d_model": 32, "qk_norm": True, "rotary_fraction": 0.5},
        "diarization_model_cfg": {
            "high_resolution": True,
            "encoder": shared | {"d_model": 24, "qk_norm": False, "rotary_fraction": 1.0},
            "sortformer_modules": sortformer,
        },
        "asr_normalize_type": "per_feature",
        "diar_normalize_type": "NA",
        "speaker_feature_mode": "thresholded",
        "speaker_activity_threshold": 0.5,
        "spk_kernel_scale": 1.0,
        "online_inference_length": 16,
        "chunk_left_context": 3,
        "chunk_right_context": 2,
        "diar_fifo_len": 5,
        "diar_spkcache_update_period": 9,
        "diar_spkcache_len": 20,
    }
    experts = merged(experts, changes)
    perception = {
        "preprocessor": _preprocessor(bins),
        "encoder": experts["asr_encoder_cfg"],
        "modality_adapter": {"_target_": IDENTITY, "d_model": experts["asr_encoder_cfg"]["d_model"]},
        "output_dim": hidden,
    }
    # Only training cuts this tower's audio into chunks, so the field must change nothing.
    return {"perception": perception, "pe_encoder_config": experts, "encoder_chunk_size_seconds": 2.0}


def conformer_fields(hidden, adapter="identity", bins=32, encoder_chunk_size_seconds=2.0, **changes):
    """Returns the config of a FastConformer tower with chunks of 2 s. `changes` go to `perception.encoder`."""
    shared = {"_target_": MODULES + "ConformerEncoder", "feat_out": -1, "self_attention_model": "rel_pos"}
    shared |= {"att_context_size": [-1, -1], "conv_norm_type": "batch_norm", "n_heads": 2, "ff_expansion_factor": 2}
    encoder = {"feat_in": bins, "n_layers": 2, "d_model": 32, "conv_kernel_size": 9, "xscaling": False}
    encoder |= {"subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 8}
    encoder = merged(shared | encoder, changes)
    width = encoder["d_model"]
    adapters = {
        "identity": {"_target_": IDENTITY, "d_model": width},
        "conformer": shared
        | {"feat_in": width, "n_layers": 1, "d_model": 24, "conv_kernel_size": 5, "subsampling_factor": 1},
    }
    perception = {"preprocessor": _preprocessor(bins), "encoder": encoder, "modality_adapter": adapters[adapter]}
    return {"perception": perception | {"output_dim": hidden}, "encoder_chunk_size_seconds": encoder_chunk_size_seconds}


def transcribe(hidden, seed=0, **changes):
    """Returns the config fields and the tensors of a Nemotron 3.5 Transcribe tower."""
    fields = transcribe_fields(hidden, **changes)
    tensors = _random_tower(fields, seed)
    # Unnormalised log-mels share a large offset, which would hide the differences between frames.
    stacking = tensors["perception.encoder.diarization_model.encoder.pre_encode.proj.weight"]
    stacking -= stacking.mean(1, keepdim=True)
    # The 8 frames that are upsampled from one position get similar weights, as they would after training.
    upsample = tensors[SORTFORMER + "subpixel_upsample.weight"]
    upsample.copy_(upsample[: upsample.shape[1]].repeat(8, 1, 1) + 0.3 * upsample)
    # Each speaker is made active in about a third of the positions, and seldom by a narrow margin.
    with torch.no_grad():
        logits = tower(fields, tensors).encoder(*_padded(*log_mel(fields, tensors, speech(4, seed)))).speaker_logits[0]
    gain = 3 / logits.std(0)
    weight, bias = (tensors[f"{SORTFORMER}single_hidden_to_spks.{name}"] for name in ("weight", "bias"))
    weight *= gain[:, None]
    bias.copy_(gain * (bias - logits.quantile(0.67, dim=0)))
    speakers, width = weight.shape
    unused = {"hidden_to_spks.weight": torch.ones(speakers, 2 * width), "hidden_to_spks.bias": torch.ones(speakers)}
    return fields, tensors | {SORTFORMER + name: tensor for name, tensor in unused.items()}


def conformer(hidden, seed=0, adapter="identity", **changes):
    """Returns the config fields and the tensors of a FastConformer tower."""
    fields = conformer_fields(hidden, adapter, **changes)
    return fields, _random_tower(fields, seed)


def _random_tower(fields, seed):
    with torch.device("meta"):
        state = empty_tower(fields).state_dict(prefix="perception.")
    shapes = {}
    for name, tensor in state.items():
        for nemo, upstream in _names(fields):
            name = name.replace(upstream, nemo)
        if name.endswith(".attn.q_proj.weight"):
            shapes[name.replace("q_proj", "w_qkv")] = (3 * len(tensor), tensor.shape[1])
        elif not re.search(r"\.attn\.[kv]_proj", name):
            shapes[name] = tuple(tensor.shape)
    tensors = random_tensors(shapes, seed)
    for name, tensor in tensors.items():
        if name.endswith("num_batches_tracked"):
            tensors[name] = torch.tensor(1000)
        elif name.endswith(("running_mean", "learnable_sil_emb")):
            tensors[name] = tensor.log()
        elif tensor.ndim > 2:
            tensors[name] = tensor * (tensor.shape[-1] / tensor[0].numel()) ** 0.5
        if ".pre_encode.conv." in name:  # Five biases and three ReLUs would otherwise erase most of the audio.
            tensors[name] *= 0.25 if name.endswith("bias") else 1.6
    filters = transformers.ParakeetFeatureExtractor(fields["perception"]["preprocessor"]["features"]).mel_filters
    return tensors | {FILTERS: filters[None], WINDOW: torch.hann_window(400, periodic=False)}


def transformers_audio_config(fields):
    """Returns the `audio_config` of Nemotron3_5TranscribeConfig for NeMo's `pe_encoder_config`."""
    experts = fields["pe_encoder_config"]
    diarizer = experts["diarization_model_cfg"]
    head = diarizer["sortformer_modules"]

    def encoder(block):
        rope = {"rope_theta": block["rope_base"], "partial_rotary_factor": block["rotary_fraction"]}
        return {
            "num_mel_bins": block["feat_in"],
            "hidden_size": block["d_model"],
            "intermediate_size": int(block["d_model"] * block["ff_expansion"]),
            "num_hidden_layers": block["n_layers"],
            "num_attention_heads": block["n_heads"],
            "rope_parameters": {"rope_type": "default", **rope},
        }

    return {
        "asr_config": encoder(experts["asr_encoder_cfg"]),
        "speaker_activity_threshold": experts["speaker_activity_threshold"],
        "diarization_config": {
            "model_type": "nemotron3_diarization",
            "audio_config": encoder(diarizer["encoder"]),
            "head_config": {
                "hidden_size": head["tf_d_model"],
                "num_speakers": head["num_spks"],
                "audio_hidden_size": head["fc_d_model"],
            },
            "streaming_config": {
                "num_speakers": head["num_spks"],
                "speaker_cache_length": experts["diar_spkcache_len"],
                "speaker_cache_silence_frames_per_speaker": head["spkcache_sil_frames_per_spk"],
                "prediction_score_threshold": head["pred_score_threshold"],
                "latest_frames_score_boost": head["scores_boost_latest"],
                "strong_boost_rate": head["strong_boost_rate"],
                "weak_boost_rate": head["weak_boost_rate"],
                "min_positive_scores_rate": head["min_pos_scores_rate"],
            },
            "chunk_length": experts["online_inference_length"],
            "chunk_left_context": experts["chunk_left_context"],
            "chunk_right_context": experts["chunk_right_context"],
            "fifo_length": experts["diar_fifo_len"],
            "speaker_cache_update_period": experts["diar_spkcache_update_period"],
        },
    }


class _Resize(torch.nn.Linear):
    """The linear layer that NeMo uses in place of subsampling in a Conformer that keeps its frame rate."""

    def forward(self, states, mask):
        return super().forward(states)


def _parakeet(block):
    config = transformers.ParakeetEncoderConfig(
        num_mel_bins=block["feat_in"],
        hidden_size=block["d_model"],
        intermediate_size=block["d_model"] * block["ff_expansion_factor"],
        num_hidden_layers=block["n_layers"],
        num_attention_heads=block["n_heads"],
        conv_kernel_size=block["conv_kernel_size"],
        subsampling_factor=block["subsampling_factor"],
        subsampling_conv_channels=block.get("subsampling_conv_channels", 1),
        scale_input=block.get("xscaling", True),
        attention_bias=block.get("use_bias", True),
        convolution_bias=block.get("use_bias", True),
    )
    model = transformers.ParakeetEncoder(config)
    if block["subsampling_factor"] == 1:
        model.subsampling = _Resize(block["feat_in"], block["d_model"])
    return model


def _names(fields):
    return TRANSCRIBE_NAMES if "pe_encoder_config" in fields else CONFORMER_NAMES


def empty_tower(fields):
    perception, parts = fields["perception"], torch.nn.ModuleDict()
    adapter = perception["modality_adapter"]
    if "pe_encoder_config" in fields:
        config = transformers.Nemotron3_5TranscribeAudioConfig(**transformers_audio_config(fields))
        parts["encoder"] = transformers.AutoModel.from_config(config)
    else:
        parts["encoder"] = _parakeet(perception["encoder"])
    if adapter["_target_"] != IDENTITY:
        parts["modality_adapter"] = _parakeet(adapter)
    parts["proj"] = torch.nn.Linear(adapter["d_model"], perception["output_dim"])
    return parts.eval()


def tower(fields, tensors):
    """Returns transformers' modules in float32, named `encoder`, `modality_adapter` (if there is one) and `proj`."""
    state = {}
    for name, tensor in tensors.items():
        if not name.startswith("perception.") or re.search(r"\.(featurizer|hidden_to_spks)\.", name):
            continue
        for nemo, upstream in _names(fields):
            name = name.replace(nemo, upstream)
        name = name.removeprefix("perception.")
        if ".w_qkv." in name:
            state |= {name.replace("w_qkv", f"{p}_proj"): part for p, part in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            state[name] = tensor
    parts = empty_tower(fields)
    parts.load_state_dict(state)
    return parts


def log_mel(fields, tensors, samples, normalised=False):
    """Returns features [1, frames, bins] and their mask. The filters and window are rounded as the stored ones are."""
    bins, dtype = fields["perception"]["preprocessor"]["features"], str(tensors[FILTERS].dtype).removeprefix("torch.")
    # Parakeet's extractor divides by the number of frames minus one, so it needs at least two.
    if normalised and dtype == "float32" and len(samples) >= 2 * HOP:
        extractor, normalised = transformers.ParakeetFeatureExtractor(bins), False
    else:
        extractor = transformers.NemotronAsrStreamingFeatureExtractor(bins, mel_filters_dtype=dtype)
    batch = extractor(samples, sampling_rate=RATE, return_tensors="pt")
    features, mask = batch["input_features"], batch["attention_mask"].long()
    return normalize_per_feature(features, mask) if normalised else features, mask


def _padded(features, mask):
    """Pads the features to a multiple of 8 frames, which make one position, as transformers' processor does."""
    missing = -mask.shape[1] % 8
    return torch.nn.functional.pad(features, (0, 0, 0, missing)), torch.nn.functional.pad(mask, (0, missing))


def ties_to_the_first():
    """Patches `torch.topk`, which leaves ties unspecified, to prefer the first of equal scores.

    Ties occur when a position is in the speaker cache twice.
    """

    def topk(scores, count, dim, sorted):
        return [part.narrow(dim, 0, count) for part in scores.sort(dim=dim, descending=True, stable=True)]

    return mock.patch.object(torch, "topk", topk)


@torch.inference_mode()
def embed(parts, fields, tensors, samples):
    """Returns the embeddings [positions, hidden] of the samples, from the modules that `tower` returned."""
    if "pe_encoder_config" in fields:
        features, mask = _padded(*log_mel(fields, tensors, samples))
        with ties_to_the_first():
            return parts.proj(parts.encoder(features, mask).last_hidden_state)[mask[:, ::8].bool()].numpy()
    chunk = round(RATE * (fields.get("encoder_chunk_size_seconds") or len(samples)))
    pieces = []
    for piece in np.split(samples, range(chunk, len(samples) - 2 * HOP + 1, chunk)):
        encoded = parts.encoder(*log_mel(fields, tensors, piece, normalised=True))
        states = encoded.last_hidden_state[:, : encoded.attention_mask.sum()]
        if "modality_adapter" in parts:
            states = parts.modality_adapter(states).last_hidden_state
        pieces.append(parts.proj(states[0]))
    return torch.cat(pieces).numpy()


def audio_embeddings(folder, samples):
    """Returns the embeddings [positions, hidden] of 16 kHz samples, from the audio tower of the export in a folder."""
    fields, tensors = json.loads((Path(folder) / "config.json").read_text()), read_tensors(folder)
    return embed(tower(fields, tensors), fields, tensors, np.asarray(samples, np.float32))
