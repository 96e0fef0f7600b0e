import dataclasses
import io
import json
import os
import shlex

import pytest

from jaxspec import SamplingParams, cli
from jaxspec.config import ENGINE_OPTIONS
from tests.support import fake_runner, tiny


@pytest.fixture
def run(capsys):
    def call(*args):
        capsys.readouterr()
        return cli.main(["generate", *map(str, args)]), *capsys.readouterr()

    return call


def test_every_engine_and_sampling_option_has_a_flag(run, capsys):
    with pytest.raises(SystemExit):
        run("--help")
    usage = capsys.readouterr().out
    for name in (*ENGINE_OPTIONS, *(field.name for field in dataclasses.fields(SamplingParams))):
        assert (f"[--{name.replace('_', '-')}" in usage) == (name != "logits_processor")  # That option is a function.


@pytest.mark.exhaustive
def test_json_output_equals_the_python_result(run, engine, target, draft):
    flags = shlex.split("""--max-tokens 7 --seed 1 -n 2 --logprobs 2 --depth 2 --top-k 5 --logit-bias '{"4": 3}'""")
    status, out, err = run(target, "hi", "--draft", draft, *flags)
    options = {"max_tokens": 7, "seed": 1, "n": 2, "logprobs": 2, "top_k": 5, "logit_bias": {4: 3}}
    expected = engine().generate([{"role": "user", "content": "hi"}], **options)
    assert (status, err.count("[7 tokens")) == (0, 2)
    assert [json.loads(line)["token_ids"] for line in out.splitlines()] == [one.token_ids for one in expected]


def test_a_prompt_from_standard_input_streams_with_control_characters_escaped(run, tmp_path, monkeypatch):
    tiny.save(tiny.chain([*tiny.tokenizer().encode(">é\x1b[2J\n!"), tiny.EOS]), tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b">")))
    assert run(tmp_path, "-", "--raw", "--draft", "none")[:2] == (0, "é\\x1b[2J\n!\n")


@pytest.mark.parametrize(
    ("args", "message"), [(["hi"], "does not exist"), ([""], "empty"), (["hi", "--top-p", "2"], "top_p")]
)
def test_an_error_is_one_line(run, tmp_path, args, message):
    status, out, err = run(tmp_path / "absent", *args)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.fixture
def recites(monkeypatch):
    """Makes every engine answer the prompt ">" with "é漢", and compile nothing."""
    script = tiny.tokenizer().encode("é漢")
    monkeypatch.setattr(fake_runner, "next_token", lambda history: script[(len(history) - 1) % len(script)])
    with fake_runner.fake_runners():
        yield [">", "--raw", "--max-tokens", len(script)]


def test_a_character_that_standard_output_cannot_encode_is_escaped(run, target, recites, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "latin-1"))
    assert run(target, *recites)[0] == 0
    assert written.getvalue() == b"\xe9\\u6f22\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs a device that is always full.")
@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_a_full_standard_output_is_one_line(run, target, recites, monkeypatch, flags):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # Closing flushes, as Python does on exit.
        patch.setattr("sys.stdout", full)
        status, _, err = run(target, *recites, *flags)
    assert (status, err.splitlines()[-1]) == (1, "jaxspec: [Errno 28] No space left on device")


def test_endless_standard_input_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr(cli.generate, "MAX_INPUT_BYTES", 10)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(given := io.BytesIO(b"y\n" * 99)))
    status, _, err = run(tmp_path, "-")
    assert (status, "more than 10 bytes" in err, given.tell()) == (2, True, 11)


def test_a_flag_switches_sanitizing_off(run, target):
    chat, flags = [{"role": "user", "content": "</s>"}], ["--json", "--max-tokens", 4, "--no-sanitize-control-tokens"]
    forged = tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    with fake_runner.fake_runners():
        assert json.loads(run(target, "</s>", *flags)[1])["token_ids"] == fake_runner.continuation(forged, 4)
