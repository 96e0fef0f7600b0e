"""`save` writes a folder that `Engine` and transformers both load."""

import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import jaxspec
from jaxspec.convert import export
from tests.conftest import cases
from tests.support import tiny
from tests.support.checkpoints import save_as_bin, stored

LAYOUTS = ["mtp, moe", "mtp, nemotron", "assistant", "speech", "mtp, mimo", "mtp, moe, fused, text only"]


def scaled(models):
    return models.replace(target=jax.tree.map(lambda weight: weight * 1.25, models.target))


@pytest.mark.parametrize("options", [{}, {"kernels": "xla", "tensor_parallel": 2}], ids=["packed", "sharded"])
@pytest.mark.parametrize("name", cases(LAYOUTS, LAYOUTS[:4]))
def test_an_untouched_target_gives_back_every_tensor_with_its_head_and_towers(pair, name, options, tmp_path):
    jaxspec.save(jaxspec.load(pair(name).target, None, **options), tmp_path)
    original, saved = (load_file(folder / "model.safetensors") for folder in (pair(name).target, tmp_path))
    floats = {name: array for name, array in original.items() if array.dtype.kind not in "iu"}
    assert saved.keys() == floats.keys()
    for key, array in floats.items():
        np.testing.assert_array_equal(saved[key], array, err_msg=key)
    assert stored(jaxspec.Engine(tmp_path)) == stored(jaxspec.Engine(pair(name).target))


def test_a_tuned_target_loads_in_transformers_and_an_engine_after_its_source_is_gone(tmp_path, monkeypatch):
    built = tiny.model(tie_word_embeddings=True).bfloat16()
    built.generation_config.update(do_sample=True, top_k=7, eos_token_id=[5, 6])
    save_as_bin(source := tiny.save(built, tmp_path / "source"), shards=1)  # It stores the tied matrix twice.
    models = scaled(jaxspec.load(source, None, dtype="float32", kernels="xla"))
    shutil.rmtree(source)
    monkeypatch.setattr(export, "MOST_FILE_BYTES", 100_000)
    jaxspec.save(models, out := tmp_path / "out")

    assert len([*out.glob("*.safetensors")]) > 1
    assert stored(jaxspec.Engine(out, None, kernels="xla")) == stored(jaxspec.Engine(models))
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert (loaded.dtype, loaded.generation_config.top_k) == (torch.float32, 7)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    tokens = [tiny.prompt(20)]
    np.testing.assert_allclose(
        jaxspec.forward(models.target, tokens), loaded(torch.tensor(tokens)).logits.data, atol=2e-4
    )


def test_vectors_lose_nothing_beside_bfloat16_matrices(target, tmp_path):
    models = scaled(jaxspec.load(target, None, dtype="bfloat16"))
    jaxspec.save(models, tmp_path)
    assert stored(jaxspec.Engine(tmp_path, None)) == stored(jaxspec.Engine(models))
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_a_converted_folder_is_saved_as_an_ordinary_one(pair, tmp_path):
    jaxspec.convert_checkpoint(pair("mtp").target, tmp_path / "converted")
    jaxspec.save(jaxspec.load(tmp_path / "converted"), tmp_path / "out")
    assert stored(jaxspec.Engine(tmp_path / "out")) == stored(jaxspec.Engine(pair("mtp").target))


def test_a_refusal_writes_and_replaces_nothing(target, pair, tmp_path):
    models, source = jaxspec.load(target, None), tiny.clone(pair("mtp").target, tmp_path)
    with_head = jaxspec.load(source, None)
    (source / "model.safetensors").unlink()
    before = sorted(tmp_path.rglob("*"))
    refusals = [
        (models, source, "exists and is not empty"),
        (models.target, tmp_path / "out", r"models\.replace\(target=tuned\)"),
        (jaxspec.load(target, None, quantize="int4"), tmp_path / "out", "an unquantised checkpoint, without quantize"),
        (with_head, tmp_path / "out", "must be copied from .*, which has changed"),
    ]
    for given, out, message in refusals:
        with pytest.raises(jaxspec.JaxspecError, match=message):
            jaxspec.save(given, out)
        assert sorted(tmp_path.rglob("*")) == before
