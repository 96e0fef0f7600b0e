import dataclasses
import io
import json
import shlex

import pytest

from jaxspec import SamplingParams, cli
from jaxspec.config import ENGINE_OPTIONS
from tests.support import tiny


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
        assert f"[--{name.replace('_', '-')}" in usage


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
