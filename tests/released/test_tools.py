"""The five commands keep their flags, exit statuses and JSON keys, and `benchmark` and `check` keep their results."""

import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import jaxspec
from jaxspec.cli import main
from tests.released.common import ENGINE_OPTIONS, FIXTURES, MODEL, missing_attributes, read_json

# Each command with every one of its flags, as a user would type them.
ENGINE_FLAGS = """--draft ngram --depth auto --dtype float32 --quantize int8 --max-context 64 --max-batch 2
    --cache-tokens 64 --chunk-tokens 8 --reuse-prefixes --no-reuse-prefixes --tensor-parallel 1 --kernels xla
    --revision main"""
SAMPLING_FLAGS = """--max-tokens 9 --min-tokens 2 --temperature 0.5 --top-k 7 --top-p 0.9 --min-p 0.1 --seed 1 --n 1
    -n 1 --stop a --stop b --stop-token-ids 1 2 --ignore-eos --repetition-penalty 1.5 --presence-penalty 0.5
    --frequency-penalty 0.5 --logit-bias '{"4": 1}' --logprobs 1 --prompt-logprobs 1"""
MEASUREMENT_FLAGS = "--prompts prompts.txt --limit 1 --json --progress --no-progress"
COMMANDS = {
    "generate": f"hi --audio clip.wav --raw --json {ENGINE_FLAGS} {SAMPLING_FLAGS}",
    "convert": """out --draft none --dtype bfloat16 --verify --dry-run --overwrite --base base --revision main
        --progress --no-progress""",
    "train": """--out head --data a.txt b.txt --minutes 0.5 --steps 2 --init --init earlier --resume --depth 2
        --draft-vocab-size 64 --batch-size 1 --feature-gb 0.5 --seed 1 --revision main --progress --no-progress""",
    "bench": f"{MEASUREMENT_FLAGS} {ENGINE_FLAGS} {SAMPLING_FLAGS}",
    "check": f"{MEASUREMENT_FLAGS} --raw --max-tokens 9 --temperature 0.5 --seed 1 {ENGINE_FLAGS}",
}
CHOICES = {
    "--dtype": "auto float32 bfloat16",
    "--quantize": "auto none int8",
    "--kernels": "auto xla cpu pallas pallas-interpret",
}
BENCHMARK_FIELDS = """model drafter depth batch device kernels prompts equal_outputs plain speculative speed_up
    bandwidth bandwidth_share"""
SPEED_FIELDS = "tokens_per_second first_token_seconds prompt_tokens_per_second tokens_per_step acceptance"
CHECK_FIELDS = "model drafter kernels agreement acceptance depths causes best_depth"
AGREEMENT_FIELDS = "outputs differences logprob_error tolerance"
DEPTH_FIELDS = "depth step_cost tokens_per_step speed_up break_even"


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def missing_keys(mapping, names):
    return [name for name in names.split() if name not in mapping]


@pytest.fixture
def run(capsys):
    """Runs a command, and returns its exit status, standard output and standard error."""

    def call(*args):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("hi\nThe limit leaves this prompt out.\n")
    return path


@pytest.fixture(scope="module")
def checked(prompts):
    return jaxspec.check(MODEL, prompts, limit=1, max_tokens=12, temperature=1, seed=1, **ENGINE_OPTIONS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_lists_every_released_flag(run, command):
    """The parser accepts any prefix of a flag, so only the help shows that a flag has not been given a longer name."""
    status, out, _ = run(command, "--help")
    assert status == 0
    listed = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", out))
    assert listed >= {word for word in COMMANDS[command].split() if word.startswith("-")}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_released_flag_parses(run, command):
    """The parser reaches the final --help only if it has accepted the value of each flag before it."""
    assert run(command, "model", *shlex.split(COMMANDS[command]), "--help")[0] == 0


@pytest.mark.parametrize("flag", CHOICES)
def test_a_flag_keeps_its_choices(run, flag):
    for choice in CHOICES[flag].split():
        assert run("generate", flag, choice, "--help")[0] == 0, choice


@pytest.mark.parametrize(
    "args",
    ["generate {absent} hi", "convert {absent} out", "train {absent} --out out", "bench {absent}", "check {absent}"],
)
def test_bad_input_exits_with_2(run, tmp_path, monkeypatch, args):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*(word.format(absent=tmp_path / "absent") for word in args.split()))
    assert (status, out) == (2, "")
    assert err.startswith("jaxspec: ")
    assert "absent" in err


def test_an_unknown_flag_exits_with_2(run):
    assert run("generate", MODEL, "hi", "--no-such-flag")[0] == 2


def test_generate_prints_the_released_json_keys(run):
    expected = read_json(FIXTURES / "converted-v1.json")
    status, out, _ = run("generate", MODEL, "hi", "--json", "--max-batch=2", *flags(ENGINE_OPTIONS))
    completion = json.loads(out)
    assert (status, completion["token_ids"], completion["finish_reason"]) == (0, expected["token_ids"], "length")
    assert not missing_keys(completion, "text logprobs top_logprobs prompt_logprobs error")
    assert not missing_keys(completion["stats"], "tokens_by_step drafted accepted prompt_seconds decode_seconds")
    assert completion["stats"]["reused_tokens"] == 0
    assert "".join(text for text, _ in completion["spans"]) == completion["text"]
    assert completion["spans"][0][1] == "plain"


def test_the_sampling_flags_mean_what_the_keywords_mean(run):
    case = read_json(FIXTURES / "seeds-v1.json")["filters, penalties and logit_bias together"]
    options = case["options"] | {"n": 2, "logprobs": 1, "max_batch": 2} | ENGINE_OPTIONS
    expected = jaxspec.generate(MODEL, "hi", draft=None, **options)
    options["logit_bias"] = json.dumps(options["logit_bias"])
    status, out, _ = run("generate", MODEL, "hi", "--raw", "--draft", "none", *flags(options))
    assert status == 0
    assert [json.loads(line)["token_ids"] for line in out.splitlines()] == [one.token_ids for one in expected]


def test_a_completion_that_fails_exits_with_1(run, tmp_path):
    broken = shutil.copytree(MODEL, tmp_path / "model")
    (broken / "weights" / "model.norm.weight" / "c" / "0").write_bytes(b"\xff" * 32)  # These are 16 bfloat16 NaNs.
    status, out, _ = run("generate", broken, "hi", "--json", "--max-batch=2", *flags(ENGINE_OPTIONS))
    assert (status, json.loads(out)["finish_reason"]) == (1, "error")


def test_ctrl_c_exits_with_130(run, monkeypatch):
    class Interrupted(io.BytesIO):
        def read(self, size=-1):
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Interrupted()))
    assert run("generate", MODEL, "-")[0] == 130


def test_a_closed_pipe_exits_with_141(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["convert", str(MODEL), str(tmp_path / "out"), "--dry-run"]) == 141


def test_the_convert_package_runs_as_a_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["convert", str(MODEL), str(tmp_path / "out"), "--draft", "ngram"])
    with pytest.raises(SystemExit) as exited:
        runpy.run_module("jaxspec.convert", run_name="__main__")
    assert exited.value.code == 0
    manifest = read_json(tmp_path / "out" / "jaxspec.json")
    assert (manifest["format_version"], manifest["default_draft"]) == (1, "ngram")
    assert manifest["tensors"] == read_json(MODEL / "jaxspec.json")["tensors"]


def test_train_resumes_a_stored_run_and_exits_with_0(run, tmp_path):
    head = shutil.copytree(FIXTURES / "head-v1", tmp_path / "head")
    shutil.rmtree(head / "weights")
    options = read_json(FIXTURES / "head-v1.json")["options"]
    assert run("train", MODEL, "--out", head, "--resume", *flags(options))[0] == 0
    assert (head / "weights").is_dir()


@pytest.mark.exhaustive
def test_the_package_runs_as_a_module_and_reads_its_thread_count_from_the_environment():
    """The kernels read the variable once, when they load, so this needs a new process."""
    result = subprocess.run(
        [sys.executable, "-m", "jaxspec", "generate", MODEL, "hi", "--kernels", "cpu"],
        cwd=Path(jaxspec.__file__).parent.parent,
        env=os.environ | {"JAXSPEC_NUM_THREADS": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "JAXSPEC_NUM_THREADS" in result.stderr


def test_benchmark_keeps_its_fields(prompts):
    result = jaxspec.benchmark(MODEL, prompts, limit=1, max_tokens=12, **ENGINE_OPTIONS)
    assert not missing_attributes(result, f"{BENCHMARK_FIELDS} to_json plot")
    assert not missing_attributes(result.plain, SPEED_FIELDS)
    assert not missing_attributes(result.speculative, SPEED_FIELDS)
    assert (result.drafter, result.depth, result.batch, result.prompts, result.equal_outputs) == (
        "DraftModel",
        3,
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("model", "draft", "drafter"),
    [
        (MODEL, "auto", "DraftModel"),
        pytest.param(MODEL, "ngram", "NGram", marks=pytest.mark.exhaustive),
        pytest.param(MODEL, FIXTURES / "head-v1", "MTP", marks=pytest.mark.exhaustive),
    ],
    ids=["draft model", "ngram", "head"],
)
def test_bench_prints_the_released_json_keys(run, prompts, model, draft, drafter):
    options = {"prompts": prompts, "limit": 1, "max_tokens": 12, "draft": draft} | ENGINE_OPTIONS
    status, out, _ = run("bench", model, "--json", *flags(options))
    result = json.loads(out)
    assert (status, result["drafter"], result["prompts"]) == (0, drafter, 1)
    assert not missing_keys(result, BENCHMARK_FIELDS)
    assert not missing_keys(result["plain"], SPEED_FIELDS)
    assert not missing_keys(result["speculative"], SPEED_FIELDS)


def test_check_keeps_its_fields(checked):
    assert not missing_attributes(checked, f"{CHECK_FIELDS} to_json plot")
    assert not missing_attributes(checked.agreement, AGREEMENT_FIELDS)
    assert not missing_attributes(checked.depths[0], DEPTH_FIELDS)
    assert (checked.drafter, checked.agreement.holds, len(checked.acceptance)) == ("DraftModel", True, 3)


def test_the_differences_and_causes_of_a_check_keep_their_fields(checked):
    """A sound engine gives no difference to look at, so this reads the declared types of the two lists."""

    def fields_of_items(result, name):
        (item,) = typing.get_args(typing.get_type_hints(type(result))[name])
        return typing.get_type_hints(item)

    differences = fields_of_items(checked.agreement, "differences")
    assert not missing_keys(differences, "prompt position depth margin is_near_tie")
    assert not missing_keys(fields_of_items(checked, "causes"), "name advice acceptance")


@pytest.mark.parametrize(("holds", "expected_status"), [(True, 0), (False, 1)])
def test_check_prints_the_released_json_keys_and_exits_with_1_on_a_real_difference(
    run, prompts, checked, monkeypatch, holds, expected_status
):
    if not holds:
        monkeypatch.setattr(type(checked.agreement), "holds", False)
    options = {"prompts": prompts, "limit": 1, "max_tokens": 12, "temperature": 1, "seed": 1} | ENGINE_OPTIONS
    status, out, _ = run("check", MODEL, "--json", *flags(options))
    result = json.loads(out)
    assert (status, result["holds"], result["drafter"]) == (expected_status, holds, "DraftModel")
    assert result["acceptance"] == checked.acceptance
    assert not missing_keys(result, CHECK_FIELDS)
    assert not missing_keys(result["agreement"], AGREEMENT_FIELDS)
    assert not missing_keys(result["depths"][0], DEPTH_FIELDS)
