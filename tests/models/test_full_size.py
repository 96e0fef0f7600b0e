"""Builds published model sizes with abstract weights, and compares them with transformers on its meta device."""

import copy
import math
import types

import jax
import pytest
import torch
import transformers
from flax import nnx
from transformers.modeling_layers import MtpModel

from benchmarks import shapes
from jaxspec.convert import weights
from jaxspec.convert.files.tensors import Header
from jaxspec.layers.weights import SHAPES_ONLY
from tests.oracles import dflash
from tests.oracles.checkpoints import shapes_of
from tests.oracles.targets import text_config


def plan_size(plan):
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(nnx.state(plan.module, nnx.Param)))


def torch_size(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def reference(fields):
    if "text_config" in fields:
        fields = {"model_type": f"{fields['model_type']}_text"} | fields["text_config"]
    return transformers.AutoModelForCausalLM.from_config(text_config(fields))


def assert_same_tensors(plan, model):
    """Asserts that the plan finds its tensors in transformers' model by name and shape, and has as many parameters."""
    headers = {name: Header(None, shape, "BF16") for name, shape in shapes_of(model).items()}
    assert weights.locate(plan, types.SimpleNamespace(name="the reference", headers=headers))
    assert plan_size(plan) == torch_size(model)


@pytest.fixture(autouse=True)
def _use_meta_device():
    with torch.device("meta"):
        yield


@pytest.mark.parametrize("name", shapes.TARGETS)
def test_target_has_the_same_tensors_as_transformers(name):
    assert_same_tensors(shapes.plans(shapes.TARGETS[name], None, SHAPES_ONLY)[0], reference(shapes.TARGETS[name]))


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B", "MiMo-7B"])
def test_mtp_head_has_the_same_parameter_count_as_transformers(name):
    target = reference(shapes.TARGETS[name])
    target.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    assert plan_size(shapes.plans(shapes.TARGETS[name], "mtp", SHAPES_ONLY)[1]) == torch_size(
        MtpModel(target, 1).layers
    )


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-4.5-Air", "GLM-4.7-Flash"])
def test_a_head_after_the_last_layer_has_the_parameter_count_of_its_parts(name):
    fields = shapes.TARGETS[name]
    fields = fields | {"num_hidden_layers": fields["first_k_dense_replace"] + 1}
    layer, hidden = reference(fields).model.layers[-1], fields["hidden_size"]
    assert plan_size(shapes.plans(fields, "mtp", SHAPES_ONLY)[1]) == torch_size(layer) + 2 * hidden**2 + 3 * hidden


def test_nemotron_head_has_the_parameter_count_of_its_parts():
    fields = shapes.TARGETS["Nemotron 3.5 30B-A3B"]
    layers, hidden = reference(fields).model.layers, fields["hidden_size"]
    attention, moe = layers[5], layers[6]
    assert (attention.block_type, moe.block_type) == ("full_attention", "moe")
    assert (
        plan_size(shapes.plans(fields, "mtp", SHAPES_ONLY)[1])
        == torch_size(attention, moe) + 2 * hidden * hidden + 3 * hidden
    )


def drafter(target, method):
    fields = shapes.DRAFTS[f"{target} {method}"]
    return copy.deepcopy(fields), shapes.plans(shapes.TARGETS[target], fields, SHAPES_ONLY)[1]


def test_gemma4_assistant_has_the_same_tensors_as_transformers():
    fields, plan = drafter("Gemma 4 E2B", "assistant")
    assert_same_tensors(plan, transformers.Gemma4AssistantForCausalLM(transformers.AutoConfig.for_model(**fields)))


@pytest.mark.parametrize("target", ["Qwen3-8B", "Qwen3.5-27B"])
def test_dflash_has_the_same_parameter_count_as_transformers(target):
    fields, plan = drafter(target, "DFlash")
    assert plan_size(plan) == torch_size(dflash.build({"hidden_act": "silu", "rms_norm_eps": 1e-6} | fields))
    assert plan.module.max_depth == 15


@pytest.mark.parametrize(
    ("target", "method", "published"),
    [("Qwen3-8B", "DSpark", 2_371_081_729), ("Qwen3.5-27B", "DFlash 2", 1_924_404_480)],
)
def test_dspark_and_dflash2_have_their_published_parameter_counts(target, method, published):
    _, plan = drafter(target, method)
    assert (plan_size(plan), plan.module.max_depth) == (published, 7)


def test_eagle3_has_the_parameter_count_of_its_parts():
    """transformers has no EAGLE-3, so its parts are added to a one-layer Llama."""
    fields, plan = drafter("Qwen3-8B", "EAGLE-3")
    llama, hidden = reference(fields).model, fields["hidden_size"]
    attention = llama.layers[0].self_attn
    widening = torch_size(attention.q_proj, attention.k_proj, attention.v_proj)
    fc, hidden_norm, head = 3 * hidden * hidden, hidden, 32000 * hidden
    assert plan_size(plan) == torch_size(llama.layers, llama.norm) + widening + fc + hidden_norm + head
    assert plan.module.taps == (2, 18, 33)
