"""The config and tensor names of Nemotron 3.5 Transcribe's audio tower."""

from collections.abc import Collection
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from jaxspec.audio.diarizer import DiarizerConfig
from jaxspec.audio.speaker_cache import CachePolicy
from jaxspec.audio.transcribe import TranscribeConfig, TranscribeTower
from jaxspec.audio.transformer import TransformerConfig
from jaxspec.audio.windows import Windows
from jaxspec.convert.audio.perception_fields import IGNORED, RENAMES, Block, read_log_mel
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
    # The diarizer shares the tower's log-mels, and predicts with its other head.
    (*IGNORED, r"perception\.encoder\.diarization_model\.(preprocessor|sortformer_modules\.hidden_to_spks)\..*"),
)
SUPPORTED = {
    "asr_encoder_type": "transformer",
    "asr_normalize_type": "per_feature",
    "diar_normalize_type": "NA",
    "speaker_feature_mode": "thresholded",
    "spk_kernel_scale": 1,
}


def recognises(config: Block) -> bool:
    return bool(config.get("pe_encoder_config") or config.get("pe_encoder_path")) or _is_resaved(config)


def _is_resaved(config: Block) -> bool:
    """By transformers, which has its own names for the fields."""
    return not config.get("pe_encoder_config") and config.get("audio_config") is not None


def plan(config: Block, stored: Collection[str], hidden: int, compute: Compute) -> Plan:
    """`encoder_chunk_size_seconds` is not read: NeMo cuts this tower's audio into chunks only in training."""
    config.require("spk_kernel_scale", 1, None)
    if _is_resaved(config):
        experts = Block(_in_nemo_terms(config.block("audio_config")), "audio_config.")
    else:
        overridden = {**config.block("pe_encoder_config").fields, **config.block("pe_encoder_overrides", {}).fields}
        experts = Block(overridden, "pe_encoder_config.")
    for name, value in SUPPORTED.items():
        experts.require(name, value, None)
    if experts.get("diar_normalize_type") is None:  # NeMo then goes by the diarizer's own front end.
        experts.block("diarization_model_cfg").block("preprocessor", {}).require("normalize", "NA", None)
    speech, perception = experts.block("asr_encoder_cfg"), config.block("perception", {})
    perception.block("modality_adapter", {}).kind("IdentityConnector")
    published = {"features": speech.integer("feat_in", 128), "window_size": 0.025}
    log_mel = read_log_mel(perception.block("preprocessor", published), stored)
    factor = speech.integer("subsampling_factor", 4)
    tower = TranscribeConfig(
        log_mel=log_mel,
        encoder=_read_transformer(speech, log_mel.bins, factor),
        diarizer=_read_diarizer(experts, log_mel.bins, factor),
        windows=Windows(
            experts.integer("online_inference_length", 500),
            experts.integer("chunk_left_context", 50, lowest=0),
            experts.integer("chunk_right_context", 50, lowest=0),
        ),
        activity_threshold=_activity_threshold(experts),
    )
    return Plan(TranscribeTower(tower, hidden, compute), NAMES)


def _activity_threshold(experts: Block) -> float:
    # A null threshold is the older way to ask for continuous speaker features.
    return experts.real("speaker_activity_threshold", None if "speaker_activity_threshold" in experts.fields else 0.5)


def _read_transformer(block: Block, bins: int, factor: int) -> TransformerConfig:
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
    heads, share = block.heads(width, 8), block.real("rotary_fraction", 1, highest=1)
    if int(width // heads * share) % 2:
        raise block.refusal("rotary_fraction", "one that covers an even part of a head", share)
    rope = {"rope_type": "default", "rope_theta": block.real("rope_base", 10000), "partial_rotary_factor": share}
    return TransformerConfig(
        inputs=bins * factor,
        width=width,
        inner=int(round(width * block.real("ff_expansion", 4), 6)),
        layers=block.integer("n_layers", 17),
        heads=heads,
        qk_norm=bool(block.get("qk_norm", False)),
        rotary=Rotary.from_parameters(rope, width // heads, partial=True),
    )


def _read_diarizer(experts: Block, bins: int, factor: int) -> DiarizerConfig:
    model = experts.block("diarization_model_cfg")
    model.require("transformer_encoder", None)
    model.require("async_streaming", False)
    model.require("high_resolution", True)
    head = model.block("sortformer_modules")
    head.require("use_learnable_sil_emb", True, default=False)
    speakers, silences = head.integer("num_spks", 4), head.integer("spkcache_sil_frames_per_spk", 3, lowest=0)
    cache = CachePolicy(
        speakers=speakers,
        capacity=experts.integer("diar_spkcache_len", 188, lowest=speakers * (1 + silences)),
        queue_capacity=experts.integer("diar_fifo_len", 40, lowest=0),
        update_period=experts.integer("diar_spkcache_update_period", 300),
        silences_per_speaker=silences,
        probability_floor=head.real("pred_score_threshold", 0.25, 1e-30, 1),
        recency_bonus=head.real("scores_boost_latest", 0.05),
        strong_share=head.real("strong_boost_rate", 0.75),
        weak_share=head.real("weak_boost_rate", 1.5),
        clean_share=head.real("min_pos_scores_rate", 0.5),
    )
    encoder = _read_transformer(model.block("encoder"), bins, factor)
    return DiarizerConfig(encoder, head.integer("tf_d_model", 192), factor, cache)


def _in_nemo_terms(block: Block) -> dict[str, Any]:
    """transformers' `audio_config`, with its defaults, as a `pe_encoder_config`."""
    try:
        audio = read_config(dict(block.fields), "nemotron3_5_transcribe_audio")
    except (StrictDataclassError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"audio_config in config.json is not valid: {error}") from error
    diarizer = audio.diarization_config
    cache = diarizer.streaming_config
    return {
        "asr_encoder_cfg": _encoder_in_nemo_terms(audio.asr_config, "asr_config") | {"qk_norm": True},
        "diarization_model_cfg": {
            "encoder": _encoder_in_nemo_terms(diarizer.audio_config, "diarization_config.audio_config"),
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


def _encoder_in_nemo_terms(config: Any, name: str) -> dict[str, Any]:
    block = Block(config.to_dict(), f"audio_config.{name}.")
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
