"""`generate --input FILE --output FILE`."""

import fcntl
import gc
import json
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from jaxspec import cli
from jaxspec.cli.results_file import ResultsFile
from jaxspec.engine.core import EngineCore
from tests.support import fake_runner

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows([{"prompt": [token]} for token in range(6)])


@pytest.fixture
def job(command):
    def call(*flags, source=INPUT, output=OUTPUT):
        status, _, err = command("generate", "model", "--input", source, "--output", output, "--max-tokens", 3, *flags)
        return status, err

    return call


def write_rows(rows):
    INPUT.write_text("".join(json.dumps(row) + "\n" for row in rows))


def records(path=OUTPUT):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["index"])


def outcomes(path=OUTPUT):
    return [(one["index"], one["seed"], one["token_ids"]) for one in records(path)]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv", "in.txt", "in.parquet"])
def test_each_format_gives_a_record_for_each_row(job, fake, name):
    rows = [{"prompt": "a", "answer": "unused"}, {"prompt": "b", "answer": "unused"}]
    write_rows(rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    for other, text in {"in.json": json.dumps(rows), "in.csv": "prompt\na\nb\n", "in.txt": "a\n\nb\n"}.items():
        Path(other).write_text(text)
    assert job(source=name) == (0, "[2 rows in out.jsonl: 2 new, 0 with an error]\n")
    expected = fake().generate([[user("a")], [user("b")]], max_tokens=3)
    assert [(one["index"], one["text"]) for one in records()] == [(0, expected[0].text), (1, expected[1].text)]


def test_each_row_runs_with_the_seed_in_its_record(job, monkeypatch):
    requests, add = [], EngineCore.add_request
    monkeypatch.setattr(EngineCore, "add_request", lambda core, one: requests.append(one) or add(core, one))
    seeds = []
    for number, flags in enumerate([["--seed", 1], ["--seed", 1], ["--seed", 2], [], []]):
        job(*flags, output=(output := Path(f"{number}.jsonl")))
        seeds.append([one["seed"] for one in records(output)])
        assert [(one.seed, one.params.temperature) for one in requests[-6:]] == [(s, bool(flags)) for s in seeds[-1]]
    assert seeds[0] == seeds[1]
    assert len({seed for row in seeds[1:] for seed in row}) == 24
    assert seeds[0][0] == 8087286989987418  # A released seed keeps its tokens.


def test_a_job_goes_on_from_any_point_with_the_same_seeds(job):
    job()
    whole, expected = OUTPUT.read_bytes(), outcomes()
    first = whole.index(b"\n") + 1
    for size in [first, first + 1, first + 30, first + 70, len(whole) // 2, len(whole) - 1, len(whole)]:
        OUTPUT.write_bytes(whole[:size])
        assert job("--max-batch", 2, "--depth", 1)[0] == 0
        assert outcomes() == expected
        assert OUTPUT.read_bytes().startswith(whole[: whole.rindex(b"\n", 0, size)])
    OUTPUT.write_bytes(whole[:40])
    assert (job()[0], len(records())) == (0, 6)


def test_the_samples_of_a_row_share_its_line(job):
    assert (job("-n", 2)[0], job("-n", 2)[1].count("0 new")) == (0, 1)
    assert [one["token_ids"] for one in records()[4]["completions"]] == [fake_runner.continuation([4], 3)] * 2


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda lines: write_rows([[1]] * 6) or lines, [], "answers another input"),
        (lambda lines: lines, ["--seed", 1], "other options"),
        (lambda lines: lines, ["--system", "a"], "other options"),
        (lambda lines: lines, ["--quantize", "int8"], "other options"),
        (lambda lines: [lines[0][:70]], ["--top-k", 1], "other options"),
        (lambda lines: [b'{"index": 0}'], [], "is not a record"),
        (lambda lines: [lines[0], b"\n", lines[1]], [], "Line 2 of out.jsonl is not a record"),
        (lambda lines: [lines[0][:99] + b"\n", lines[1][:99]], [], "Line 1 of out.jsonl is damaged"),
        (lambda lines: [lines[0], lines[0], lines[1][:99]], [], "Line 2 of out.jsonl repeats a row"),
    ],
)
def test_an_output_that_is_not_this_jobs_is_left_alone(job, change, flags, message):
    job()
    OUTPUT.write_bytes(content := b"".join(change(OUTPUT.read_bytes().splitlines(keepends=True))))
    status, err = job(*flags)
    assert (status, message in err, OUTPUT.read_bytes()) == (2, True, content)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"output": INPUT}, "part of --input"),
        ({"source": "."}, "part of --input"),
        ({"output": "."}, "regular file"),
        ({"output": "absent/out.jsonl"}, "cannot be written"),
        ({"source": "absent.jsonl"}, "does not exist"),
    ],
)
def test_bad_paths_are_refused(job, paths, message):
    status, err = job(**paths)
    assert (status, message in err, OUTPUT.exists()) == (2, True, False)


def test_a_second_writer_is_refused(job):
    with OUTPUT.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        status, err = job()
    assert (status, "Another process is writing it" in err, OUTPUT.read_bytes()) == (2, True, b"")


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("in.jsonl", b'{"prompt": "torn', "not valid JSON"),
        ("in.jsonl", b'{"prompt": "unclosed"', "not valid JSON"),
        ("in.jsonl", b'"prompt": "no braces"', "not valid JSON"),
        ("in.jsonl", b'{"question": "a"}', "needs"),
        ("in.jsonl", b'{"prompt": "\xff"}', "UTF-8"),
        ("in.jsonl", b'{"prompt": [999]}', "Token ids"),
        ("in.jsonl", b'{"prompt": "%s"}' % (b"long" * 40), "max_context"),
        ("in.jsonl", b'{"prompt": "a", "chat_template_kwargs": [1]}', "not an object"),
        ("in.jsonl", b'{"text": "a", "chat_template_kwargs": {"a": 1}}', "which chat_template_kwargs needs"),
        ("in.csv", b"a,b", "2 cells"),
        ("in.csv", b'"a"b', "not a valid row"),
    ],
)
def test_a_bad_row_gets_an_error_record(job, name, bad, message):
    Path(name).write_bytes(b'prompt\n"a"\n%s\n"b"\n' % bad if name == "in.csv" else b'"a"\n%s\n"b"\n' % bad)
    for new in (3, 0):
        assert job(source=name) == (1, f"[3 rows in out.jsonl: {new} new, 1 with an error]\n")
    assert [one["finish_reason"] for one in records()] == ["length", "error", "length"]
    assert records()[1]["error"].startswith(f"Line {2 + (name == 'in.csv')} of {name}")
    assert message in records()[1]["error"]


@pytest.mark.parametrize(("name", "text"), [("in.csv", 'prompt\na\n"b\nc\n'), ("in.json", '["a", b, "c"]')])
def test_a_file_whose_rows_cannot_be_told_apart_is_refused_before_any_runs(job, name, text):
    Path(name).write_text(text)
    assert (job(source=name)[0], OUTPUT.exists()) == (2, False)


def test_an_option_that_no_row_could_use_writes_no_records(job):
    assert (job("--stop-token-ids", 999)[0], OUTPUT.read_bytes()) == (2, b"")


def test_an_input_that_changes_during_the_job_is_reported(job, monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda history: write_rows([[1]] * 7) or 1)
    status, err = job()
    assert (status, "changed during the job" in err) == (2, True)


def test_a_rows_own_options_reach_the_engine(job, asked):
    own = {"tools": [{"name": "f"}], "chat_template_kwargs": {"enable_thinking": False}}
    answered = [{"role": "system", "content": "own"}, user("b"), {"role": "assistant", "content": "c"}]
    rows = [{"prompt": "a", **own}, {"messages": answered}, {"text": "c"}]
    columns = {name: [row.get(name) for row in rows] for name in ("prompt", "messages", "text", *own)}
    pyarrow.parquet.write_table(pyarrow.table(columns), "in.parquet")
    job("--system", "Hm.", source="in.parquet")
    system = {"role": "system", "content": "Hm."}
    assert [(prompt, options) for prompt, _, options in asked] == [([system, user("a")], own), (answered[:2], {})]
    assert "which --system needs" in records()[2]["error"]


def test_raw_rows_are_continued_and_cannot_have_tools(job, asked):
    write_rows([{"prompt": "a"}, {"prompt": "b", "tools": [{"name": "f"}]}])
    job("--raw")
    assert ([prompt for prompt, _, _ in asked], "which tools needs" in records()[1]["error"]) == (["a"], True)


def test_memory_does_not_grow_with_the_rows(job, monkeypatch):
    write_rows([[index % 256] for index in range(1000)])
    blocks, write = [], ResultsFile.write

    def measure_and_write(self, index, fields):
        if index in (150, 900):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        write(self, index, fields)

    monkeypatch.setattr(ResultsFile, "write", measure_and_write)
    monkeypatch.setattr(fake_runner.FakeRunner, "dispatch", fake_runner.ModelRunner.dispatch)  # It keeps no batches.
    assert job("--max-batch", 1, "--depth", 0)[0] == 0
    assert blocks[1] - blocks[0] < 750


@pytest.mark.exhaustive
def test_a_killed_process_loses_and_repeats_nothing(target, engine):
    write_rows([[index % 256] for index in range(600)])
    args = f"generate {target} --input {INPUT} --output {OUTPUT} --max-tokens 20 --seed 5 --depth 2".split()
    with subprocess.Popen([sys.executable, "-m", "jaxspec", *args]) as child:
        while not (OUTPUT.exists() and OUTPUT.stat().st_size):
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.01)
        child.kill()
    assert (child.returncode, OUTPUT.read_bytes().count(b"\n") < 600) == (-signal.SIGKILL, True)
    assert cli.main(args) == 0
    assert [index for index, _, _ in outcomes()] == list(range(600))
    for index, seed, tokens in outcomes()[::60]:
        assert tokens == engine().generate([index % 256], seed=seed, max_tokens=20).token_ids


def test_an_answer_in_capitals_is_dropped_and_a_system_message_needs_a_chat(job):
    write_rows([{"Prompt": [1], "Answer": [2]}, {"prompt": [1], "system": "Hm."}])
    assert job()[0] == 1
    answered, refused = records()
    assert answered["prompt_token_ids"] == [1]
    assert "only a chat can use it" in refused["error"]


def test_a_template_that_no_row_could_use_ends_the_job_and_leaves_no_line(job):
    write_rows([{"prompt": "a"}])
    status, err = job("--chat-template", "template.jinja")
    assert (status, OUTPUT.read_text() if OUTPUT.exists() else "") == (2, "")
    assert "For a file, pass its text" in err
