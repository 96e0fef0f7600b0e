"""Tests every accepted form of audio, and the errors for invalid audio."""

import contextlib
import io
import os
import socketserver
import struct
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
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
FFMPEG_FORMATS = {  # Each entry has a muxer and an encoder.
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "m4a": ("mp4", "aac"),
    "alac": ("mp4", "alac"),
    "aac": ("adts", "aac"),
    "webm": ("webm", "libopus"),
}


def encoded(kind, samples=STEREO, rate=44100):
    container, subtype = FORMATS[kind]
    options = {"compression_level": 0} if kind in ("mp3", "ogg") else {}
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=container, **options)
    return file.getvalue()


def ffmpeg_encoded(kind, samples=MONO, rate=16000, title="Talk", **muxer_options):
    muxer, encoder = FFMPEG_FORMATS[kind]
    with av.open(file := io.BytesIO(), "w", muxer, options=muxer_options) as container:
        container.metadata["title"] = title
        stream = container.add_stream(encoder, rate, layout="mono", bit_rate=64000)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def id3_tag(content):
    return b"ID3\3\0\0" + bytes(len(content) >> shift & 127 for shift in (21, 14, 7, 0)) + content


def ogg_checksum(page):
    checksum = 0
    for byte in page:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
    return checksum


def assert_holds(clip, *parts):
    """Checks that the clip has these parts in order, each after at most 0.2 s of an encoder's padding."""
    at, slack = 0, 3200
    for part in parts:
        at += np.correlate(clip[at : at + slack + len(part)], part).argmax()
        assert np.std(clip[at : at + len(part)] - part) < 0.25 * np.std(part)  # Unrelated sound gives 1.4.
        at += len(part)
    assert len(clip) - at < slack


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


@pytest.mark.parametrize("kind", FFMPEG_FORMATS)
def test_what_ffmpeg_encodes_is_read_whatever_its_suffix(kind, tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(data := ffmpeg_encoded(kind))
    assert_holds(read_clip(data), MONO)
    np.testing.assert_array_equal(read_clip(path), read_clip(data))


@pytest.mark.parametrize(
    ("container", "subtype", "endian", "tolerance"),
    [
        *((*FORMATS[kind], "FILE", 2e-6 if kind in ("mp3", "ogg") else 0) for kind in FORMATS),
        *(("WAV", subtype, "FILE", 0) for subtype in ("PCM_U8", "PCM_32", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM")),
        *(("WAV", subtype, "BIG", 0) for subtype in ("PCM_16", "PCM_24", "FLOAT")),
        *((container, "PCM_16", "FILE", 0) for container in ("AU", "CAF", "NIST", "W64")),
    ],
)
def test_the_samples_are_those_that_libsndfile_reads(container, subtype, endian, tolerance):
    soundfile.write(file := io.BytesIO(), STEREO, 44100, subtype, endian, container)
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")
    np.testing.assert_allclose(read_clip(file.getvalue()), read_clip(expected), rtol=0, atol=tolerance + 2e-7)


def test_a_browsers_recording_with_no_stated_length_is_read():
    assert_holds(read_clip(ffmpeg_encoded("webm", live="1")), MONO)
    assert_holds(read_clip(ffmpeg_encoded("m4a", movflags="frag_keyframe+empty_moov")), MONO)


def test_a_voice_note_with_no_end_of_stream_flag_is_read():
    """Android's recorder does not flag its last Ogg page."""
    data = ffmpeg_encoded("opus")
    page = bytearray(data[(start := data.rindex(b"OggS")) :])
    page[5], page[22:26] = 0, bytes(4)
    page[22:26] = ogg_checksum(page).to_bytes(4, "little")
    assert_holds(read_clip(data[:start] + page), MONO)


@pytest.mark.parametrize(
    ("kind", "between", "second_rate"),
    [
        ("mp3", b"", 16000),
        ("mp3", b"", 48000),
        ("mp3", b"TAG" + bytes(125), 16000),
        ("mp3", id3_tag(np.random.default_rng(0).bytes(50_000)), 16000),
        *((kind, b"", 16000) for kind in ("flac", "opus", "aac", "webm")),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, bytes) else None,
)
def test_files_joined_end_to_end_are_both_heard(kind, between, second_rate):
    second = ffmpeg_encoded(kind, -speech(SECONDS, rate=second_rate), second_rate)
    assert_holds(read_clip(ffmpeg_encoded(kind) + between + second), MONO, -MONO)


@pytest.mark.parametrize("xing", ["0", "1"])
def test_tags_and_padding_do_not_change_an_mp3(xing):
    data, cover = ffmpeg_encoded("mp3", write_xing=xing), id3_tag(np.random.default_rng(0).bytes(2**21))
    assert_holds(expected := read_clip(data), MONO)
    for tagged in cover + data, id3_tag(bytes(99)) + cover + data, data + b"TAG" + bytes(125), data + bytes(500):
        np.testing.assert_array_equal(read_clip(tagged), expected)


def test_a_title_that_is_not_utf_8_is_ignored():
    data = ffmpeg_encoded("flac", title="cafe")
    np.testing.assert_array_equal(read_clip(data.replace(b"cafe", b"caf\xe9")), read_clip(data))


def test_a_video_is_read_for_its_sound_and_refused_if_it_has_none():
    def video(has_sound):
        with av.open(file := io.BytesIO(), "w", "matroska") as container:
            pictures = container.add_stream("mpeg4", 1, width=16, height=16)
            if has_sound:
                sound = container.add_stream("pcm_f32le", 16000, layout="mono")
                frame = av.AudioFrame.from_ndarray(MONO[None], "flt", "mono")
                frame.rate, frame.pts = 16000, 0
                container.mux(sound.encode(frame))
            for _ in range(2 * SECONDS):
                container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        return file.getvalue()

    np.testing.assert_array_equal(read_clip(video(has_sound=True)), MONO)
    assert_refused(video(has_sound=False), "has no audio")


PLAYLISTS = {
    "list.ffconcat": "ffconcat version 1.0\nfile other.aac\n",
    "file.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/other.aac\n#EXT-X-ENDLIST\n",
    "address.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nhttp://127.0.0.1:{port}/a.aac\n#EXT-X-ENDLIST\n",
}


@pytest.fixture
def listener():
    """Gives the port of a local server that hangs up on every caller, and the list of its callers."""
    callers = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda _, caller, __: callers.append(caller)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_address[1], callers
        server.shutdown()


@pytest.mark.parametrize("name", PLAYLISTS)
def test_a_playlist_opens_no_other_file_or_address(name, listener, tmp_path, monkeypatch):
    port, callers = listener
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(ffmpeg_encoded("aac"))
    (path := tmp_path / name).write_text(PLAYLISTS[name].format(folder=tmp_path, port=port))
    assert_refused(name, "it is a playlist")
    assert_refused(path.read_bytes(), "not audio")
    assert not callers
    # Left to itself, FFmpeg follows each playlist.
    frames = []
    with contextlib.suppress(av.FFmpegError), open(name, "rb") as file, av.open(file) as unguarded:
        frames += unguarded.decode(audio=0)
    assert callers if "address" in name else frames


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


def test_an_aiff_that_was_written_to_a_pipe_is_read_in_full():
    data = bytearray(whole := encoded("aiff"))
    for at, size in (4, 0x7F000050), (data.index(b"COMM") + 10, 0x7F000000 // 4), (data.index(b"SSND") + 4, 0x7F000008):
        struct.pack_into(">I", data, at, size)
    np.testing.assert_array_equal(read_clip(data), read_clip(whole))


def test_a_flac_with_no_stated_length_is_read_in_full_up_to_the_limit(monkeypatch):
    data = bytearray(whole := encoded("flac"))
    data[22:26] = bytes(4)  # These bytes hold the sample count.
    np.testing.assert_array_equal(read_clip(data), read_clip(whole))
    monkeypatch.setattr(limits, "MAX_SECONDS", 2)
    assert_refused(data, "longer than the limit")


@pytest.mark.parametrize("tags", [1, 2])
def test_an_mp3_with_id3_tags_is_read_and_checked_for_truncation(tags):
    tag, data = tags * id3_tag(bytes(128)), encoded("mp3")
    assert feature_error(tag + data) < 0.1
    assert_refused(tag + data[: len(data) // 2], "truncated")


@pytest.mark.parametrize("rate", [8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_streamed_mp3_is_read_to_its_end(rate, channels):
    """With no Xing header and large frames first, the decoder greatly underestimates the length."""
    samples = np.zeros((3 * rate, channels))
    samples[: rate // 2] = np.random.default_rng(0).uniform(-0.5, 0.5, (rate // 2, channels))
    data = encoded("mp3", samples, rate)
    frames = data[data.index(data[:2], data.index(b"Xing") + 150) :]
    for tags in range(3):
        assert 3 <= len(read_clip(tags * id3_tag(bytes(128)) + frames)) / 16000 < 3.4


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "ogg"])
@pytest.mark.parametrize("share", [0.3, 0.98])
def test_truncated_files_are_refused(kind, share):
    data = encoded(kind)
    assert_refused(data[: int(share * len(data))], "truncated")


@pytest.mark.parametrize("kind", ["m4a", "aac", "webm"])
def test_truncated_m4a_aac_and_webm_files_are_refused(kind):
    data = ffmpeg_encoded(kind)
    assert_refused(data[: len(data) // 2], "truncated")


def test_a_truncated_ogg_file_is_read_up_to_its_last_whole_page():
    """An Ogg file states no length, so FFmpeg reports nothing. A page's header counts the samples up to its end."""
    data = encoded("ogg", MONO, 16000)
    cut = data[: data.rindex(b"OggS")]
    (count,) = struct.unpack_from("<q", cut, cut.rindex(b"OggS") + 6)
    np.testing.assert_array_equal(read_clip(cut), read_clip(data)[:count])


@pytest.mark.parametrize("kind", ["mp3", "flac", "opus", "m4a", "aac", "webm"])
def test_damage_in_the_middle_is_refused_every_time_and_only_in_its_own_thread(kind):
    def is_refused(data):
        try:
            read_clip(data)
        except PromptError as error:
            return "damaged" in str(error)
        return False

    whole = ffmpeg_encoded(kind, **{"write_xing": "0"} if kind == "mp3" else {})
    damaged = whole[: len(whole) // 2] + bytes(900) + whole[len(whole) // 2 + 900 :]
    with ThreadPoolExecutor(3) as threads:
        assert [*threads.map(is_refused, [damaged, damaged, whole] * 3)] == [True, True, False] * 3
    assert (av.logging.get_level(), av.logging.get_skip_repeated()) == (None, True)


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


def test_length_is_checked_before_decoding():
    data = encoded("wav", np.zeros(7201 * 1000, np.int16), 1000)
    tracemalloc.start()
    try:
        assert_refused(data, "limit of 2 hours")
        assert tracemalloc.get_traced_memory()[1] < 2**22  # The decoded clip would take 460 MB.
    finally:
        tracemalloc.stop()
    assert_refused(np.broadcast_to(np.nan, 7200 * 16000 + 1), "limit of 2 hours")


def test_only_16_khz_arrays_are_accepted_without_the_audio_extra(monkeypatch):
    data = encoded("wav")
    for name in "av", "soxr":
        monkeypatch.setitem(sys.modules, name, None)
    np.testing.assert_array_equal(read_clip((MONO, 16000)), MONO)
    assert_refused(data, r"needs av .* 'jaxspec\[audio\]'")
    assert_refused((STEREO, 44100), r"needs soxr .* 'jaxspec\[audio\]'")


def test_importing_jaxspec_does_not_import_optional_libraries():
    code = "import sys, jaxspec, jaxspec.audio.clips; assert not {'av', 'soxr', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_an_id3_tag_before_another_format_changes_no_sample(kind):
    np.testing.assert_array_equal(read_clip(id3_tag(bytes(2**21)) + encoded(kind)), read_clip(encoded(kind)))
