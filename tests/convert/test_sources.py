"""Checks that checkpoints with common quirks convert correctly, and that unusable ones are refused with a reason."""

import codecs
import json
import math
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxspec
from jaxspec import JaxspecError, cli, convert_checkpoint
from tests.convert.test_hub import as_hub_cache
from tests.oracles import qwen
from tests.support import tiny
from tests.support.checkpoints import UP, assert_same_engine, save_as_bin

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 99\n"


@pytest.fixture
def folder(tmp_path, target):
    return tiny.clone(target, tmp_path)


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def renamed(rename, file="model.safetensors", nest=None):
    def edit(folder):
        tensors = {rename(name): tensor for name, tensor in take_tensors(folder).items()}
        save = save_file if file.endswith("safetensors") else torch.save
        save({nest: tensors, "epoch": 3} if nest else tensors, folder / file)
        torch.save({"lr": 1}, folder / "optimizer.pt")

    return edit


def sharded(index):
    def edit(folder):
        tensors = take_tensors(folder)
        files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
        for file in set(files.values()):
            save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
        if index:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index(files)}))

    return edit


def index_of(**weight_map):
    return lambda folder: (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def config(**fields):
    return lambda folder: tiny.edit_json(folder / "config.json", **fields)


def with_byte_order_marks(folder):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


QUIRKS = {
    "DDP": renamed("module.{}".format),
    "compiled inside DDP": renamed("module._orig_mod.{}".format),
    "DDP inside compiled, as .bin": renamed("_orig_mod.module.{}".format, "pytorch_model.bin"),
    "layers compiled one by one": renamed(lambda name: re.sub(r"(layers\.\d\.)", r"\1_orig_mod.", name)),
    "a trainer's .pt": renamed(str, "step 100.pt", nest="state_dict"),
    "another name": renamed(str, "weights.safetensors"),
    "shards with no index": sharded(None),
    "an index with the shards mixed up": sharded(lambda files: dict(zip(files, [*files.values()][1:], strict=False))),
    "an index with a tensor that is gone": sharded(lambda files: files | {"gone.weight": files[UP]}),
    "an index left behind": index_of(x="model-00001-of-00001.safetensors"),
    "transformers 4": config(
        rope_parameters=..., rope_theta=10000.0, rope_scaling=None, dtype=..., torch_dtype="float16"
    ),
    "stale flags": config(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "a stale FP8 block": config(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "byte-order marks": with_byte_order_marks,
    "a cache folder": as_hub_cache,
}


@pytest.mark.parametrize("case", QUIRKS)
def test_a_checkpoint_with_a_quirk_converts_to_the_same_model(target, folder, tmp_path, monkeypatch, case):
    QUIRKS[case](folder)
    folder.rename(tmp_path / "my model")
    monkeypatch.setenv("HOME", str(tmp_path))
    convert_checkpoint("~/my model", "~/new folder/out")
    out = tmp_path / "new folder" / "out"
    assert_same_engine(target, out)
    assert (out / "chat_template.jinja").read_text() == tiny.TEMPLATE
    assert not any(path.is_symlink() for path in out.rglob("*"))


def test_a_qwen3_5_with_a_repeated_prefix_and_the_text_models_class_converts(tmp_path):
    source = qwen.save_qwen3_5(tmp_path / "source")
    folder = tiny.clone(source, tmp_path)
    renamed(lambda name: re.sub(r"^model\.", "model." + "language_model." * (1 if "visual" in name else 2), name))(
        folder
    )
    tiny.edit_json(folder / "config.json", architectures=["Qwen3_5ForCausalLM"])
    convert_checkpoint(folder, tmp_path / "out")
    assert_same_engine(source, tmp_path / "out")


def test_stored_biases_override_the_config_flags(tmp_path):
    source = tiny.save(tiny.model(attention_bias=True, mlp_bias=True), tmp_path / "source")
    stale = tiny.clone(source, tmp_path)
    tiny.edit_json(stale / "config.json", attention_bias=False, mlp_bias=...)
    convert_checkpoint(stale, tmp_path / "out", verify=True)
    assert_same_engine(source, tmp_path / "out")


def test_eos_lists_and_generation_defaults_carry_over(folder, tmp_path):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[7, 9], do_sample=True, top_k=5)
    convert_checkpoint(folder, tmp_path / "out")
    defaults = jaxspec.Engine(tmp_path / "out").loaded.defaults
    assert (defaults.eos_token_ids, defaults.samples, defaults.params.top_k) == ((7, 9), True, 5)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_tied_bfloat16_model_converts_from_bin_files(tmp_path, shards):
    source = tiny.save(tiny.model(tie_word_embeddings=True).to(torch.bfloat16), tmp_path / "source")
    save_as_bin(copy := tiny.clone(source, tmp_path), shards)
    assert list(convert_checkpoint(copy, tmp_path / "out").skipped) == ["lm_head.weight"]
    assert_same_engine(source, tmp_path / "out")


def test_one_of_several_weight_files_can_be_chosen_by_its_path(target, folder, tmp_path):
    renamed(str, "best.pt")(folder)
    torch.save({}, folder / "last.pt")
    with pytest.raises(JaxspecError, match=r"several weight files \(best.pt, last.pt\)"):
        convert_checkpoint(folder, tmp_path / "out")
    convert_checkpoint(folder / "best.pt", tmp_path / "out")
    assert_same_engine(target, tmp_path / "out")


FP8 = {
    "_scale_inv": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 20]},
    "_scale": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "a": {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [32, 20]}}
        },
    },
}


@pytest.mark.parametrize(("ending", "dtype"), [("_scale_inv", "auto"), ("_scale_inv", "float32"), ("_scale", "auto")])
def test_fp8_is_dequantised_when_the_blocks_do_not_divide_the_matrix(folder, tmp_path, ending, dtype):
    plain = shutil.copytree(folder, tmp_path / "plain")
    tensors, expected = take_tensors(folder), take_tensors(plain)
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        scales = torch.rand(math.ceil(rows / 32), math.ceil(columns / 20)) / 100 + 0.002
        spread = torch.kron(scales, torch.ones(32, 20))[:rows, :columns]
        tensors[name], tensors[name + ending] = (
            (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn),
            scales,
        )
        expected[name] = (tensors[name].float() * spread).to(torch.bfloat16 if dtype == "auto" else torch.float32)
    save_file(tensors | {UP.replace("weight", "input_scale"): torch.ones(1)}, folder / "model.safetensors")
    save_file(expected, plain / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=FP8[ending], dtype="bfloat16")
    assert list(convert_checkpoint(folder, tmp_path / "out", dtype=dtype).skipped) == [
        UP.replace("weight", "input_scale")
    ]
    assert_same_engine(plain, tmp_path / "out")
    assert_same_engine(folder, tmp_path / "out", dtype=dtype)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({UP + ending: torch.ones(1, 1)}))
    with pytest.raises(
        JaxspecError, match=rf"{UP}{ending} is F32 \[1, 1\], but blocks of \[32, 20\] call for \[3, 3\]"
    ):
        convert_checkpoint(folder, tmp_path / "other")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def with_pickled_code(folder):
    torch.save(take_tensors(folder) | {"x": MakesAFolder(folder.parent / "made")}, folder / "model.pt")


def without(name):
    return lambda folder: [sharded(None)(folder), (folder / name).unlink()]


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def truncate_shard(folder):
    sharded(dict)(folder)
    os.truncate(path := folder / "model-00002-of-00002.safetensors", path.stat().st_size - 1)


def broken_link(folder):
    take_tensors(folder)
    (folder / "model.safetensors").symlink_to("gone")


REFUSED = {
    "00002-of-00002.safetensors .* not a complete": truncate_shard,
    "has no model-00001-of-00002": without("model-00001-of-00002.safetensors"),
    "model.safetensors .* Git LFS pointer": write("model.safetensors", POINTER),
    "tokenizer.json .* Git LFS pointer": write("tokenizer.json", POINTER),
    "link to a file that is gone": broken_link,
    "config.json .* as JSON": write("config.json", '{"model_type": "llama",}'),
    "generation_config.json .* as JSON": write("generation_config.json", "[" * 100_000),
    "outside its folder": index_of(x="../model.safetensors"),
    "/model.safetensors, which is outside": index_of(x="/model.safetensors"),
    "could run code": with_pickled_code,
    "twice.* as module.model": lambda folder: tiny.edit_tensors(
        folder, lambda t: t.update({f"module.{UP}": t[UP] + 1})
    ),
    "num_hidden_layers .* is 1000000000": config(num_hidden_layers=10**9),
    "head_dim .* is 1099511627776": config(head_dim=2**40),
    "vocab_size .* is 1000000000000000": config(vocab_size=10**15),
    "quantised with hqq": config(quantization_config={"quant_method": "hqq", "bits": 4}),
    "quantised with bitsandbytes": config(quantization_config={"load_in_4bit": True}),
    "quantised with MLX": config(quantization={"bits": 4, "group_size": 64}),
    "quantised with fp8.*two positive integers": config(
        quantization_config={"quant_method": "fp8", "weight_block_size": [128]}
    ),
    "GGUF": lambda folder: (folder / "model.safetensors").rename(folder / "model.gguf"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unusable_source_gives_a_one_line_error_and_writes_nothing(folder, tmp_path, capsys, message):
    REFUSED[message](folder)
    capsys.readouterr()
    assert cli.main(["convert", str(folder), str(tmp_path / "out")]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), [path.name for path in tmp_path.iterdir()]) == ("", 1, ["copy"])
    assert re.search(message, err)
