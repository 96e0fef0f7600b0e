"""Tests gpt-oss's MXFP4 experts, which stay 4-bit in memory and in a converted folder."""

import copy

import jax
import numpy as np
import peft
import pytest
import torch

import jaxspec
from jaxspec import convert_checkpoint
from jaxspec.convert.files.quantised import schemes
from jaxspec.distributed.memory import Memory
from tests.conftest import cases
from tests.oracles.checkpoints import read_tensors
from tests.oracles.gpt_oss import save_gpt_oss
from tests.oracles.targets import reference, target_logits
from tests.support import tiny, weights
from tests.support.checkpoints import assert_same_engine, stored

DOWN = "model.layers.0.mlp.experts.down_proj"
OTHER_BITS = {"none": 32, "int8": 8, "int4": 4}  # Each value of `quantize` gives the other matrices these bits.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_gpt_oss(tmp_path_factory.mktemp("mxfp4"), mxfp4=True)


def expert_bits(model):
    return {bits for path, bits in weights.bits_by_path(model).items() if ".experts." in path}


# Of four shards, the second is half padding and the last two are all padding.
LOADINGS = {"cpu": {}, "xla": {"kernels": "xla"}, "2 shards": {"tensor_parallel": 2}}
LOADINGS["4 shards with XLA"] = {"tensor_parallel": 4, "kernels": "xla"}


@pytest.mark.parametrize("name", cases(LOADINGS, ["2 shards"]))
def test_the_logits_match_transformers(folder, name):
    target, tokens = jaxspec.load(folder, None, **LOADINGS[name]).target, tiny.prompt(40)
    np.testing.assert_allclose(jaxspec.forward(target, [tokens])[0], target_logits(folder, tokens), atol=2e-4)


@pytest.mark.parametrize("quantize", cases(OTHER_BITS, ["int8"]))
def test_the_experts_keep_their_bits_in_an_engine_and_in_a_converted_folder(folder, tmp_path, quantize):
    target = jaxspec.load(folder, None, quantize=quantize).target
    assert expert_bits(target) == {4}
    assert weights.bits_by_path(target)["layers.0.mixer.o_proj.weight"] == OTHER_BITS[quantize]
    convert_checkpoint(folder, tmp_path / "out", quantize=quantize)
    assert_same_engine(folder, tmp_path / "out", quantize=quantize)


@pytest.mark.exhaustive
def test_a_self_draft_has_the_targets_experts(folder, tmp_path):
    models = jaxspec.load(folder, "self", kernels="xla")
    pair = (model.layers[-1].mlp.experts.up_proj.get_value() for model in (models.target, models.drafter.model))
    jax.tree.map(np.testing.assert_array_equal, *pair)
    convert_checkpoint(folder, tmp_path / "out", "self")
    assert stored(jaxspec.Engine(tmp_path / "out")) == stored(jaxspec.Engine(folder, "self"))


def test_a_converted_folder_holds_the_published_tensors(folder, tmp_path, monkeypatch, assert_refused):
    published, report = read_tensors(folder), convert_checkpoint(folder, tmp_path / "out")
    assert tiny.read_json(tmp_path / "out/jaxspec.json")["tensors"].keys() == published.keys()
    assert report.weight_bytes == sum(tensor.nbytes for tensor in published.values())
    monkeypatch.delitem(schemes.READERS, "mxfp4")  # Earlier releases have no such reader.
    assert_refused(tmp_path / "out", "is quantised with mxfp4.*The supported methods are")


@pytest.mark.parametrize(("kernels", "gigabytes"), [("xla", r"65\.33"), ("cpu", r"76\.08")])
def test_the_memory_check_counts_only_the_experts_as_4_bit(folder, tmp_path, monkeypatch, kernels, gigabytes):
    """These are the sizes of gpt-oss-120b: 60.9 GB of experts at 4.25 bits, and 4.4 GB of other weights."""
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 128, "vocab_size": 201088}
    sizes |= {"num_hidden_layers": 36, "head_dim": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
    tiny.edit_json((large := tiny.clone(folder, tmp_path)) / "config.json", layer_types=None, **sizes)
    (large / "model.safetensors").unlink()
    monkeypatch.setattr(Memory, "of", lambda devices: Memory(10**9, 10**9, 10**9))
    with pytest.raises(jaxspec.JaxspecError, match=f"take at least {gigabytes} GB"):
        jaxspec.load(large, kernels=kernels)


def test_a_gradient_is_refused(folder):
    target = jaxspec.load(folder, None, kernels="xla").target
    with pytest.raises(jaxspec.JaxspecError, match="no gradient, because its weights are quantised"):
        jax.grad(lambda target: jaxspec.forward(target, [[1, 2]]).sum(), allow_int=True)(target)


DAMAGE = {
    f"lacks {DOWN}_scales": lambda tensors: tensors.pop(f"{DOWN}_scales"),
    f"stores {DOWN} twice": lambda tensors: tensors.update({DOWN: torch.zeros(6, 96, 64)}),
    r"_scales is F32 \[6, 64, 3\], but .* U8": lambda tensors: tensors.update({f"{DOWN}_scales": torch.ones(6, 64, 3)}),
    r"_blocks is U8 \[6, 64, 48\], but .* \[any, any, any, 16\]": lambda tensors: tensors.update(
        {f"{DOWN}_blocks": tensors[f"{DOWN}_blocks"].flatten(2)}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_tensors_are_refused(folder, tmp_path, assert_refused, message):
    tiny.edit_tensors(damaged := tiny.clone(folder, tmp_path), DAMAGE[message])
    assert_refused(damaged, message)


def test_another_family_in_mxfp4_is_refused(target, tmp_path, assert_refused):
    tiny.edit_json(
        (other := tiny.clone(target, tmp_path)) / "config.json", quantization_config={"quant_method": "mxfp4"}
    )
    assert_refused(other, "supported only for the experts of gpt_oss")


@pytest.mark.exhaustive
def test_an_adapter_merges_into_a_square_stack(tmp_path):
    """The published down_proj is square, so the factors' shapes do not say which way round they are."""
    model = copy.deepcopy(reference(save_gpt_oss(tmp_path / "base", mxfp4=True, intermediate_size=64)))
    stacks, tokens = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], tiny.prompt(20)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    logits = jaxspec.forward(jaxspec.load(tmp_path / "adapter", None).target, [tokens])
    np.testing.assert_allclose(logits, adapted(torch.tensor([tokens])).logits.detach(), atol=1e-3)
