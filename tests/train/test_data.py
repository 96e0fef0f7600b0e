"""Tests the formats of training data, and how a budget is divided between collecting data and training."""

import codecs
import copy
import csv
import io
import json
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxspec import JaxspecError, cli
from jaxspec.inputs import data_files
from jaxspec.inputs.records import Data
from jaxspec.train import tasks
from jaxspec.train.progress import DATA_SHARE, TrainProgress
from tests.support import tiny

USER, ANSWER = {"role": "user", "content": "Où?\u2028"}, {"role": "assistant", "content": "Ici."}
SHARE_GPT = [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "Ici."}]
KINDS = [  # Each entry has a record, its parsed content, and whether the target answers it.
    ({"messages": [USER], "id": 1}, [USER], True),
    ({"messages": [USER, ANSWER]}, [USER, ANSWER], False),
    ({"conversations": SHARE_GPT}, [USER, ANSWER], False),
    ({"prompt": USER["content"], "text": None}, [USER], True),
    ({"prompt": USER["content"], "completion": "Ici."}, [USER, ANSWER], False),
    ({"text": "One.\nTwo."}, "One.\nTwo.", False),
    ({"prompt": [1, 2]}, [1, 2], True),
    (USER["content"], [USER], True),
    ({"prompt": [1, 2], "completion": [3]}, [1, 2, 3], False),
    ({"prompt": USER["content"], "answer": 0}, [USER, {"role": "assistant", "content": "0"}], False),
    ({"system": "Be", "conversations": SHARE_GPT}, [{"role": "system", "content": "Be"}, USER, ANSWER], False),
    ({"messages": [USER | {"role": "USER"}, ANSWER | {"role": "Assistant"}]}, [USER, ANSWER], False),
    (
        {"conversations": [USER | {"role": "Human "}, {"role": None, "from": "GPT", "value": "Ici."}]},
        [USER, ANSWER],
        False,
    ),
    ({"messages": [USER | {"role": "Narrator"}]}, [USER | {"role": "Narrator"}], True),
    ({"prompt": USER["content"], "Response": "Ici."}, [USER, ANSWER], False),
    ({"messages": json.dumps([USER])}, [USER], True),
    ({"text": "One.", "turns": 3, "tools": ""}, "One.", False),
]
VALUES = [value for value, _, _ in KINDS]
LINES = [json.dumps(value, ensure_ascii=False) for value in VALUES]
FILES = {
    "clean.jsonl": "\n".join(LINES).encode(),
    "windows.JSONL": codecs.BOM_UTF8 + "\r\n  \r\n".join(["", *LINES, ""]).encode(),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES).encode(),
    "wide.jsonl": "\n".join(LINES).encode("utf-16"),
    "array.json": codecs.BOM_UTF8 + json.dumps(VALUES, indent=2).encode(),
    "one line.json": json.dumps(VALUES).encode(),
    "lines.json": "\n".join(LINES).encode(),
    "no suffix": "\n".join(LINES).encode(),
}


def contents(given):
    def role_and_content(content):
        is_chat = isinstance(content[0], dict)
        return [{"role": one["role"], "content": one["content"]} for one in content] if is_chat else content

    return [(role_and_content(record.content), record.is_prompt) for record in Data(given)]


@pytest.mark.parametrize("piece", [16, data_files.PIECE])
@pytest.mark.parametrize("name", FILES)
def test_every_file_format_gives_the_same_records(tmp_path, monkeypatch, name, piece):
    monkeypatch.setattr(data_files, "PIECE", piece)
    (tmp_path / name).write_bytes(FILES[name])
    assert contents(tmp_path / name) == contents(iter(VALUES)) == [kind[1:] for kind in KINDS]


PROMPTS = ["Où, et quand ?", 'Say "hi";\tthen\n\nstop|go', "007", "NA", " x" * 100_000]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {argument: {"type": "string"}}}}}
    for name, argument in [("weather", "city"), ("clock", "zone")]
]


def user(text):
    return [{"role": "user", "content": text}]


def table(rows, delimiter=","):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(rows)
    return file.getvalue()


ROWS = [["id", " Prompt", "response"], *([index, prompt, ""] for index, prompt in enumerate(PROMPTS))]
TABLES = {
    "plain.csv": table(ROWS).encode(),
    "one column.csv": table([row[1:2] for row in ROWS]).encode(),
    "excel.CSV": table([[""] * 3, *ROWS, [""] * 3, []], ";").replace("n\n\n", "n\r\n\r\n").encode("utf-8-sig"),
    "joined.csv": table(ROWS[:3]).encode("utf-8-sig") + table([ROWS[0], *ROWS[3:]]).encode("utf-8-sig"),
    "noted.csv": ("sep=|\n" + table(ROWS, "|")).encode(),
    "wide.tsv": table(ROWS, "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", TABLES)
def test_each_row_of_a_csv_file_is_a_record(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name])
    assert contents([str(tmp_path / name)]) == contents(tmp_path) == [(user(prompt), True) for prompt in PROMPTS]


def test_spaces_after_delimiters_are_dropped_if_the_header_has_them_too(tmp_path):
    (tmp_path / "data.csv").write_text('id, prompt\n1, "Well, why?"\n2, How?')
    assert contents(tmp_path) == [(user("Well, why?"), True), (user("How?"), True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"Why?\nHow?\nWhen?", r"Line 1 .* must be a header.*'Why\?'"),
        (b"prompt,Prompt\na,b", 'two columns named "prompt"'),
        (b'prompt\n"a\nb"\nWell, why?', "Line 4 .* 2 cells, and the header has 1"),
        (b"prompt,answer\nFirst half\nsecond half,b", "Line 2 .* 1 cells, and the header has 2"),
        (b'\nprompt\na\n"never closed\nb', "Line 4 .* unexpected end of data"),
        (b"id,prompt\n1,a\n2,", 'Line 3 .* "prompt" that is empty'),
        (b"prompt\ncaf\xe9", "Line 2 .* not valid UTF-8"),
        (b"messages\n\"[{'role': 'user'}]\"", "Line 2 .* list of messages, or its JSON"),
        (b"prompt\n", "no records"),
    ],
)
def test_a_bad_csv_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "data.csv").write_bytes(text)
    with pytest.raises(JaxspecError, match=message):
        Data(tmp_path / "data.csv")


def test_parquet_rows_are_read_without_the_nulls_that_parquet_adds(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    rows = [{"messages": [USER, call], "tools": TOOLS, "id": 1}, {"messages": [USER], "tools": None, "id": 2}] * 200
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=150)
    assert [(one.content, one.tools) for one in Data(tmp_path)] == [(row["messages"], row["tools"]) for row in rows]


def test_a_bad_parquet_file_is_refused_with_the_cause(tmp_path, monkeypatch):
    def assert_refused(message):
        with pytest.raises(JaxspecError, match=message):
            Data(path)

    pq.write_table(pa.table({"question": ["a"]}), path := tmp_path / "a.parquet")
    assert_refused("as a column, but has question")
    pq.write_table(pa.table({"prompt": ["a", " "]}), path)
    assert_refused("Row 2 of .* empty")
    path.write_bytes(path.read_bytes()[:-20])
    assert_refused("cannot be read as Parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert_refused(r"jaxspec\[parquet\]")


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_a_records_tools_reach_the_chat_template(tools):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "{{ tools | tojson }}" + tokenizer.chat_template
    (task,) = tasks.from_records(Data([{"messages": [USER], "tools": tools}]), tokenizer, tiny.VOCAB, 1024)
    assert task.tokens == tokenizer.apply_chat_template([USER], TOOLS, add_generation_prompt=True)["input_ids"]
    assert "weather" in tokenizer.decode(task.tokens)


def test_a_records_keywords_reach_the_chat_template():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "{{ enable_thinking }}" + tokenizer.chat_template
    data = Data([{"messages": [USER], "chat_template_kwargs": '{"enable_thinking": false}'}])
    (task,) = tasks.from_records(data, tokenizer, tiny.VOCAB, 1024)
    assert tokenizer.decode(task.tokens).startswith("False")


def test_a_model_with_no_chat_template_gets_the_text_of_parts_and_refuses_tools():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = None
    (task,) = tasks.from_records(Data([user([{"type": "text", "text": "Hi"}])]), tokenizer, tiny.VOCAB, 128)
    assert task.tokens == tokenizer.encode("Hi")
    with pytest.raises(JaxspecError, match=r"Record 1 .* cannot be shown tools"):
        tasks.check(Data([[USER], {"messages": [USER], "tools": TOOLS}]), tokenizer, tiny.VOCAB)


def test_the_digest_of_a_list_follows_its_records():
    digests = [Data(given).digest() for given in (["a", "b"], ("a", "b"), ["b", "a"], iter(["a", "b"]))]
    assert (digests[0] == digests[1] != digests[2], digests[3]) == (True, None)


def test_text_files_are_read_whole_and_hidden_folders_are_skipped(tmp_path, monkeypatch):
    text = "".join(f"[{number}] A line.\n" for number in range(3000))
    (tmp_path / "my data" / ".hidden").mkdir(parents=True)
    (tmp_path / "my data" / "a.txt").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    (tmp_path / "my data" / ".hidden" / "b.txt").write_text("left out")
    monkeypatch.setenv("HOME", str(tmp_path))
    for given in ("~/my data", [str(tmp_path / "my data" / "a.txt")]):
        pieces = contents(given)
        assert ("".join(piece for piece, _ in pieces), {is_prompt for _, is_prompt in pieces}) == (text, {False})


def test_the_output_folder_is_skipped_and_missing_or_unsupported_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.txt", "corpus/b.txt", "corpus/head/config.json":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for given in ["a.txt", "corpus"], ["corpus"]:
        assert [record.content for record in Data(given, tmp_path / "corpus/head")] == [*given[:-1], "corpus/b.txt"]
    (tmp_path / "corpus/train.arrow").touch()
    for given, message in (["a.txt", "corpse"], "corpse does not exist"), ("corpus", "train.arrow cannot be read"):
        with pytest.raises(JaxspecError, match=message):
            Data(given)


def test_an_os_error_from_an_iterable_is_reported_as_a_data_error():
    def source():
        yield "Hi"
        raise ConnectionError("gone")

    with pytest.raises(JaxspecError, match=r"data could not be read.*gone"):
        list(Data(source()))


def test_a_huge_chat_is_cut_before_it_is_tokenized(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_CHAT_CHARACTERS", 40)
    data = Data([{"prompt": "x" * 999 + "?", "completion": "y" * 999}])
    (task,) = tasks.from_records(data, tiny.tokenizer(), tiny.VOCAB, 128)
    assert f"user: {'x' * 20}?\nassistant: {'y' * 21}\n" in tiny.tokenizer().decode(task.tokens)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"question": "a"}', 'needs "messages".*has question'),
        (b'{"prompt": " "}', "empty"),
        (b'{"text": 3}', "no text"),
        (b'{"prompt": "a", "tools": ["search"]}', "not a list of JSON schemas"),
        (b'{"text": "a", "tools": [{"name": "f"}]}', "only a chat can use them"),
        (b'{"messages": [{"role": "user"}]}', r"message \(0\) without"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
    ],
)
@pytest.mark.parametrize("as_array", [False, True])
def test_the_error_for_a_bad_record_gives_its_line(tmp_path, line, message, as_array):
    lines = [*[b'{"text": "fine"}'] * 1000, line, b'{"text": "fine"}']
    path = tmp_path / ("data.json" if as_array else "data.jsonl")
    path.write_bytes(b"[\n" + b",\n".join(lines) + b"]" if as_array else b"\r\n" + b"\r\n".join(lines))
    with pytest.raises(JaxspecError, match=f"Line 1002 of {re.escape(str(path))} .*{message}"):
        Data(path)


@pytest.mark.parametrize(("content", "message"), [(b"\n \n", "no records"), (b"\x1f\x8b\x08\0", "not a text file")])
def test_an_empty_or_binary_file_is_refused(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(JaxspecError, match=message):
        Data(tmp_path / "data.jsonl")


def test_prompts_are_answered_and_other_records_are_only_prefilled():
    tokenizer, long = tiny.tokenizer(), "x" * 300
    data = Data([{"messages": [USER]}, {"messages": [USER, ANSWER]}, {"prompt": long}, {"text": long}])
    prompt, chat, cut, *text = tasks.from_records(data, tokenizer, tiny.VOCAB, 128)
    assert (tokenizer.decode(prompt.tokens), prompt.new_tokens) == (f"<s>user: {USER['content']}\nassistant:", 64)
    assert ("assistant: Ici." in tokenizer.decode(chat.tokens), chat.new_tokens) == (True, 0)
    assert (len(cut.tokens), tokenizer.decode(cut.tokens)[-12:]) == (64, "x\nassistant:")
    assert "".join(tokenizer.decode(piece.tokens) for piece in text) == long
    with pytest.raises(JaxspecError, match="Record 1 of the data cannot be used"):
        list(tasks.from_records(Data([[1], [tiny.VOCAB]]), tokenizer, tiny.VOCAB, 128))


def test_a_budget_in_minutes_is_split_between_data_and_steps():
    """The clock is simulated: collecting 1,000 tokens takes 10 s, and a step takes 1 s."""
    progress, fractions = TrainProgress({}, minutes=10), []
    while progress.training_fraction < 1:
        if tokens := progress.tokens_to_collect(1000, 10**6, 1024):
            progress.written, progress.gathering_seconds = progress.written + tokens, progress.gathering_seconds + 10
        else:
            progress.step, progress.training_seconds = progress.step + 1, progress.training_seconds + 1
            fractions.append(progress.training_fraction)
        progress.seconds = progress.gathering_seconds + progress.training_seconds
    assert (progress.seconds, progress.gathering_seconds) == (600, pytest.approx(600 * DATA_SHARE, abs=10))
    assert fractions == sorted(fractions)


@pytest.mark.exhaustive
def test_the_command_trains_on_a_file_with_a_budget_in_minutes(target, tmp_path, capsys):
    (tmp_path / "data.jsonl").write_bytes(FILES["windows.JSONL"] * 3)
    flags = ["--data", str(tmp_path / "data.jsonl"), "--minutes", "0.01", "--depth", "1", "--batch-size", "1"]
    assert cli.main(["train", str(target), "--out", str(tmp_path / "head"), *flags]) == 0
    assert re.match(r"Wrote .*head\nStep \d+, .*: loss \d", capsys.readouterr().out)
    assert cli.main(["generate", str(target), "hi", "--draft", str(tmp_path / "head"), "--max-tokens", "5"]) == 0
