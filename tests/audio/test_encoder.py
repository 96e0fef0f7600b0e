"""Compares the audio towers with transformers, on tiny random exports and synthesised speech."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from transformers.models.nemotron3_diarization.modeling_nemotron3_diarization import Nemotron3DiarizationSpeakerCache

from jaxspec.audio import features, stages
from jaxspec.audio.encoder import AudioEncoder
from jaxspec.audio.speaker_cache import SILENCE, CachePolicy, SpeakerCache
from jaxspec.convert.audio.perception import plan
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.weights import load_weights, locate
from jaxspec.distributed.devices import Devices
from jaxspec.errors import CheckpointError, PromptError
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.ops.kernels import choose_kernels
from tests.conftest import cases
from tests.oracles import checkpoints, perception
from tests.oracles.perception import FILTERS, WINDOW, merged, speech

HIDDEN = 40
TOLERANCE = 3e-4  # The values are about 1. Two float32 FFTs can differ by this much in the log of a quiet bin.


def as_bfloat16(fields, tensors):
    return fields | {"dtype": "bfloat16"}, tensors


TOWERS = {
    "transcribe": lambda: perception.transcribe(HIDDEN),
    "transcribe-bfloat16": lambda: as_bfloat16(*perception.transcribe(HIDDEN, 1)),
    "transcribe-no-context": lambda: perception.transcribe(
        HIDDEN, 2, chunk_left_context=0, chunk_right_context=0, diar_fifo_len=20, speaker_activity_threshold=0.4
    ),
    "transcribe-wide": lambda: perception.transcribe(HIDDEN, 3, online_inference_length=140),
    "identity": lambda: perception.conformer(HIDDEN),
    "adapter": lambda: perception.conformer(HIDDEN, 1, "conformer"),
    "unchunked": lambda: perception.conformer(HIDDEN, 2, encoder_chunk_size_seconds=None, xscaling=..., use_bias=False),
    "odd-chunks": lambda: perception.conformer(HIDDEN, 3, encoder_chunk_size_seconds=1.279, subsampling_factor=4),
    "identity-bfloat16": lambda: as_bfloat16(*perception.conformer(HIDDEN, 4)),
}


def stored_in(folder):
    return read_tensors(Source(folder, None, "model"))


def load(folder, fields, kernels="auto", dtype="float32"):
    compute, tensors = Compute(choose_kernels(kernels, jax.devices()[0]), jnp.dtype(dtype)), stored_in(folder)
    return load_weights(plan(fields, tensors.headers, HIDDEN, compute), tensors, compute.kernels, None, Devices())


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Returns a function that writes the named export once, and returns its (folder, fields, tensors)."""

    @functools.cache
    def write(name):
        fields, tensors = TOWERS[name]()
        folder = checkpoints.write(tmp_path_factory.mktemp(name), fields, tensors | {"llm.w": torch.ones(2)}, False)
        return folder, fields, checkpoints.read_tensors(folder)

    return write


@pytest.fixture(scope="module")
def encoder(export):
    return functools.cache(lambda name, **options: AudioEncoder(load(*export(name)[:2], **options)))


def assert_matches(encoder, folder, samples):
    expected, found = perception.audio_embeddings(folder, samples), encoder(samples)
    assert found.dtype == np.float32
    assert found.shape == expected.shape == (encoder.positions(len(samples)), HIDDEN)
    np.testing.assert_allclose(found, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", cases(TOWERS, ["transcribe", "adapter"]))
def test_embeddings_match_transformers(export, encoder, name):
    # The lengths cover one frame, part of a window, whole positions, whole windows, a tail that is merged into the last
    # chunk, a tail just long enough to be its own chunk, and a long clip.
    for seed, count in enumerate([160, 9_001, 12_800, 40_960, 32_319, 32_320, 150_077]):
        assert_matches(encoder(name), export(name)[0], speech(count / 16000, seed))


@pytest.mark.parametrize("name", ["transcribe", "adapter"])
@pytest.mark.parametrize("kernels", cases(["xla", "pallas-interpret"], ["xla"]))
def test_embeddings_match_with_xla_and_pallas_kernels(export, encoder, name, kernels):
    assert_matches(encoder(name, kernels=kernels), export(name)[0], speech(4.3))


@pytest.mark.parametrize("name", cases(["transcribe-bfloat16", "identity-bfloat16"], ["identity-bfloat16"]))
def test_bfloat16_activations_stay_close_to_transformers(export, encoder, name):
    samples = speech(2.5)
    errors = encoder(name, kernels="xla", dtype="bfloat16")(samples) - perception.audio_embeddings(
        export(name)[0], samples
    )
    assert errors.dtype == np.float32
    # Use a quantile over positions, because rounding can move a speaker across the activity threshold at a few of them.
    assert 0 < np.quantile(np.abs(errors).max(axis=1), 0.8) < 0.1


@pytest.mark.parametrize("name", ["transcribe", "transcribe-bfloat16"])
def test_features_match_transformers(export, name):
    folder, fields, tensors = export(name)
    module = load(folder, fields).log_mel
    for count in 320, 479, 40_960, 41_119, 100_003:
        samples = speech(count / 16000)
        found = features.log_mel(module, samples, stages.Stages())
        raw, mask = perception.log_mel(fields, tensors, samples)
        raw, normalised = raw[mask.bool()].numpy(), perception.log_mel(fields, tensors, samples, True)[0][mask.bool()]
        np.testing.assert_allclose(found, raw, atol=TOLERANCE, rtol=0)
        # With only two frames, a bin's variance can be tiny and normalising magnifies rounding errors. In that case,
        # normalise the reference's log-mels in place of ours.
        to_normalise = found if len(found) > 2 else raw
        np.testing.assert_allclose(features.normalised(to_normalise), normalised, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("bins", [80, 128])
def test_filters_match_transformers(bins):
    expected = transformers.ParakeetFeatureExtractor(bins).mel_filters
    np.testing.assert_allclose(features.mel_filters(bins, 512), expected, atol=1e-8, rtol=1e-6)


def test_the_tiny_diarizer_switches_speakers_and_depends_on_its_cache(export, encoder):
    """Otherwise the comparisons with transformers would not test the diarizer."""
    folder, fields, _ = export("transcribe")
    tower, samples, run = load(folder, fields), speech(9), stages.Stages()
    log_mels = features.log_mel(tower.log_mel, samples, run)
    active = tower.diarization_model.probabilities(log_mels, tower.config.windows, run) > 0.5
    assert (np.diff(active, axis=0).sum(axis=0) > 10).all()
    other = merged(fields, {"pe_encoder_config": {"diar_spkcache_len": 8, "diar_fifo_len": 17}})
    assert np.abs(AudioEncoder(load(folder, other))(samples) - encoder("transcribe")(samples)).max() > 0.1


@pytest.mark.parametrize(("window", "queue", "period"), [(500, 40, 300), (30, 40, 25), (7, 3, 20)])
@pytest.mark.parametrize("talk", [0.02, 0.2, 0.6])
def test_speaker_cache_matches_transformers(window, queue, period, talk):
    """Each embedding is set to its position, so transformers' cache shows which positions it kept."""
    config = transformers.Nemotron3DiarizationConfig(streaming_config={"speaker_cache_length": 188}).streaming_config
    theirs = Nemotron3DiarizationSpeakerCache(config, queue, period)
    ours, rng = (
        SpeakerCache(CachePolicy(8, 188, queue, period, 1, 0.25, 0.05, 0.75, 1.5, 0.5)),
        np.random.default_rng(0),
    )
    for start in range(0, 2000, window):
        new = np.arange(start, start + window)
        embeddings = torch.tensor(np.concatenate([ours.positions, new]), dtype=torch.float64)[None, :, None]
        talking = rng.random((embeddings.shape[1], 8)) < talk * np.linspace(0.2, 1, 8)
        logits = torch.tensor(np.where(talking, 2, -4) + rng.normal(size=talking.shape))
        with perception.ties_to_the_first():
            theirs.update(embeddings, logits.repeat_interleave(8, 0)[None], torch.tensor([SILENCE]), window)
        ours.add(new, logits.sigmoid().numpy())
        assert ours.positions.tolist() == theirs.get_embeds(embeddings).ravel().tolist()


def test_a_tower_saved_by_transformers_gives_the_same_embeddings(export, tmp_path):
    """Such an export has only `audio_config`, and stores neither the mel filters nor the window."""
    folder, fields, tensors = export("transcribe")
    config = transformers.Nemotron3_5TranscribeAudioConfig(**perception.transformers_audio_config(fields))
    saved = {"audio_config": config.to_diff_dict()}
    checkpoints.write(tmp_path, saved, {k: v for k, v in tensors.items() if k not in (FILTERS, WINDOW)}, False)
    assert_matches(AudioEncoder(load(tmp_path, saved)), folder, speech(6))


def test_a_tower_with_no_projection_matches_one_with_an_identity_projection(tmp_path):
    fields, tensors = perception.conformer(HIDDEN, d_model=HIDDEN)
    tensors |= {"perception.proj.weight": torch.eye(HIDDEN), "perception.proj.bias": torch.zeros(HIDDEN)}
    projected = checkpoints.write(tmp_path / "projected", fields, tensors, False)
    fields = merged(fields, {"perception": {"modality_adapter": {"d_model": ...}}})
    bare = checkpoints.write(tmp_path / "bare", fields, {k: v for k, v in tensors.items() if ".proj." not in k}, False)
    assert_matches(AudioEncoder(load(bare, fields)), projected, speech(1))


@pytest.mark.parametrize("name", ["transcribe", "identity"])
def test_silence_gives_finite_embeddings_and_x64_changes_nothing(encoder, name):
    assert np.isfinite(encoder(name)(np.zeros(50_000, np.float32))).all()
    expected = encoder(name)(speech(3))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(encoder(name)(speech(3)), expected)


@pytest.mark.parametrize(
    ("name", "warm", "others"),
    [("transcribe", [1], [0.1, 7, 31]), ("adapter", [1], [0.1, 7, 31]), ("unchunked", [1, 6], [0.1, 5.1, 5.2, 10.2])],
)
def test_new_lengths_in_a_compiled_bucket_do_not_recompile(export, encoder, compilations, name, warm, others):
    for seconds in warm:
        encoder(name)(speech(seconds))
    compilations.clear()
    another = AudioEncoder(load(*export(name)[:2]))
    for seconds in others:
        another(speech(seconds))
    assert not compilations


def test_buckets_are_few_and_add_little_padding():
    assert sorted({stages.bucket(rows, 600) for rows in range(1, 601)}) == [64, 128, 192, 256, 384, 512, 600]
    assert all(rows <= stages.bucket(rows, 5000) <= max(128, 1.5 * rows) for rows in range(1, 5001))


def test_clips_that_are_too_long_or_too_short_are_refused_before_compiling(encoder, compilations):
    for name, seconds, message in (
        ("transcribe", 7200, "2 hours"),
        ("identity", 7200, "2 hours"),
        ("unchunked", 400, "400 s"),
    ):
        encoder(name).check(seconds * 16000)
        assert encoder(name).positions(seconds * 16000) == seconds * 12.5
        with pytest.raises(PromptError, match=f"limit of {message}"):
            encoder(name)(np.broadcast_to(np.float32(0), seconds * 16000 + 160))
        with pytest.raises(PromptError, match="too short"):
            encoder(name).check(159)
    assert not compilations


def test_the_full_size_tower_has_as_many_parameters_as_in_transformers():
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(transformers.Nemotron3_5TranscribeAudioConfig())
    tower = plan({"audio_config": {}}, {}, 2688, SHAPES_ONLY).module
    count = sum(math.prod(v.shape) for _, v in nnx.iter_graph(tower) if isinstance(v, nnx.Variable))
    assert count == sum(p.numel() for p in theirs.parameters()) + (1280 + 1) * 2688
    assert (tower.config.windows.widest, tower.config.diarizer.cache.capacity) == (600, 188)


DIARIZER = "pe_encoder_config.diarization_model_cfg"
REFUSED = [
    ("transcribe", "spk_kernel_scale", 0.5),
    ("transcribe", "speaker_encoder", {"path": "other"}),
    ("transcribe", "pe_encoder_config.spk_kernel_scale", 2.0),
    ("transcribe", "pe_encoder_config.speaker_feature_mode", "continuous"),
    ("transcribe", "pe_encoder_config.speaker_activity_threshold", None),
    ("transcribe", "pe_encoder_config.asr_encoder_type", "fastconformer"),
    ("transcribe", "pe_encoder_config.diar_normalize_type", "per_feature"),
    ("transcribe", "pe_encoder_config.online_inference_length", 0),
    ("transcribe", "pe_encoder_config.diar_spkcache_len", 7),
    ("transcribe", "pe_encoder_config.asr_encoder_cfg", "elsewhere"),
    ("transcribe", "pe_encoder_config.asr_encoder_cfg.attn_mode", "causal"),
    ("transcribe", "pe_encoder_config.asr_encoder_cfg.self_attention_model", ...),
    ("transcribe", "pe_encoder_config.asr_encoder_cfg.d_model", 33),
    ("transcribe", f"{DIARIZER}.transformer_encoder", {"num_layers": 18}),
    ("transcribe", f"{DIARIZER}.encoder.subsampling_factor", 4),
    ("transcribe", f"{DIARIZER}.sortformer_modules.use_learnable_sil_emb", False),
    ("transcribe", "perception.modality_adapter._target_", "nemo.ConformerEncoder"),
    ("identity", "encoder_chunk_size_seconds", 0),
    ("identity", "perception", ...),
    ("identity", "perception.rote", {"dim": 32}),
    ("identity", "perception.preprocessor.sample_rate", 8000),
    ("identity", "perception.preprocessor.normalize", "all_features"),
    ("identity", "perception.preprocessor.frame_splicing", 3),
    ("identity", "perception.encoder._target_", "nemo.TransformerEncoder"),
    ("identity", "perception.encoder.n_layers", "two"),
    ("identity", "perception.encoder.subsampling", "striding"),
    ("identity", "perception.encoder.causal_downsampling", True),
    ("identity", "perception.encoder.att_context_size", [70, 13]),
    ("identity", "perception.encoder.self_attention_model", "rel_pos_local_attn"),
    ("identity", "perception.encoder.conv_context_size", "causal"),
    ("identity", "perception.encoder.conv_norm_type", "layer_norm"),
    ("identity", "perception.modality_adapter._target_", "nemo.QformerConnector"),
    ("identity", "perception.modality_adapter._target_", "nemo.MultiLayerProjectionConnector"),
    ("adapter", "perception.modality_adapter.subsampling_factor", 2),
]


@pytest.mark.parametrize(("name", "path", "value"), REFUSED)
def test_an_unsupported_field_is_named_in_the_error(export, name, path, value):
    _, fields, tensors = export(name)
    change = functools.reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)
    with pytest.raises(CheckpointError, match=path):
        plan(merged(fields, change), tensors, HIDDEN, SHAPES_ONLY)


@pytest.mark.parametrize(
    ("change", "message"), [({"hidden_act": "relu"}, "hidden_act"), ({"hidden_size": "x"}, "valid")]
)
def test_an_unsupported_audio_config_is_refused(change, message):
    with pytest.raises(CheckpointError, match=message):
        plan({"audio_config": {"asr_config": change}}, {}, HIDDEN, SHAPES_ONLY)


@pytest.mark.parametrize("name", ["transcribe", "adapter"])
def test_missing_and_unexpected_tensors_are_named_in_the_error(export, tmp_path, name):
    _, fields, tensors = export(name)
    tensors = {k: v for k, v in tensors.items() if k != WINDOW} | {"perception.encoder.gate.weight": torch.ones(2)}
    stored = stored_in(checkpoints.write(tmp_path, fields, tensors, False))
    with pytest.raises(CheckpointError, match=rf"lacks {WINDOW}, .* holds perception.encoder.gate.weight, for"):
        locate(plan(fields, stored.headers, HIDDEN, SHAPES_ONLY), stored)
