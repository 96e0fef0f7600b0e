"""`agenerate` and `astream`. Events order what happens, and `PATIENCE` only turns a hang into a failure."""

import asyncio
import concurrent.futures
import contextlib
import gc
import random
import re
import threading
import weakref
from pathlib import Path

import aiohttp.test_utils
import pytest

import jaxspec
from jaxspec.engine.input_processor import InputProcessor
from jaxspec.errors import EngineClosedError, OptionError, PromptError
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, continuation, fake_runners

PATIENCE = 120


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def until_all_is_free(engine):
    kv_cache, sizes = engine.core.scheduler.kv_cache, engine.core.cache_config
    await until(lambda: not engine.core.scheduler.waiting and kv_cache.slots.available() == sizes.slots)
    await asyncio.to_thread(engine.generate, [1], max_tokens=1)  # The last removal may still hold the lock.
    tiny.assert_no_page_is_held(engine)


class Gate:
    """Holds the thread that calls a method, until the event loop opens the gate."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened, method = threading.Event(), threading.Event(), getattr(owner, name)

        def wait_and_call(*args, **options):
            assert threading.current_thread() is not threading.main_thread(), "This would block the event loop."
            self.reached.set()
            assert self.opened.wait(PATIENCE)
            return method(*args, **options)

        monkeypatch.setattr(owner, name, wait_and_call)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("jaxspec")}


@pytest.mark.parametrize("is_real", [False, True], ids=["fake", "real"])
def test_200_streams_equal_their_solo_runs_while_half_are_cancelled(fake, engine, is_real):
    shared, chance = engine("ngram", max_batch=4) if is_real else fake(max_batch=4), random.Random(0)
    cases = [(tiny.prompt(chance.randint(1, 12), seed), {"seed": seed, "max_tokens": 8}) for seed in range(200)]
    expected = [shared.generate(prompt, **options) for prompt, options in cases]
    # A task is cancelled when the stream at its trigger gets its first piece: before it starts, as it runs, or late.
    triggers = {index: max(index - chance.choice([0, 0, 2, 9, 60]), 0) for index in chance.sample(range(200), 100)}
    pieces, tasks, threads, before = [[] for _ in cases], [], set(), set(threading.enumerate())

    async def read(index):
        async for piece in shared.astream(cases[index][0], **cases[index][1]):
            pieces[index].append(piece)
            threads.update(set(threading.enumerate()) - before)
            for victim in [victim for victim, trigger in triggers.items() if trigger <= index]:
                del triggers[victim]
                tasks[victim].cancel()

    async def main():
        tasks.extend(asyncio.create_task(read(index)) for index in range(200))
        await asyncio.wait(tasks)
        await until_all_is_free(shared)

    spared = set(range(200)) - set(triggers)
    run(main())
    for index, (received, solo) in enumerate(zip(pieces, expected, strict=True)):
        tokens = [token for piece in received for token in piece.token_ids]
        assert tokens == solo.token_ids[: len(tokens)]
        if index in spared or not tasks[index].cancelled():
            tasks[index].result()
            tiny.assert_same(received[-1].completion, solo)
            assert "".join(piece.text for piece in received) == solo.text
    assert {bool(received) for received, task in zip(pieces, tasks, strict=True) if task.cancelled()} == {False, True}
    assert len(threads) <= 2


def test_agenerate_returns_what_generate_returns(fake):
    engine = fake(max_batch=2)
    tiny.assert_same(run(engine.agenerate("hi", max_tokens=9)), engine.generate("hi", max_tokens=9))
    outs = run(engine.agenerate([[token] for token in range(9)], max_tokens=5, n=2))
    assert [[one.token_ids for one in two] for two in outs] == [[continuation([token], 5)] * 2 for token in range(9)]
    with pytest.raises(PromptError, match="empty"):
        run(engine.agenerate(""))
    with pytest.raises(OptionError, match="one sample"):
        run(anext(engine.astream("hi", n=2)))


def test_tasks_share_batches_and_draw_seeds_in_the_order_of_their_calls(fake, monkeypatch):
    engine, in_turn = fake(seed=3), fake(seed=3)
    in_turn.generate([[token] for token in range(8)], max_tokens=1)
    gate = Gate(monkeypatch, FakeRunner, "dispatch")

    async def main():
        outs = asyncio.gather(*(engine.agenerate([token], max_tokens=100) for token in range(8)))
        await until(gate.reached.is_set)
        with contextlib.suppress(PromptError):  # This is refused only after the others have been prepared.
            await engine.agenerate("")
        gate.opened.set()
        await outs

    def seeds(of):
        return {row.request.prompt[0]: row.request.seed for batch in of.core.runner.batches for row in batch.rows}

    run(main())
    assert max(len(batch.rows) for batch in engine.core.runner.batches) == 8
    assert seeds(engine) == seeds(in_turn)


@pytest.mark.parametrize(("owner", "name"), [(InputProcessor, "make_requests"), (FakeRunner, "dispatch")])
def test_a_task_is_cancelled_without_waiting_for_the_work_in_progress(fake, monkeypatch, owner, name):
    engine, gate = fake(depth=0), Gate(monkeypatch, owner, name)

    async def main():
        cancelled, other = (asyncio.create_task(engine.agenerate([token], max_tokens=50)) for token in (1, 2))
        await until(gate.reached.is_set)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        gate.opened.set()
        assert (await other).token_ids == continuation([2], 50)
        assert sum(row.request.prompt == [1] for batch in engine.core.runner.batches for row in batch.rows) <= 1
        await until_all_is_free(engine)

    run(main())


def test_leaving_a_stream_frees_its_pages(fake):
    engine = fake()

    async def main():
        async for _ in engine.astream([1]):
            assert engine.core.scheduler.running
            break
        await until_all_is_free(engine)

    run(main())


def test_a_failed_step_reaches_the_task_and_leaves_the_engine_usable(fake, monkeypatch):
    engine = fake()
    with monkeypatch.context() as patch:
        patch.setattr(FakeRunner, "decode", lambda *args, **static: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(engine.agenerate([1]))
    assert run(engine.agenerate([2], max_tokens=9)).token_ids == continuation([2], 9)
    tiny.assert_no_page_is_held(engine)


def test_event_loops_threads_sleep_and_new_weights_share_an_engine(fake):
    engine = fake(max_batch=2)

    async def read(token):
        tokens = []
        async for piece in engine.astream([token], max_tokens=60):
            if not tokens:
                await asyncio.to_thread(engine.sleep if token else lambda: engine.update_weights(engine.loaded.target))
            tokens += piece.token_ids
        return tokens

    def call(token):
        return run(read(token)) if token < 3 else engine.generate([token], max_tokens=60).token_ids

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        assert list(pool.map(call, range(5))) == [continuation([token], 60) for token in range(5)]
    tiny.assert_no_page_is_held(engine)


def test_closing_fails_waiting_tasks_and_threads(fake, monkeypatch):
    engine, gate = fake(max_batch=1), Gate(monkeypatch, FakeRunner, "dispatch")

    def is_closed():
        try:
            engine.as_completed([])
        except EngineClosedError:
            return True

    async def main():
        calls = [engine.agenerate([token]) for token in range(5)]
        calls += [asyncio.to_thread(engine.generate, [9])]
        outs = asyncio.gather(*calls, return_exceptions=True)
        await until(gate.reached.is_set)
        closing = asyncio.create_task(asyncio.to_thread(engine.close))
        await until(is_closed)
        gate.opened.set()
        await closing
        return await outs

    assert [*map(type, run(main()))] == [EngineClosedError] * 6


@pytest.mark.parametrize("is_closed", [False, True], ids=["dropped", "closed"])
def test_an_engine_leaves_no_thread_behind(fake, is_closed):
    before, engine = our_threads(), fake()
    run(engine.agenerate([1], max_tokens=3))
    threads, core = our_threads() - before, weakref.ref(engine.core)
    if is_closed:
        engine.close()
    else:
        del engine
    run(until(lambda: core() is None or (gc.collect() and False)))
    for thread in threads:
        thread.join(PATIENCE)
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_the_manuals_web_handler_streams_and_survives_a_client_that_leaves(target):
    manual = (Path(__file__).parents[2] / "docs/workloads.md").read_text()
    (code,) = (block for block in re.findall(r"^```python\n(.*?)^```", manual, re.S | re.M) if "aiohttp" in block)
    assert len(code.splitlines()) < 20
    with fake_runners():
        engine = jaxspec.Engine(target, None, **tiny.USUAL)
    exec(code, names := {"engine": engine, "jaxspec": jaxspec})
    chat = [{"role": "user", "content": "hi"}]

    async def main():
        async with aiohttp.test_utils.TestClient(aiohttp.test_utils.TestServer(names["app"], host="127.0.0.1")) as web:
            leaving = await web.post("/chat", json=chat)
            await leaving.content.readany()
            leaving.close()
            await until_all_is_free(engine)
            assert (await web.post("/chat", json=[{"role": "user"}])).status == 400
            return await (await web.post("/chat", json=chat)).text()

    assert run(main()) == engine.generate(chat).text
