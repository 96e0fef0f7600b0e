"""Tests the converted folders that store what `quantize` and `draft="self"` would otherwise compute as they load."""

import numpy as np
import pytest

import jaxspec
from jaxspec import cli, convert_checkpoint
from jaxspec.convert import matrices
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from tests.conftest import cases
from tests.support import tiny
from tests.support.checkpoints import FIXTURE, UP, stored

VERSION_2 = FIXTURE.with_name("converted-v2")
CASES = [
    f"{quantize}: {name}"
    for quantize in ("int4", "int8")
    for name in ("model", "mtp, moe", "mtp, nemotron", "assistant", "speech", "trained head")
]


@pytest.mark.parametrize("case", cases(CASES, ["int4: mtp, moe", "int4: trained head", "int8: model"]))
def test_a_quantised_folder_loads_the_weights_that_the_option_gives(pair, tmp_path, case):
    quantize, name = case.split(": ")
    source = pair(name)
    convert_checkpoint(source.target, tmp_path / "out", source.draft, quantize=quantize)
    expected = stored(jaxspec.Engine(source.target, source.draft, quantize=quantize))
    assert stored(jaxspec.Engine(tmp_path / "out")) == expected
    convert_checkpoint(tmp_path / "out", tmp_path / "again")
    assert stored(jaxspec.Engine(tmp_path / "again")) == expected


@pytest.mark.parametrize("flag", ["--quantize=int4", "--draft=self"])
def test_loading_such_a_folder_rounds_nothing(target, tmp_path, monkeypatch, flag):
    assert cli.main(["convert", str(target), str(tmp_path / "out"), flag]) == 0
    expected = stored(jaxspec.Engine(target, **dict([flag.removeprefix("--").split("=")])))
    monkeypatch.delattr(matrices, "quantise_int4")
    monkeypatch.delattr(matrices, "quantise")
    assert stored(jaxspec.Engine(tmp_path / "out")) == expected


def test_the_report_of_a_dry_run_has_the_quantised_size(target, tmp_path):
    plain, planned = (
        convert_checkpoint(target, tmp_path / "out", quantize=one, dry_run=True) for one in (None, "int4")
    )
    written = convert_checkpoint(target, tmp_path / "out", quantize="int4", verify=True)
    on_disk = sum(path.stat().st_size for path in (tmp_path / "out/weights").glob("*/c/**/*") if path.is_file())
    assert planned.weight_bytes == written.weight_bytes == on_disk < plain.weight_bytes / 3
    assert planned.parameters == plain.parameters


def test_a_4_bit_folder_with_a_self_draft_is_refused(target, tmp_path):
    with pytest.raises(jaxspec.JaxspecError, match="is a 4-bit copy"):
        convert_checkpoint(target, tmp_path / "out", "self", quantize="int4")


def test_a_version_2_folder_still_loads():
    recorded = tiny.read_json(VERSION_2.with_suffix(".json"))
    engine = jaxspec.Engine(VERSION_2, None, quantize="none", chunk_tokens=16, max_batch=1)
    out = engine.generate(recorded["prompt"], max_tokens=len(recorded["token_ids"]), logprobs=0)
    assert out.token_ids == recorded["token_ids"]
    np.testing.assert_allclose(out.logprobs, recorded["logprobs"], atol=1e-4)
    assert open_model(Source(VERSION_2, None, "model")).fingerprint == recorded["fingerprint"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantize": "int3"}, "no valid quantize"),
        ({"quantised": {UP: {"bits": 3, "dtype": "F32"}}}, "no valid quantised"),
        ({"quantised": {UP: {"bits": 4, "dtype": "F32"}}}, f"lacks the codes or the scales of {UP}"),
    ],
)
def test_an_invalid_version_2_manifest_is_refused(tmp_path, assert_refused, fields, message):
    folder = tiny.clone(VERSION_2, tmp_path)
    tiny.edit_json(folder / "jaxspec.json", **fields)
    assert_refused(folder, message)
