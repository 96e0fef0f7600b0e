"""A request that fails ends with an error, and the other requests go on."""

import shutil

import jax
import numpy as np
import pytest
import soundfile

import jaxspec
from jaxspec.audio.encoder import AudioEncoder
from jaxspec.engine.core import EngineCore
from jaxspec.engine.detokenizer import Detokenizer
from tests.support import pairs, tiny
from tests.support.fake_runner import FakeRunner, continuation


def check_only_the_second_fails(outs, expected, reason):
    assert [out.finish_reason for out in outs] == ["length", "error", "length"]
    assert reason in outs[1].error
    for index in 0, 2:
        tiny.assert_same(outs[index], expected[index])
        assert outs[index].error is None


def test_a_tokenizer_error_fails_only_its_request(fake, monkeypatch):
    engine, prompts = fake(), [[1], [2], [3]]
    expected, add = engine.generate(prompts, max_tokens=9), Detokenizer.add
    bad_token = expected[1].token_ids[4]
    monkeypatch.setattr(Detokenizer, "add", lambda *args, **kw: 1 / 0 if args[1] == bad_token else add(*args, **kw))
    outs = engine.generate(prompts, max_tokens=9)
    check_only_the_second_fails(outs, expected, "ZeroDivisionError")
    assert outs[1].token_ids == expected[1].token_ids[:4]
    tiny.assert_no_page_is_held(engine)


class FailedArray:
    """The result of a program that failed after it was dispatched. The error shows only when it is read."""

    def __array__(self, *args, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")


@pytest.mark.parametrize("when", ["dispatched", "fetched"])
@pytest.mark.parametrize("program", ["prefill", "decode"])
def test_a_device_error_fails_only_the_request_that_causes_it(fake, monkeypatch, caplog, program, when):
    engine, prompts = fake(), [[1], [2], [3]]
    expected, run = engine.generate(prompts, max_tokens=9), getattr(FakeRunner, program)

    def run_out_of_memory(runner, *args, **static):
        output = run(runner, *args, **static)
        if all(running.request.prompt != [2] for running in runner.batches[-1].rows):
            return output
        return np.asarray(FailedArray()) if when == "dispatched" else output._replace(counts=FailedArray())

    monkeypatch.setattr(FakeRunner, program, run_out_of_memory)
    check_only_the_second_fails(engine.generate(prompts, max_tokens=9), expected, "RESOURCE_EXHAUSTED")
    assert "RESOURCE_EXHAUSTED" in caplog.text
    tiny.assert_no_page_is_held(engine)


def fail_steps(monkeypatch, fails):
    """Makes each decode step raise for which `fails(runner)` is true."""
    decode = FakeRunner.decode
    monkeypatch.setattr(
        FakeRunner, "decode", lambda *args, **kw: np.asarray(FailedArray()) if fails(args[0]) else decode(*args, **kw)
    )


def test_after_one_device_error_requests_rejoin_the_batch_and_stall_no_other(fake, monkeypatch):
    engine, prompts = fake(depth=0, max_batch=6), [[token] for token in range(6)]
    fail_steps(monkeypatch, lambda runner: len(runner.batches) == 12)
    streams = [engine.stream(prompt, max_tokens=60) for prompt in prompts[:4]]
    while len(engine.core.runner.batches) < 12:
        for stream in streams:
            next(stream)
    outs = engine.generate(prompts[4:], max_tokens=20) + [[*stream][-1].completion for stream in streams]
    expected = [continuation(prompt, 20) for prompt in prompts[4:]] + [continuation(one, 60) for one in prompts[:4]]
    assert [out.token_ids for out in outs] == expected
    sizes = [len(batch.rows) for batch in engine.core.runner.batches[12:] if not batch.spans]
    assert max(sizes[:12]) == 6


def test_a_batch_size_that_always_fails_is_retried_ever_more_rarely(fake, monkeypatch, caplog):
    engine, prompts = fake(depth=0), [[1], [2], [3]]
    fail_steps(monkeypatch, lambda runner: len(runner.batches[-1].rows) > 1)
    outs = engine.generate(prompts, max_tokens=80)
    assert [out.token_ids for out in outs] == [continuation(prompt, 80) for prompt in prompts]
    assert len(caplog.records) <= 3 * 4  # Each request runs alone for 1, 4, 16 and then 64 steps.


def test_a_real_engine_recovers_from_a_device_error(engine, monkeypatch):
    speculative, errors = engine("model"), iter([None, None, None, FailedArray()])
    wait_for = speculative.core.runner.wait_for
    monkeypatch.setattr(speculative.core.runner, "wait_for", lambda one: (wait_for(one), np.asarray(next(errors, 0))))
    for token, out in enumerate(speculative.generate([[0], [1]], max_tokens=30)):
        tiny.assert_same(out, engine().generate([token], max_tokens=30))
    assert next(errors, "all were used") == "all were used"


def test_a_request_that_makes_no_progress_is_not_waited_for(fake, monkeypatch):
    decode = FakeRunner.decode
    monkeypatch.setattr(FakeRunner, "decode", lambda *args, **kw: decode(*args, **kw)._replace(counts=np.zeros(1, int)))
    assert "no known reason" in fake().generate([1], max_tokens=90).error


def test_a_file_is_read_again_when_it_is_encoded_and_must_not_have_changed(pair, tmp_path, monkeypatch):
    speech, paths = jaxspec.Engine(pair("speech").target, None, max_batch=1), [tmp_path / name for name in "abc"]
    for frames, path in enumerate(paths, 5):
        soundfile.write(path, pairs.clip(frames), 16000, format="WAV")
    options = {"audio": [[path] for path in paths], "max_tokens": 5, "ignore_eos": True}
    prompts, submit = [[1, speech.audio_token_id]] * 3, EngineCore.add_request
    expected = speech.generate(prompts, **options)
    monkeypatch.setattr(EngineCore, "add_request", lambda *args: (shutil.copy(paths[0], paths[1]), submit(*args)))
    check_only_the_second_fails(speech.generate(prompts, **options), expected, "changed while")


def test_a_clip_that_cannot_be_encoded_fails_only_its_request(pair, monkeypatch):
    speech, prompts = pair("speech").engine(None, chunk_tokens=16, max_batch=2), [[1], tiny.prompt(9), [3]]
    monkeypatch.setattr(AudioEncoder, "__call__", lambda *args: 1 / 0)
    outs = speech.generate(prompts, max_tokens=9, ignore_eos=True)
    check_only_the_second_fails(outs, speech.generate([[1], [2], [3]], max_tokens=9, ignore_eos=True), "audio")
    tiny.assert_no_page_is_held(speech)


def test_the_pages_of_a_clip_that_could_not_be_encoded_are_not_cached(pair, monkeypatch):
    speech, prompt = pair("speech").engine(None, chunk_tokens=16, max_batch=2), tiny.prompt(40)
    with monkeypatch.context() as patch:
        patch.setattr(AudioEncoder, "__call__", lambda *args: 1 / 0)
        assert [out.finish_reason for out in speech.generate([prompt] * 2, max_tokens=2)] == ["error"] * 2
    assert speech.generate(prompt, max_tokens=2).stats.reused_tokens == 0
