"""Checks that the engine loads checkpoints with common quirks, and refuses unusable ones."""

import codecs
import json
import os
import shutil
import sys

import huggingface_hub
import pytest
import torch
from tokenizers import processors

import jaxspec
from jaxspec import JaxspecError
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.errors import JaxspecWarning
from tests.support import tiny
from tests.support.checkpoints import fake_hub, save_as_bin

CHAT = [{"role": "user", "content": "hi"}]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path, target):
    return tiny.clone(target, tmp_path)


@pytest.fixture
def assert_like_target(engine):
    def check(model):
        options = {"max_tokens": 6, "logprobs": 1, "prompt_logprobs": 0}
        out = jaxspec.generate(model, CHAT, draft=None, chunk_tokens=16, **options)
        tiny.assert_same(out, engine().generate(CHAT, **options))

    return check


def test_the_index_decides_which_files_are_read(tmp_path, assert_like_target):
    tiny.save(tiny.model(), tmp_path, max_shard_size="60KB")
    index = tmp_path / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    renamed = {name: f"part [{number}].safetensors" for number, name in enumerate(sorted(set(weight_map.values())))}
    for old, new in renamed.items():
        (tmp_path / old).rename(tmp_path / new)
    tiny.edit_json(index, weight_map={tensor: renamed[file] for tensor, file in weight_map.items() if tensor != UP})
    (tmp_path / "model.safetensors").write_text("a stray file")
    assert_like_target(tmp_path)
    assert_like_target(jaxspec.convert_checkpoint(tmp_path, tmp_path / "out").out)
    (tmp_path / "part [1].safetensors").unlink()
    with pytest.raises(JaxspecError, match=r"has no part \[1\].safetensors"):
        jaxspec.Engine(tmp_path)


def test_byte_order_marks_and_windows_line_endings_are_accepted(folder, assert_like_target):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_like_target(folder)


def test_symlinks_load_from_a_path_with_a_tilde_and_a_space(tmp_path, target, monkeypatch, assert_like_target):
    (tmp_path / "my model").mkdir()
    for path in target.iterdir():
        (tmp_path / "my model" / path.name).symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_like_target("~/my model")


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("inline", [True, False])
def test_bos_is_not_added_twice_when_the_chat_template_has_one(folder, inline, converted):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tiny.BOS)]
    )
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder, save_jinja_files=not inline)
    if converted:
        folder = jaxspec.convert_checkpoint(folder, folder.parent / "out").out
    engine = jaxspec.Engine(folder, None, chunk_tokens=16)
    for prompt, expected in [
        (CHAT, tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)),
        ("hi", tokenizer.encode("hi")),
    ]:
        assert expected.count(tiny.BOS) == 1
        entries = engine.generate(prompt, max_tokens=1, prompt_logprobs=0).prompt_logprobs
        assert [token for entry in entries[1:] for token in entry] == expected[1:]


def test_a_stored_lm_head_overrides_tie_word_embeddings(folder, assert_like_target):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_like_target(folder)


def test_a_tied_matrix_loads_under_either_name_or_both_and_rope_buffers_are_ignored(tmp_path):
    folder = tiny.save(tiny.model(tie_word_embeddings=True), tmp_path)
    expected = jaxspec.generate(folder, [1], max_tokens=5, logprobs=1)
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    tiny.edit_tensors(folder, lambda t: t.update(extra | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    tiny.assert_same(jaxspec.generate(folder, [1], max_tokens=5, logprobs=1), expected)
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    tiny.assert_same(jaxspec.generate(folder, [1], max_tokens=5, logprobs=1), expected)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_tied_bfloat16_model_loads_from_bin_files(tmp_path, shards):
    folder = tiny.save(tiny.model(tie_word_embeddings=True).to(torch.bfloat16), tmp_path)
    expected = jaxspec.generate(folder, [1], max_tokens=5, logprobs=1)
    save_as_bin(folder, shards)
    assert jaxspec.generate(folder, [1], max_tokens=5, logprobs=1).top_logprobs == expected.top_logprobs


def test_a_bin_file_never_runs_code(folder, assert_refused, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / "model.safetensors").unlink()
    torch.save({UP: MakesAFolder()}, folder / "pytorch_model.bin")
    assert_refused(folder, "pytorch_model.bin .* plain tensors")
    assert not (folder / "made").exists()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(JaxspecError, match="pip install torch"):
        read_tensors(Source(folder, None, "model"))


def test_without_a_generation_config_the_tokenizers_eos_stops_too(folder):
    (folder / "generation_config.json").unlink()
    tiny.edit_json(folder / "config.json", eos_token_id=7)
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    engine = jaxspec.Engine(folder, None, chunk_tokens=16)
    for eos in (7, tiny.EOS):
        assert engine.generate([1], logit_bias={eos: 100}).token_ids == [eos]


def test_an_unsupported_generation_setting_gives_a_warning(folder):
    tiny.edit_json(folder / "generation_config.json", no_repeat_ngram_size=3, num_beams=1)
    with pytest.warns(JaxspecWarning, match="sets no_repeat_ngram_size, which"):
        jaxspec.Engine(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama, .*qwen2, qwen3"),
        ({"model_type": ...}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "novel"}}, "novel"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, r"down_proj.weight is \[48, 72\]"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
    ],
)
def test_an_unusable_config_is_refused(folder, assert_refused, fields, message):
    tiny.edit_json(folder / "config.json", **fields)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks {UP}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda tensors: tensors.update({UP: tensors[UP].T.contiguous()}), rf"{UP} is \[48, 72\]"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), f"{UP} .* I8"),
        (lambda tensors: tensors.update({"lm_head.bias": torch.ones(270)}), "holds lm_head.bias"),
    ],
)
def test_an_unusable_tensor_is_refused(folder, assert_refused, edit, message):
    tiny.edit_tensors(folder, edit)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_refused(folder, assert_refused, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert_refused(folder, name.removesuffix(".json"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_reported(folder, assert_refused, name):
    (folder / name).unlink()
    assert_refused(folder, f"has no {name}")


def test_a_path_that_is_not_a_folder_is_refused(folder, assert_refused):
    assert_refused(folder / "absent", "absent does not exist")
    assert_refused(str(folder / "config.json"), "is a file")


def test_a_name_that_is_not_on_the_hub_is_reported(target, monkeypatch, assert_refused):
    def fail(*args, **options):
        raise OSError("404 Not Found")

    fake_hub(monkeypatch, fail)
    assert_refused(target, "draft 'no/draft' is not a folder.*404", draft="no/draft")


def test_an_unknown_family_is_refused_before_its_weights_download(folder, monkeypatch, assert_refused):
    asked = []
    fake_hub(monkeypatch, lambda name, **options: asked.append(options) or folder)
    tiny.edit_json(folder / "config.json", model_type="gpt2")
    assert_refused("some/model", "gpt2", revision="v2")
    assert {options["revision"] for options in asked} == {"v2"}
    assert not any("safetensors" in pattern for options in asked for pattern in options["allow_patterns"])


def test_all_files_come_from_the_commit_that_the_config_came_from(target, tmp_path, monkeypatch):
    snapshot, revisions = shutil.copytree(target, tmp_path / ("a" * 40)), []
    fake_hub(monkeypatch, lambda name, revision, **options: revisions.append(revision) or snapshot)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: [])
    jaxspec.Engine("some/model")
    assert (revisions[0], set(revisions[1:])) == (None, {"a" * 40})


def test_a_draft_with_another_tokenizer_of_the_same_size_is_refused(target, folder, assert_refused):
    tiny.tokenizer(reverse=True).save_pretrained(folder)
    assert_refused(target, "another tokenizer.*id 0", draft=folder)


def test_a_draft_may_have_extra_special_tokens(target, folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert jaxspec.generate(target, [1], draft=folder, max_tokens=6, **tiny.USUAL).stats.tokens_by_step == [5]


def test_an_odd_head_size_is_refused(tmp_path, assert_refused):
    folder = tiny.save(tiny.model("qwen2"), tmp_path)
    tiny.edit_json(folder / "config.json", head_dim=..., hidden_size=60)
    assert_refused(folder, "head size must be even, not 15")
