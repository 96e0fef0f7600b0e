"""Long batches, threads, interruptions and requests that fail."""

import concurrent.futures
import gc
import itertools
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from argparse import Namespace

import jax
import numpy as np
import pytest
import soundfile

import jaxspec
from jaxspec import SamplingParams
from jaxspec.audio.encoder import AudioEncoder
from jaxspec.engine.detokenizer import Detokenizer
from jaxspec.engine.dispatcher import Dispatcher
from jaxspec.scheduler.request import Request
from jaxspec.scheduler.scheduler import Scheduler
from jaxspec.utils import compile_cache, progress
from tests.support import pairs, tiny


def press_ctrl_c(*args):
    raise KeyboardInterrupt


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of requests in each step."""
    sizes, decode = [], Dispatcher.decode
    monkeypatch.setattr(Dispatcher, "decode", lambda *args: (sizes.append(len(args[1])), decode(*args))[1])
    return sizes


def test_a_row_that_frees_up_is_filled_while_a_long_request_runs(engine, batch_sizes):
    params = [SamplingParams(max_tokens=count) for count in (100, *[10] * 6)]
    outs = engine(max_batch=2).generate([[token] for token in range(7)], params)
    assert [len(out.token_ids) for out in outs] == [100, *[10] * 6]
    assert (len(batch_sizes), batch_sizes.count(2)) == (99, 6 * 9)


def test_each_pass_is_dispatched_before_the_one_before_it_is_read(engine, monkeypatch):
    events = []
    for owner, name in (Dispatcher, "prefill"), (Dispatcher, "decode"), (Request, "record"):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, name=name, call=call: (events.append(name), call(*args))[1])
    engine(reuse_prefixes=False).generate(tiny.prompt(40), max_tokens=4)
    assert " ".join(events) == "prefill prefill record prefill record record decode decode record decode record record"


def test_prompts_do_not_starve_an_open_stream(engine, batch_sizes):
    stream = engine().stream([1], max_tokens=100)
    next(stream)
    engine().generate([[token] for token in range(40)] + [tiny.prompt(120)] * 2, max_tokens=1, prompt_logprobs=0)
    assert len(batch_sizes) >= (40 + 2 * 8) // 8 - 1
    tiny.assert_same([*stream][-1].completion, engine().generate([1], max_tokens=100))


def test_a_later_call_does_not_wait_for_the_whole_of_a_long_batch(engine, monkeypatch):
    plain, started, prefill = engine(max_batch=2), [], Dispatcher.prefill
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def note(self, seat, *args):
            if not started:
                pool.submit(plain.generate, [200], max_tokens=2)
                while plain._turns._turnstile.acquire(blocking=False):  # Until that call is next in line.
                    plain._turns._turnstile.release()
            started.append(seat.request.tokens[0])
            return prefill(self, seat, *args)

        monkeypatch.setattr(Dispatcher, "prefill", note)
        plain.generate([[token] for token in range(20)], max_tokens=2)
    assert started.index(200) == 4


def test_leaving_a_stream_frees_its_pages(engine):
    speculative = engine("model")
    for _ in zip(range(3), speculative.stream([1]), strict=False):
        pass
    tiny.assert_no_page_is_held(speculative)
    tiny.assert_same(speculative.generate([2], max_tokens=20), engine().generate([2], max_tokens=20))


@pytest.mark.parametrize("interrupted_token", range(0, 12, 2))
def test_an_interrupt_leaves_the_engine_and_an_open_stream_usable(engine, monkeypatch, interrupted_token):
    speculative, options = engine("model"), {"max_tokens": 8, "logprobs": 1}
    stream = speculative.stream([1], **options)
    pieces, calls, add = [next(stream)], itertools.count(), Detokenizer.add

    def interrupt_once(*args, **keywords):
        if next(calls) == interrupted_token:
            raise KeyboardInterrupt
        add(*args, **keywords)

    monkeypatch.setattr(Detokenizer, "add", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        speculative.generate([2])
    pieces += stream
    tiny.assert_same(pieces[-1].completion, engine().generate([1], **options))
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text
    tiny.assert_no_page_is_held(speculative)


def test_an_interrupt_at_any_call_leaves_the_engine_to_other_threads(engine):
    plain, expected = engine(), engine().generate([2], max_tokens=2)
    files = "/engine.py", "/lock.py", "/scheduler.py", "/kv_cache_manager.py", "/page_pool.py"

    def is_interrupted(point):
        points = itertools.count()

        def interrupt(frame, event, argument):  # Python looks for signals where these two events occur.
            if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files) and next(points) == point:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            plain.generate([2], max_tokens=2)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return next(points) > point

    outs = []
    for point in itertools.takewhile(is_interrupted, itertools.count()):
        other = threading.Thread(target=lambda: outs.append(plain.generate([2], max_tokens=2)), daemon=True)
        other.start()
        other.join(timeout=60)
        tiny.assert_same(outs[point], expected)
        tiny.assert_no_page_is_held(plain)
    assert len(outs) > 100


def test_an_interrupt_while_waiting_for_the_device_keeps_the_cache(engine, monkeypatch):
    plain, prompt, waits = engine(), tiny.prompt(40, seed=77), itertools.count()
    plain.generate([1], max_tokens=2)  # Compiling waits too.
    with monkeypatch.context() as patch:
        patch.setattr(jax, "block_until_ready", lambda _: next(waits) == 5 and press_ctrl_c())
        with pytest.raises(KeyboardInterrupt):
            plain.generate(prompt, max_tokens=20)
    tiny.assert_no_page_is_held(plain)
    warm = plain.generate(prompt, max_tokens=20)
    assert warm.stats.reused_tokens == 32
    tiny.assert_same(warm, engine(reuse_prefixes=False).generate(prompt, max_tokens=20))


def test_a_pool_that_an_interrupt_has_spoilt_is_freed_at_once(engine, monkeypatch):
    engine().generate([1], max_tokens=2)
    held_by_a_traceback = jax.tree.leaves(engine()._runner._state)
    monkeypatch.setattr(Dispatcher, "admit", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        engine().generate([1])
    assert {array.is_deleted() for array in held_by_a_traceback} == {True}


def test_threads_may_share_engines(engine):
    engines = [engine("model"), engine("ngram")]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda token: engines[token % 2].generate([token], max_tokens=30), range(8)))
    for token, out in enumerate(outs):
        tiny.assert_same(out, engine().generate([token], max_tokens=30))


def test_a_stream_that_is_collected_in_the_middle_of_a_turn(engine, monkeypatch):
    speculative, expected = engine("model"), engine().generate([2], max_tokens=20)
    abandoned = speculative.stream([1])
    next(abandoned)
    record = Request.record
    monkeypatch.setattr(Request, "record", lambda *args: (record(*args), abandoned.close()))
    tiny.assert_same(speculative.generate([2], max_tokens=20), expected)
    tiny.assert_no_page_is_held(speculative)


def test_threads_share_steps(engine, batch_sizes):
    plain, together = engine(), threading.Barrier(3)

    def read(token):
        stream = plain.stream([token], max_tokens=100)
        together.wait()
        return [*stream][-1].completion

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        outs = list(pool.map(read, range(3)))
    assert 3 in batch_sizes
    for token, out in enumerate(outs):
        tiny.assert_same(out, plain.generate([token], max_tokens=100))
    tiny.assert_no_page_is_held(plain)


def test_the_finished_results_of_an_interrupted_batch(engine, target, monkeypatch):
    prompts, params = [[1], [2], [3]], [SamplingParams(max_tokens=count, seed=1) for count in (90, 3, 90)]
    params[1] = SamplingParams(max_tokens=3, seed=1, n=2)
    expected, record = engine().generate(prompts, params), Request.record

    def interrupt(request, *args):
        if len(request.tokens) > 20:
            raise KeyboardInterrupt
        record(request, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Request, "record", interrupt)
        with pytest.raises(KeyboardInterrupt, match="partial_results") as caught:
            engine().generate(prompts, params)
    first, samples, last = engine().partial_results
    assert (first, last, caught.value.partial_results) == (None, None, engine().partial_results)
    for sample, whole in zip(samples, expected[1], strict=True):
        tiny.assert_same(sample, whole)
    tiny.assert_no_page_is_held(engine())
    tiny.assert_same(engine().generate(prompts, params)[0], expected[0])


def check_only_the_second_fails(outs, expected, reason):
    assert [out.finish_reason for out in outs] == ["length", "error", "length"]
    assert reason in outs[1].error
    for index in 0, 2:
        tiny.assert_same(outs[index], expected[index])
        assert outs[index].error is None


def test_a_tokenizer_that_fails_on_one_output(engine, monkeypatch):
    prompts, params = [[1], [2], [3]], [SamplingParams(stop=stop, max_tokens=9) for stop in (None, "fault", None)]
    expected, add = engine().generate(prompts, params), Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", lambda self, *args, **kw: 1 / 0 if self._stops else add(self, *args, **kw))
    check_only_the_second_fails(engine().generate(prompts, params), expected, "ZeroDivisionError")
    tiny.assert_no_page_is_held(engine())


class Spoilt:
    """A result that fails only when it is read, as one of a pass that was dispatched without waiting."""

    def __array__(self, *args, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")


@pytest.mark.parametrize("when", ["dispatched", "read"])
@pytest.mark.parametrize("program", ["prefill", "decode"])
def test_a_request_for_which_the_device_has_no_memory(engine, monkeypatch, caplog, program, when):
    prompts = [[1], [2], [3]]
    expected, dispatch = engine().generate(prompts, max_tokens=9), getattr(Dispatcher, program)

    def run_out(self, seats, *args):
        results = dispatch(self, seats, *args)
        if all(seat.request.tokens[0] != 2 for seat in (seats if program == "decode" else [seats])):
            return results
        if when == "dispatched":
            np.asarray(Spoilt())
        return results._replace(failed=Spoilt()) if program == "decode" else (results[0], Spoilt())

    monkeypatch.setattr(Dispatcher, program, run_out)
    check_only_the_second_fails(engine().generate(prompts, max_tokens=9), expected, "RESOURCE_EXHAUSTED")
    assert "RESOURCE_EXHAUSTED" in caplog.text
    tiny.assert_no_page_is_held(engine())


def test_a_request_that_makes_no_progress_is_not_waited_for(engine, monkeypatch):
    decode = Dispatcher.decode
    monkeypatch.setattr(Dispatcher, "decode", lambda *args: decode(*args)._replace(counts=np.zeros(1, int)))
    assert "no known reason" in engine().generate([1], max_tokens=9).error


def test_a_file_is_read_again_in_its_turn_and_must_not_have_changed(pair, tmp_path, monkeypatch):
    speech, paths = jaxspec.Engine(pair("speech").target, None, max_batch=1), [tmp_path / name for name in "abc"]
    for frames, path in enumerate(paths, 5):
        soundfile.write(path, pairs.clip(frames), 16000, format="WAV")
    options = {"audio": [[path] for path in paths], "max_tokens": 5, "ignore_eos": True}
    prompts, submit = [[1, speech.audio_token_id]] * 3, Scheduler.submit
    expected = speech.generate(prompts, **options)
    monkeypatch.setattr(Scheduler, "submit", lambda *args: (shutil.copy(paths[0], paths[1]), submit(*args)))
    check_only_the_second_fails(speech.generate(prompts, **options), expected, "changed while")


def test_a_clip_that_cannot_be_encoded(pair, monkeypatch):
    speech, prompts = pair("speech").engine(None, chunk_tokens=16, max_batch=2), [[1], tiny.prompt(9), [3]]
    monkeypatch.setattr(AudioEncoder, "__call__", lambda *args: 1 / 0)
    outs = speech.generate(prompts, max_tokens=9, ignore_eos=True)
    check_only_the_second_fails(outs, speech.generate([[1], [2], [3]], max_tokens=9, ignore_eos=True), "audio")
    tiny.assert_no_page_is_held(speech)


def test_a_bar_appears_for_a_long_batch_that_is_watched_or_on_request(engine, capsys, monkeypatch):
    def printed(prompts, **options):
        engine().generate(prompts, max_tokens=2, **options)
        return capsys.readouterr().err

    batch = [[1], [2], [3]]
    assert "3/3" in printed(batch, progress=True)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert not printed(batch)
    printed([1])  # Compiling has a notice of its own.
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "3/3" in printed(batch)
    assert not printed(batch, progress=False) + printed([1])


def test_an_engine_keeps_nothing_of_finished_requests(engine):
    def run(first):
        engine().generate([tiny.prompt(40, seed) for seed in range(first, first + 200)], max_tokens=4)
        gc.collect()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{jaxspec.__path__[0]}/*")])
        return len(snapshot.traces)

    tracemalloc.start()
    try:
        before, after = run(0), run(200)
    finally:
        tracemalloc.stop()
    assert after - before < 100


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_needed(tmp_path, target, assert_refused):
    folder = tiny.clone(target, tmp_path)
    tiny.edit_json(folder / "config.json", intermediate_size=10**7, num_hidden_layers=200)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, r"take at least 576\.00 GB, but [\d.]+ GB is free")
    assert_refused(folder, r"take at least 576\.00 GB on each of 2 devices", tensor_parallel=2, dtype="float32")


@pytest.mark.exhaustive
def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path, target):
    script = f"""
import jax, jaxspec
events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event.rpartition("/")[2]))
print(jaxspec.generate({str(target)!r}, [1], max_tokens=5).token_ids, "cache_hits" in events, "cache_misses" in events)
"""
    settings = {"JAX_ENABLE_COMPILATION_CACHE": "true", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    env = os.environ | settings | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    cold, warm = (subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True) for _ in "12")
    assert cold.stdout.endswith("False True\n"), cold.stderr
    assert (warm.stdout, warm.stderr) == (cold.stdout.replace("False True", "True False"), "")


@pytest.mark.parametrize(("chosen", "kept"), [(1.0, 0.1), (5.0, 5.0)], ids=["the default of JAX", "the user's"])
def test_small_programs_are_cached_unless_the_user_set_a_threshold(tmp_path, monkeypatch, chosen, kept):
    threshold = "jax_persistent_cache_min_compile_time_secs"
    settings = jax.config.values | {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    settings[threshold] = chosen
    monkeypatch.setattr(compile_cache, "jax", Namespace(config=Namespace(values=settings, update=settings.__setitem__)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_cache.enable()
    assert settings["jax_compilation_cache_dir"] == str(tmp_path / "jaxspec" / "compiled")
    assert settings[threshold] == kept
