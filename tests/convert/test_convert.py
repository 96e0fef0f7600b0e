"""Checks that a converted folder gives the same results as its source, and needs no other files."""

import json
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from safetensors.numpy import load_file

import jaxspec
from jaxspec import JaxspecError, cli, convert_checkpoint
from jaxspec.convert.files import safetensors_files, store
from jaxspec.convert.files.tensors import Header
from tests.conftest import cases
from tests.oracles import gemma4, nemotron_h, qwen, speech
from tests.support import pairs, tiny
from tests.support.checkpoints import FIXTURE, UP, assert_same_engine, fake_hub, stored

SMALL = {"chunk_tokens": 16, "max_batch": 1, "depth": 3}


DRAFTERS = ["model", "mtp, moe", "mtp, mimo", "mtp, nemotron", "speech", "assistant", "dflash", "eagle3", "ngram"]
DRAFTERS += ["trained head", "self"]


@pytest.mark.parametrize("name", cases(DRAFTERS, ["model"]))
def test_a_converted_folder_decodes_exactly_like_its_source(pair, tmp_path, name):
    source = pair(name)
    convert_checkpoint(source.target, tmp_path / "out", source.draft)
    converted, prompt = source._replace(target=tmp_path / "out", draft="auto"), [5, 6, 7] * 7
    bias = {5: 8, 6: 8} if name == "ngram" else None  # The n-gram drafter proposes only where the output repeats.
    options = {"max_tokens": 30, "seed": 1, "logprobs": 3, "logit_bias": bias}
    ours, theirs = (one.engine(**SMALL).generate(prompt, **options) for one in (converted, source))
    assert (ours.token_ids, ours.text, ours.top_logprobs) == (theirs.token_ids, theirs.text, theirs.top_logprobs)
    assert (ours.stats.drafted, ours.stats.accepted) == (theirs.stats.drafted, theirs.stats.accepted)
    assert ours.stats.drafted[0]


@pytest.mark.parametrize("name", cases(pairs.PAIRS, DRAFTERS))
def test_a_converted_target_and_draft_load_the_same_weights_as_their_sources(pair, tmp_path, name):
    source = pair(name)
    convert_checkpoint(source.target, tmp_path / "out", source.draft)
    assert_same_engine(source.target, tmp_path / "out", source.draft)


FAMILIES = {
    "llama": lambda folder: tiny.save(tiny.model(tie_word_embeddings=True).to(torch.float16), folder),
    "qwen2": lambda folder: tiny.save(tiny.model("qwen2"), folder),
    "qwen3": lambda folder: tiny.save(tiny.model("qwen3"), folder),
    "qwen3 moe": qwen.save_qwen3_moe,
    "qwen3.5": qwen.save_qwen3_5,
    "mimo": qwen.save_mimo,
    "nemotron": nemotron_h.save_nemotron_h,
    "gemma4": lambda folder: gemma4.save_gemma4(folder, "e2b"),
    "speech with LoRA": lambda folder: speech.save_export(folder, "C"),
}


@pytest.mark.parametrize("family", cases(FAMILIES, ["llama", "qwen3.5"]))
def test_converting_to_bfloat16_matches_loading_as_bfloat16_and_passes_verify(tmp_path, family):
    source = FAMILIES[family](tmp_path / "source")
    report = convert_checkpoint(source, tmp_path / "out", dtype="bfloat16", verify=True)
    assert 0 < report.verified < 1e-4
    assert_same_engine(source, tmp_path / "out", dtype="bfloat16")


@pytest.mark.parametrize(
    ("name", "message"),
    [(UP.replace(".1.", ".0."), "first differs from transformers in layer 0,"), ("lm_head.weight", "in the logits")],
)
def test_verify_names_the_first_layer_that_differs(target, tmp_path, monkeypatch, name, message):
    write = store.write

    def write_corrupted(folder, headers, written):
        return write(folder, headers | {name: Header.of(headers[name].read() * np.float32(1.05))}, written)

    monkeypatch.setattr(store, "write", write_corrupted)
    with pytest.raises(JaxspecError, match=message):
        convert_checkpoint(target, tmp_path / "out", verify=True)
    assert not any(tmp_path.iterdir())


def test_a_converted_folder_needs_neither_its_sources_nor_the_network(tmp_path, monkeypatch):
    """This export names another folder for its decoder's config and its tokenizer, and holds an adapter."""
    export = speech.save_export(tmp_path / "sources" / "export", "C")
    expected = jaxspec.Engine(export)
    assert Path(tiny.read_json(export / "config.json")["pretrained_llm"]).is_relative_to(tmp_path / "sources")
    convert_checkpoint(export, tmp_path / "out")
    shutil.rmtree(tmp_path / "sources")
    fake_hub(monkeypatch, lambda *args, **options: pytest.fail("It asked the hub."))
    moved = (tmp_path / "out").rename(tmp_path / "a new name")
    engine = jaxspec.Engine(moved)
    assert stored(engine) == stored(expected)
    assert engine.tokenizer.get_vocab() == expected.tokenizer.get_vocab()
    assert engine.tokenizer.chat_template == expected.tokenizer.chat_template
    assert not any(str(tmp_path) in path.read_text() for path in moved.glob("*.json"))


def test_the_default_draft_is_stored_and_can_be_overridden(pair, tmp_path, draft, target):
    def drafter(*args):
        return type(jaxspec.Engine(*args).loaded.drafter).__name__

    for choice, expected in [(None, "NoDrafter"), ("ngram", "NGram"), ("mtp", "MTP"), ("auto", "MTP")]:
        convert_checkpoint(pair("mtp, mimo").target, tmp_path / "head", choice, overwrite=True)
        assert (drafter(tmp_path / "head"), drafter(tmp_path / "head", "mtp")) == (expected, "MTP")
    convert_checkpoint(target, tmp_path / "first", draft)
    convert_checkpoint(tmp_path / "first", tmp_path / "second")
    assert_same_engine(target, tmp_path / "second", draft)
    assert [drafter(tmp_path / "second", one) for one in ("ngram", None)] == ["NGram", "NoDrafter"]
    assert drafter(target, tmp_path / "second" / "draft") == "DraftModel"
    with pytest.raises(JaxspecError, match="no MTP head"):
        convert_checkpoint(target, tmp_path / "third", "mtp")


def test_the_weights_load_sharded_with_orbax_alone_and_with_the_engine(target, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_BYTES", 2000)
    convert_checkpoint(target, tmp_path / "out")
    expected = load_file(target / "model.safetensors")
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), jax.P("x"))
    shapes = {name: jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=split) for name, one in expected.items()}
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out" / "weights", shapes)
    assert all(restored[name].sharding == split and np.array_equal(restored[name], expected[name]) for name in expected)
    ours, theirs = (jaxspec.Engine(folder, tensor_parallel=4, kernels="xla") for folder in (tmp_path / "out", target))
    assert stored(ours) == stored(theirs)


def test_a_tensor_of_zeros_is_stored_like_any_other(tmp_path):
    source = tiny.save(tiny.chain([1, 2, 3]), tmp_path / "source")
    convert_checkpoint(source, tmp_path / "out")
    assert_same_engine(source, tmp_path / "out")


def test_the_version_1_fixture_still_decodes_as_it_did():
    """Never regenerate this fixture. It stands for the folders that users have already converted."""
    expected = tiny.read_json(FIXTURE.with_suffix(".json"))
    out = jaxspec.Engine(FIXTURE, **SMALL).generate(expected["messages"], logprobs=0)
    assert (out.token_ids, out.stats.accepted) == (expected["token_ids"], expected["accepted"])
    np.testing.assert_allclose(out.logprobs, expected["logprobs"], atol=1e-4)


def test_a_dry_run_reads_no_tensor_data_and_prints_the_same_report_as_a_conversion(pair, tmp_path, monkeypatch, capsys):
    source = tiny.clone(pair("mtp, two steps, tied").target, tmp_path)
    embedding = "model.language_model.embed_tokens.weight"
    buffers = {f"model.language_model.layers.{i}.self_attn.rotary_emb.inv_freq": torch.ones(2) for i in (0, 1)}
    extra = buffers | {"model.visual.\x1b[2J": torch.ones(1)}
    tiny.edit_tensors(source, lambda tensors: tensors.update(extra | {"lm_head.weight": tensors[embedding].clone()}))
    with monkeypatch.context() as patch:
        patch.setattr(safetensors_files, "_read", lambda *args: pytest.fail("It read a tensor."))
        assert cli.main(["convert", str(source), str(tmp_path / "out"), "--dry-run"]) == 0
    planned = capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
    assert cli.main(["convert", str(source), str(tmp_path / "out"), "--progress"]) == 0
    done, bar = capsys.readouterr()
    assert done == planned.replace("Would write", "Wrote")
    assert "100%" in bar
    for line in ("Family:   qwen3_5", "Drafter:  its own MTP head", "inv_freq (2): RoPE", "lm_head.weight: a copy"):
        assert line in done
    assert "visual.\\x1b[2J: the vision encoder" in done
    report, kept = (
        convert_checkpoint(source, tmp_path / "out", dry_run=True),
        tiny.read_json(tmp_path / "out/jaxspec.json"),
    )
    assert sorted([*report.skipped, *kept["tensors"]]) == sorted(load_file(source / "model.safetensors"))
    assert report.weight_bytes == sum(path.stat().st_size for path in (tmp_path / "out").rglob("0") if path.is_file())


def test_at_most_three_tensors_are_in_memory_at_a_time(target, tmp_path, monkeypatch):
    alive, alive_counts, read = weakref.WeakValueDictionary(), [], safetensors_files._read

    def watch(path, name, *shape_and_dtype):
        alive[name] = array = read(path, name, *shape_and_dtype)
        alive_counts.append(len(alive))
        return array

    monkeypatch.setattr(safetensors_files, "_read", watch)
    convert_checkpoint(target, tmp_path / "out")
    assert len(alive_counts) == 21
    assert max(alive_counts) <= 3


@pytest.mark.parametrize("chunk", ["absent", "short"])
def test_a_damaged_chunk_is_reported_with_its_tensor(target, tmp_path, assert_refused, chunk):
    convert_checkpoint(target, tmp_path / "out")
    path = tmp_path / "out" / "weights" / UP / "c/0/0"
    path.unlink() if chunk == "absent" else path.write_bytes(path.read_bytes()[:-4])
    assert_refused(tmp_path / "out", f"{UP} .* is damaged")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 3, "tensors": "in a new form"}, "format version 3.*Upgrade jaxspec"),
        ({"format_version": ...}, "no valid format_version"),
        ({"default_draft": "../other"}, "no valid default_draft"),
        ({"tensors": {"../x": {"shape": [1], "dtype": "F32"}}}, "no valid tensors"),
    ],
)
def test_an_invalid_manifest_is_refused(tmp_path, assert_refused, fields, message):
    folder = tiny.clone(FIXTURE, tmp_path)
    tiny.edit_json(folder / "jaxspec.json", **fields)
    assert_refused(folder, message)


@pytest.mark.exhaustive
def test_the_converter_runs_with_python_m(tmp_path):
    command = [sys.executable, "-m", "jaxspec.convert", FIXTURE, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout.split()[0], result.stderr) == ("Wrote", "")
    assert json.loads((tmp_path / "out/draft/jaxspec.json").read_text())["format_version"] == 1
