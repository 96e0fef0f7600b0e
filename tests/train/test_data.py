"""Tests the formats of training data, and how a budget is divided between collecting data and training."""

import codecs
import json
import re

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
    (tmp_path / "corpus/train.parquet").touch()
    for given, message in (["a.txt", "corpse"], "corpse does not exist"), ("corpus", "train.parquet cannot be read"):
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
