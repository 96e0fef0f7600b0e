"""Reads the config of Nemotron 3.5 Transcribe's audio tower, and maps its tensor names."""

from collections.abc import Collection
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from jaxspec.audio.diarizer import DiarizerConfig
from jaxspec.audio.speaker_cache import CachePolicy
from jaxspec.audio.transcribe import TranscribeConfig, TranscribeTower
from jaxspec.audio.transformer import TransformerConfig
from jaxspec.audio.windows import Windows
from jaxspec.convert.audio.perception_fields import IGNORED, RENAMES, ConfigBlock, read_log_mel
from jaxspec.convert.files.upstream import read_config
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.errors import CheckpointError
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.weights import Compute

NAMES = WeightMapping(
    {
        **RENAMES,
        r"\.encoder\.embedding\.silence$": ".sortformer_modules.learnable_sil_emb",
        r"\.embedding\.proj\.": ".pre_encode.proj.",
        r"\.embedding\.norm\.": ".embed_norm.",
        r"\.ffn\.linear1\.": ".ffn.net.0.",
        r"\.ffn\.linear2\.": ".ffn.net.3.",
        r"^fusion\.proj\.": "perception.proj.",
        r"^fusion\.": "",
        r"^(?!perception\.)": "perception.encoder.",
    },
    # The diarizer reuses the tower's log-mel features, and it predicts with a head other than `hidden_to_spks`.
    (*IGNORED, r"perception\.encoder\.diarization_model\.(preprocessor|sortformer_modules\.hidden_to_spks)\..*"),
)
SUPPORTED = {
    "asr_encoder_type": "transformer",
    "asr_normalize_type": "per_feature",
    "diar_normalize_type": "NA",
    "speaker_feature_mode": "thresholded",
    "spk_kernel_scale": 1,
}


def recognises(config: ConfigBlock) -> bool:
    return bool(config.get("pe_encoder_config") or config.get("pe_encoder_path")) or _is_resaved(config)


def _is_resaved(config: ConfigBlock) -> bool:
    """Returns whether transformers saved this config again, with its own field names."""
    return not config.get("pe_encoder_config") and config.get("audio_config") is not None


def plan(config: ConfigBlock, stored: Collection[str], hidden: int, compute: Compute) -> Plan:
    """Returns the plan of the audio tower.

    `encoder_chunk_size_seconds` is ignored, because NeMo cuts this tower's audio into chunks only in training.
    """
    config.require("spk_kernel_scale", 1, None)
    if _is_resaved(config):
        pe_encoder = ConfigBlock(_to_nemo_config(config.block("audio_config")), "audio_config.")
    else:
        overridden = {**config.block("pe_encoder_config").fields, **config.block("pe_encoder_overrides", {}).fields}
        pe_encoder = ConfigBlock(overridden, "pe_encoder_config.")
    for name, value in SUPPORTED.items():
        pe_encoder.require(name, value, None)
    if pe_encoder.get("diar_normalize_type") is None:  # NeMo then uses the diarizer's own preprocessor setting.
        pe_encoder.block("diarization_model_cfg").block("preprocessor", {}).require("normalize", "NA", None)
    speech, perception = pe_encoder.block("asr_encoder_cfg"), config.block("perception", {})
    perception.block("modality_adapter", {}).kind("IdentityConnector")
    published = {"features": speech.integer("feat_in", 128), "window_size": 0.025}
    log_mel = read_log_mel(perception.block("preprocessor", published), stored)
    factor = speech.integer("subsampling_factor", 4)
    tower = TranscribeConfig(
        log_mel=log_mel,
        encoder=_read_transformer(speech, log_mel.bins, factor),
        diarizer=_read_diarizer(pe_encoder, log_mel.bins, factor),
        windows=Windows(
            pe_encoder.integer("online_inference_length", 500),
            pe_encoder.integer("chunk_left_context", 50, lowest=0),
            pe_encoder.integer("chunk_right_context", 50, lowest=0),
        ),
        activity_threshold=_activity_threshold(pe_encoder),
    )
    return Plan(TranscribeTower(tower, hidden, compute), NAMES)


def _activity_threshold(block: ConfigBlock) -> float:
    # Older configs ask for continuous speaker features with a null threshold. Those are unsupported, so null raises.
    return block.real("speaker_activity_threshold", None if "speaker_activity_threshold" in block.fields else 0.5)


def _read_transformer(block: ConfigBlock, bins: int, factor: int) -> TransformerConfig:
    block.kind("TransformerEncoder")
    width = block.integer("d_model", 512)
    block.require("feat_in", bins, default=128)
    block.require("feat_out", -1, width)
    block.require("subsampling", "feature_stacking")
    block.require("subsampling_factor", factor, default=4)
    block.require("self_attention_model", "rope", default="rel_pos")
    block.require("attn_mode", "full")
    block.require("pre_block_norm", True)
    block.require("qkv_bias", False)
    block.require("xscaling", False, None)
    heads, fraction = block.heads(width, 8), block.real("rotary_fraction", 1, highest=1)
    if int(width // heads * fraction) % 2:
        raise block.unsupported("rotary_fraction", "one that covers an even part of a head", fraction)
    rope = {"rope_type": "default", "rope_theta": block.real("rope_base", 10000), "partial_rotary_factor": fraction}
    return TransformerConfig(
        inputs=bins * factor,
        width=width,
        inner=int(round(width * block.real("ff_expansion", 4), 6)),
        layers=block.integer("n_layers", 17),
        heads=heads,
        qk_norm=bool(block.get("qk_norm", False)),
        rotary=Rotary.from_parameters(rope, width // heads, partial=True),
    )


def _read_diarizer(pe_encoder: ConfigBlock, bins: int, factor: int) -> DiarizerConfig:
    model = pe_encoder.block("diarization_model_cfg")
    model.require("transformer_encoder", None)
    model.require("async_streaming", False)
    model.require("high_resolution", True)
    head = model.block("sortformer_modules")
    head.require("use_learnable_sil_emb", True, default=False)
    speakers, silences = head.integer("num_spks", 4), head.integer("spkcache_sil_frames_per_spk", 3, lowest=0)
    cache = CachePolicy(
        speakers=speakers,
        capacity=pe_encoder.integer("diar_spkcache_len", 188, lowest=speakers * (1 + silences)),
        queue_capacity=pe_encoder.integer("diar_fifo_len", 40, lowest=0),
        update_period=pe_encoder.integer("diar_spkcache_update_period", 300),
        silences_per_speaker=silences,
        probability_floor=head.real("pred_score_threshold", 0.25, 1e-30, 1),
        recency_bonus=head.real("scores_boost_latest", 0.05),
        strong_share=head.real("strong_boost_rate", 0.75),
        weak_share=head.real("weak_boost_rate", 1.5),
        clean_share=head.real("min_pos_scores_rate", 0.5),
    )
    encoder = _read_transformer(model.block("encoder"), bins, factor)
    return DiarizerConfig(encoder, head.integer("tf_d_model", 192), factor, cache)


def _to_nemo_config(block: ConfigBlock) -> dict[str, Any]:
    """Translates transformers' `audio_config`, with its defaults applied, into NeMo's `pe_encoder_config`."""
    try:
        audio = read_config(dict(block.fields), "nemotron3_5_transcribe_audio")
    except (StrictDataclassError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"audio_config in config.json is not valid: {error}") from error
    diarizer = audio.diarization_config
    cache = diarizer.streaming_config
    return {
        "asr_encoder_cfg": _encoder_to_nemo_config(audio.asr_config, "asr_config") | {"qk_norm": True},
        "diarization_model_cfg": {
            "encoder": _encoder_to_nemo_config(diarizer.audio_config, "diarization_config.audio_config"),
            "sortformer_modules": {
                "use_learnable_sil_emb": True,
                "num_spks": diarizer.head_config.num_speakers,
                "tf_d_model": diarizer.head_config.hidden_size,
                "spkcache_sil_frames_per_spk": cache.speaker_cache_silence_frames_per_speaker,
                "pred_score_threshold": cache.prediction_score_threshold,
                "scores_boost_latest": cache.latest_frames_score_boost,
                "strong_boost_rate": cache.strong_boost_rate,
                "weak_boost_rate": cache.weak_boost_rate,
                "min_pos_scores_rate": cache.min_positive_scores_rate,
            },
        },
        "speaker_activity_threshold": audio.speaker_activity_threshold,
        "online_inference_length": diarizer.chunk_length,
        "chunk_left_context": diarizer.chunk_left_context,
        "chunk_right_context": diarizer.chunk_right_context,
        "diar_fifo_len": diarizer.fifo_length,
        "diar_spkcache_update_period": diarizer.speaker_cache_update_period,
        "diar_spkcache_len": cache.speaker_cache_length,
    }


def _encoder_to_nemo_config(config: Any, name: str) -> dict[str, Any]:
    block = ConfigBlock(config.to_dict(), f"audio_config.{name}.")
    block.require("hidden_act", "gelu")
    block.require("num_key_value_heads", config.num_attention_heads)
    rope = block.block("rope_parameters")
    rope.require("rope_type", "default")
    return {
        "self_attention_model": "rope",
        "feat_in": config.num_mel_bins,
        "subsampling_factor": config.subsampling_factor,
        "d_model": config.hidden_size,
        "ff_expansion": config.intermediate_size / config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "rope_base": rope.get("rope_theta"),
        "rotary_fraction": rope.get("partial_rotary_factor"),
    }
