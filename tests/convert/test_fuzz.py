"""Changes configs and tensor headers at random. Each result must convert, or be refused with a `JaxspecError`."""

import json
import math
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import JaxspecError, convert_checkpoint
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files import staging, store
from jaxspec.convert.files.source import Source
from tests.conftest import cases
from tests.support import tiny

ODD_VALUES = st.sampled_from(
    [..., None, True, 0, -1, 1, 3, 1.5, 2**31, 10**30, math.nan, "", "x", [], [[]], {}, {"a": 1}]
)


def mutated(data, fields):
    """Removes or replaces one value in `fields`, at any depth."""
    key = data.draw(st.sampled_from(sorted(fields) if isinstance(fields, dict) else range(len(fields))))
    goes_deeper = isinstance(fields[key], dict | list) and fields[key] and data.draw(st.integers(0, 4))
    fields[key] = mutated(data, fields[key]) if goes_deeper else data.draw(ODD_VALUES)
    if fields[key] is ...:
        del fields[key]
    return fields


@pytest.fixture
def _quick_writing(monkeypatch):
    """Skips flushing, and writes each distinct set of tensors only once. Most changes leave the tensors as they are."""
    write, listings = store.write, {}

    def write_once(folder, headers, on_written):
        content = tuple((name, *header[1:], hash(header.read().tobytes())) for name, header in headers.items())
        if content not in listings:
            listings[content] = write(folder, headers, on_written)
        return listings[content]

    monkeypatch.setattr(store, "write", write_once)
    monkeypatch.setattr(staging, "sync", lambda folder: None)


def convert_or_refuse(target, draft, out):
    """Checks that conversion succeeds or raises `JaxspecError`. Any other exception fails the test."""
    try:
        convert_checkpoint(target, out, draft)
    except JaxspecError:
        assert not out.exists()
    else:
        assert open_model(Source(out, None, "model")).tensors.headers
        shutil.rmtree(out)


@pytest.mark.usefixtures("_quick_writing")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    cases(["model", "mtp, moe", "mtp, nemotron", "assistant", "dflash", "eagle3", "speech"], ["model"]),
)
def test_any_change_to_a_config_converts_or_is_refused(pair, tmp_path, name):
    target, draft = tiny.clone(pair(name).target, tmp_path / "target"), pair(name).draft
    draft = draft if isinstance(draft, str) else tiny.clone(draft, tmp_path / "draft")
    paths = [path for one in (target, draft) if not isinstance(one, str) for path in sorted(one.glob("*config.json"))]
    originals = {path: path.read_text() for path in paths if "tokenizer" not in path.name}

    @settings(max_examples=int(os.environ.get("JAXSPEC_MUTATIONS", 50)))
    @given(st.data())
    def check(data):
        for path, text in originals.items():
            path.write_text(text)
        path = data.draw(st.sampled_from([path for path in originals if tiny.read_json(path)]))
        path.write_text(json.dumps(mutated(data, tiny.read_json(path))))
        convert_or_refuse(target, draft, tmp_path / "out")

    check()


@pytest.mark.usefixtures("_quick_writing")
def test_any_change_to_a_header_converts_or_is_refused(target, tmp_path):
    folder = tiny.clone(target, tmp_path)
    original = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")

    @settings(max_examples=100)
    @given(st.data(), st.none() | st.tuples(st.integers(0, end - 1), st.integers(0, 255)))
    def check(data, byte):
        if byte:
            changed = original[: byte[0]] + bytes([byte[1]]) + original[byte[0] + 1 :]
        else:
            header = json.dumps(mutated(data, json.loads(original[8:end]))).encode()
            changed = len(header).to_bytes(8, "little") + header + original[end:]
        (folder / "model.safetensors").write_bytes(changed)
        convert_or_refuse(folder, "auto", tmp_path / "out")

    check()
