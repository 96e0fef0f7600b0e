"""`chat`, and the flags that it shares with `generate`."""

import importlib.metadata
import io
import json

import pytest

from jaxspec import cli
from jaxspec.outputs.terminal import escape_controls
from tests.support import fake_runner, tiny

SYSTEM = {"role": "system", "content": "Hm."}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def type_in(monkeypatch):
    def give(text, is_terminal=False):
        monkeypatch.setattr("sys.stdin", stdin := io.TextIOWrapper(io.BytesIO(text), "utf-8"))
        stdin.isatty = lambda: is_terminal

    return give


def test_a_chat_keeps_its_history_and_escapes_the_models_text(command, asked, type_in, monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda history: tiny.tokenizer().encode("\x1b")[0])
    type_in(b"a\n\nb\n/clear\nc\n")
    status, out, _ = command("chat", "model", "--system", "Hm.", "--max-tokens", 1)
    assert (status, out) == (0, "\\x1b\n" * 3)
    answer = {"role": "assistant", "content": "\x1b"}
    chats = [[SYSTEM, user("a")], [SYSTEM, user("a"), answer, user("b")], [SYSTEM, user("c")]]
    assert [prompt for prompt, _, _ in asked] == chats


@pytest.mark.parametrize("bad", [b"x" * 200, b"\xff"], ids=["too long", "not UTF-8"])
def test_a_refused_message_is_dropped_and_the_chat_goes_on(command, fake, type_in, bad):
    type_in(bad + b"\nb\n")
    status, out, err = command("chat", "model", "--max-tokens", 5)
    assert (status, out) == (1, escape_controls(fake().generate([user("b")], max_tokens=5).text) + "\n")
    assert "The message was dropped" in err


@pytest.mark.parametrize(("is_terminal", "status", "last"), [(True, 0, "b"), (False, 130, "a")])
def test_ctrl_c_drops_one_turn_in_a_terminal(command, asked, type_in, monkeypatch, is_terminal, status, last):
    def next_token(history):
        if len(asked) == 1:
            raise KeyboardInterrupt
        return 1

    monkeypatch.setattr(fake_runner, "next_token", next_token)
    type_in(b"a\nb\n", is_terminal)
    assert (command("chat", "model", "--max-tokens", 2)[0], asked[-1][0]) == (status, [user(last)])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--json-schema", '{"type": "integer"}'], {"json": {"type": "integer"}}),
        (["--json-schema", "schema.json"], {"json": {"type": "null"}}),
        (["--regex", "a+"], {"regex": "a+"}),
        (["--choice", "a", "b", "--choice", "c"], {"choice": ["a", "b", "c"]}),
    ],
)
def test_a_grammar_flag_sets_structured_outputs(command, asked, tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxspec.cli.printing.shows_marks", lambda stream: True)
    (tmp_path / "schema.json").write_text(json.dumps({"type": "null"}))
    status, _, err = command("generate", "model", "--system", "Hm.", "hi", "--max-tokens", 9, "--depth", 2, *flags)
    ((prompt, params, _),) = asked
    assert (status, prompt, params.structured_outputs) == (0, [SYSTEM, user("hi")], expected)
    assert "forced by the grammar" in err


@pytest.mark.exhaustive
def test_a_choice_decides_a_real_models_answer(tmp_path, capsys):
    tiny.save(tiny.model(eos_token_id=tiny.EOS), tmp_path)
    assert cli.main(["generate", str(tmp_path), "hi", "--choice", "yes", "no"]) == 0
    assert capsys.readouterr().out in ("yes\n", "no\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("generate model", "either a prompt"),
        ("generate model hi --input a --output b", "either a prompt"),
        ("generate model --input a", "both --input and --output"),
        ("generate model --input a --output b --audio c", "--audio cannot"),
        ("generate model hi --regex a --json-schema {}", "--json-schema cannot go with --regex"),
        ("generate model hi --json-schema absent.json", "absent.json"),
        ("generate model hi --json-schema {", "JSON schema"),
        ("generate model hi --system a --raw", "--system cannot go with --raw"),
        ("chat model -n 2", "one answer"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(capsys, args, message):
    assert cli.main(args.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("args", ["chat model", "generate model hi --system a"])
def test_a_model_without_a_chat_template_is_refused_where_one_is_needed(command, engine, monkeypatch, args):
    monkeypatch.setattr(engine("ngram").tokenizer, "chat_template", None)
    status, _, err = command(*args.split())
    assert (status, "chat template" in err) == (2, True)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"jaxspec {importlib.metadata.version('jaxspec')}\n"
