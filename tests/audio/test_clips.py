"""Tests every accepted form of audio, and the errors for invalid audio."""

import io
import os
import struct
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import soundfile
import torch

from jaxspec.audio import features, limits
from jaxspec.audio.clips import read_clip
from jaxspec.audio.stages import Stages
from jaxspec.errors import PromptError
from tests.oracles.perception import speech

SECONDS = 3
MONO = speech(SECONDS)
STEREO = speech(SECONDS, rate=44100)[:, None] * np.float32([1.25, 0.75])
FRONT_END = features.LogMel(features.LogMelConfig(80, 512, 400, 160, 0.97, stored=False))
SPEECH_BINS = 74  # These mel bins lie below 7 kHz. The synthesised speech has only rounding noise above that.
FORMATS = {
    "wav": ("WAV", "PCM_16"),
    "wav-24": ("WAVEX", "PCM_24"),
    "wav-float": ("WAV", "FLOAT"),
    "rf64": ("RF64", "PCM_16"),
    "aiff": ("AIFF", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
}


def encoded(kind, samples=STEREO, rate=44100):
    container, subtype = FORMATS[kind]
    options = {"compression_level": 0} if kind in ("mp3", "ogg") else {}
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=container, **options)
    return file.getvalue()


def feature_error(audio):
    """Returns the mean absolute error of the log-mels against those of `MONO`. The log-mels' spread is about 3."""
    clip = read_clip(audio)
    assert (clip.dtype, clip.shape) == (np.float32, MONO.shape)
    found, expected = (features.log_mel(FRONT_END, samples, Stages()) for samples in (clip, MONO))
    return np.abs(found - expected)[:, :SPEECH_BINS].mean()


def assert_refused(audio, message):
    with pytest.raises(PromptError, match=message):
        read_clip(audio)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_file_format_gives_the_same_features(kind, tmp_path):
    (path := tmp_path / "clip").write_bytes(encoded(kind))
    assert feature_error(path) < (0.1 if kind in ("mp3", "ogg") else 0.005)


def test_other_rates_and_channel_layouts_give_the_same_features():
    assert feature_error((STEREO, 44100)) < 0.002
    assert feature_error([STEREO.T, np.int64(44100)]) < 0.002
    assert feature_error({"array": speech(SECONDS, rate=48000), "sampling_rate": 48000.0, "path": "x"}) < 0.002
    assert feature_error((np.round(STEREO * 2**15).astype(np.int16), 44100)) < 0.005
    assert read_clip((MONO[::2], 8000)).shape == MONO.shape


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", ">i2", "i4", "u4", "i8"])
def test_integers_are_scaled_by_their_type(dtype):
    half = 2.0 ** (8 * np.dtype(dtype).itemsize - 1)
    integers = (np.round(MONO.astype(float) * half) + half * ("u" in dtype)).astype(dtype)
    np.testing.assert_allclose(read_clip(integers), MONO, atol=0.51 / half, rtol=1e-7)


def test_lists_and_numpy_jax_and_torch_arrays_are_accepted():
    for array in MONO.astype(float), MONO.tolist(), MONO[None], MONO[:, None], jnp.asarray(MONO), torch.tensor(MONO):
        np.testing.assert_array_equal(read_clip(array), MONO)
    np.testing.assert_allclose(read_clip(jnp.asarray(MONO, jnp.bfloat16)), MONO, rtol=2**-8)


def test_a_file_may_be_a_path_bytes_a_file_object_or_a_pipe(tmp_path, monkeypatch):
    (path := tmp_path / "clip.wav").write_bytes(data := encoded("wav-float", MONO, 16000))
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    with path.open("rb") as file:
        for audio in path, str(path), "~/clip.wav", data, bytearray(data), io.BytesIO(data), file, pipe:
            np.testing.assert_array_equal(read_clip(audio), MONO)
        assert not file.closed


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_with_no_stated_length_is_read_in_full(size):
    data = bytearray(whole := encoded("wav"))
    for at in 4, data.index(b"data") + 4:
        struct.pack_into("<I", data, at, size)
    np.testing.assert_array_equal(read_clip(data), read_clip(whole))


def test_a_flac_with_no_stated_length_is_read_in_full_up_to_the_limit(monkeypatch):
    data = bytearray(whole := encoded("flac"))
    data[22:26] = bytes(4)  # These bytes hold the sample count.
    np.testing.assert_array_equal(read_clip(data), read_clip(whole))
    monkeypatch.setattr(limits, "MAX_SECONDS", 2)
    assert_refused(data, "longer than the limit")


def test_an_mp3_with_an_id3_tag_is_read_and_checked_for_truncation():
    tag, data = b"ID3\3\0\0\0\0\1\0" + bytes(128), encoded("mp3")
    assert feature_error(tag + data) < 0.1
    assert_refused(tag + data[: len(data) // 2], "truncated")


@pytest.mark.parametrize("rate", [8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_streamed_mp3_is_read_to_its_end(rate, channels):
    """With no Xing header and large frames first, the decoder greatly underestimates the length."""
    samples = np.zeros((3 * rate, channels))
    samples[: rate // 2] = np.random.default_rng(0).uniform(-0.5, 0.5, (rate // 2, channels))
    data = encoded("mp3", samples, rate)
    assert 3 <= len(read_clip(data[data.index(data[:2], data.index(b"Xing") + 150) :])) / 16000 < 3.4


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0.3, 0.98])
def test_truncated_files_are_refused(kind, share):
    data = encoded(kind)
    assert_refused(data[: int(share * len(data))], "truncated")


def test_an_ogg_file_truncated_between_pages_is_refused():
    data = encoded("ogg")
    assert_refused(data[: data.rindex(b"OggS")], "truncated")


def test_bad_files_are_refused(tmp_path):
    (empty := tmp_path / "empty.wav").touch()
    (text := tmp_path / "notes.mp3").write_text("These are not the samples.\n" * 100)
    assert_refused(tmp_path / "absent.wav", r"absent\.wav' does not exist")
    assert_refused(tmp_path, "cannot be opened")
    assert_refused("null\0.wav", "cannot be opened")
    assert_refused("https://example.invalid/talk.wav", "URLs are not fetched")
    assert_refused(empty, r"empty\.wav' is empty")
    assert_refused(b"", "is empty")
    assert_refused(encoded("wav", MONO[:0]), "no samples")
    assert_refused(text, r"notes\.mp3' is not audio")
    assert_refused(encoded("wav")[:30], "not audio")
    assert_refused(io.StringIO("text"), 'mode "rb"')
    assert_refused(encoded("wav-float", np.append(MONO, np.nan)), "NaN")
    assert_refused(encoded("wav", MONO[:400]), "too short")


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (None, "type NoneType"),
        (["a.wav", "b.wav"], "integers or floats"),
        ([[0.0], [0.0, 0.1]], "not an array"),
        (MONO > 0, "not bool"),
        (MONO * 1j, "not complex"),
        (np.zeros(0), "empty"),
        (np.zeros((2, 2, 800)), "shape"),
        (np.zeros((128, 3000)), "at most 64 channels"),
        (np.append(MONO, np.nan), "NaN or infinite"),
        ((np.append(MONO, -np.inf), 44100), "NaN or infinite"),
        (MONO * 2**15, "Scale them"),
        ((MONO * 2**15).astype(np.int64), "narrower type"),
        (MONO[:159], "too short"),
        ((MONO, 0), "sampling rate of 0"),
        ((MONO, 44.1), "samples per second"),
        ((MONO, None), "sampling rate of None"),
        ({"array": MONO}, 'no "sampling_rate"'),
    ],
)
def test_bad_arrays_are_refused(audio, message):
    assert_refused(audio, message)


def test_length_is_checked_before_decoding(monkeypatch):
    data = encoded("wav", np.zeros(7201 * 1000, np.int16), 1000)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    assert_refused(data, "limit of 2 hours")
    assert_refused(np.broadcast_to(np.nan, 7200 * 16000 + 1), "limit of 2 hours")


def test_only_16_khz_arrays_are_accepted_without_the_audio_extra(monkeypatch):
    data = encoded("wav")
    for name in "soundfile", "soxr":
        monkeypatch.setitem(sys.modules, name, None)
    np.testing.assert_array_equal(read_clip((MONO, 16000)), MONO)
    assert_refused(data, r"needs soundfile .* 'jaxspec\[audio\]'")
    assert_refused((STEREO, 44100), r"needs soxr .* 'jaxspec\[audio\]'")


def test_importing_jaxspec_does_not_import_optional_libraries():
    code = "import sys, jaxspec, jaxspec.audio.clips; assert not {'soundfile', 'soxr', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
