"""`forward` and its gradient, against transformers and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxspec
from jaxspec.ops import differentiable
from tests.conftest import cases
from tests.oracles import qwen
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.gradients import TOKENS, check_against_pytorch, loss


def test_four_devices_that_share_two_kv_heads_and_pad_the_vocabulary_give_the_same_gradient(tmp_path):
    check_against_pytorch(FAMILIES["llama"].save(tmp_path / "model"), tmp_path / "gradient", tensor_parallel=4)


@pytest.mark.parametrize("family", cases(["llama", "gemma4 e2b", "qwen3.5 moe", "deepseek-v3"], ["gemma4 e2b"]))
def test_checkpointing_changes_no_gradient(family, tmp_path):
    rematerialised = jax.checkpoint(functools.partial(loss, remat=True))
    check_against_pytorch(FAMILIES[family].save(tmp_path / "model"), tmp_path / "gradient", rematerialised)


def gradient_bytes(target, length, **options):
    gradient = jax.jit(jax.grad(lambda target, token_ids: loss(target, token_ids, **options)[0]))
    return gradient.lower(target, jnp.zeros((1, length), jnp.int32)).compile().memory_analysis().temp_size_in_bytes


def test_a_gradient_takes_the_memory_of_an_ordinary_pass_and_remat_takes_less(tmp_path, monkeypatch):
    monkeypatch.setattr(differentiable, "QUERY_BLOCK", 32)  # A usual block of scores is large beside so narrow a model.
    built = tiny.model(num_hidden_layers=8, max_position_embeddings=4096)
    target = jaxspec.load(tiny.save(built, tmp_path), None, kernels="xla").target
    built.set_attn_implementation("sdpa")
    saved, tokens = {}, torch.zeros((1, 2048), dtype=torch.int64)

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        built(tokens, labels=tokens, use_cache=False)
    ours = gradient_bytes(target, 2048)
    assert ours < 1.5 * sum(saved.values())  # PyTorch's figure leaves out its temporary arrays, and ours has them.
    assert gradient_bytes(target, 2048, remat=True) < 0.5 * ours


def test_the_memory_of_experts_does_not_follow_their_number(tmp_path):
    def activation_bytes(count):
        folder = qwen.save_qwen3_moe(tmp_path / str(count), num_experts=count)
        target = jaxspec.load(folder, None, kernels="xla").target
        return gradient_bytes(target, 128) - gradient_bytes(target, 64)

    assert activation_bytes(32) < 1.5 * activation_bytes(4)


@pytest.mark.parametrize("family", cases(["qwen3 moe", "qwen3", "qwen3.5", "deepseek-v3"], ["qwen3 moe"]))
def test_the_cpu_kernels_give_logits_and_say_how_to_get_a_gradient(family, tmp_path):
    folder = FAMILIES[family].save(tmp_path)
    target = jaxspec.load(folder, None, kernels="cpu").target
    np.testing.assert_allclose(jaxspec.forward(target, TOKENS)[1], tiny.reference_logits(folder, TOKENS[1]), atol=2e-4)
    with pytest.raises(jaxspec.JaxspecError, match=r'no gradient.*kernels="xla"'):
        nnx.grad(loss, has_aux=True)(target)


def test_a_quantised_target_gives_its_engines_logprobs_and_no_gradient(target):
    models = jaxspec.load(target, None, kernels="xla", quantize="int4")
    out = jaxspec.generate(models, TOKENS[0], max_tokens=1, logprobs=0)
    logprobs = jax.nn.log_softmax(jaxspec.forward(models.target, TOKENS)[0, -1])
    np.testing.assert_allclose(logprobs[out.token_ids[0]], out.logprobs[0], atol=1e-4)
    with pytest.raises(jaxspec.JaxspecError, match="no gradient, because its weights are quantised"):
        jax.grad(loss, has_aux=True, allow_int=True)(models.target)


def test_optax_trains_the_target_in_place(target):
    models = jaxspec.load(target, None, kernels="xla")
    optimiser = nnx.Optimizer(models.target, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def train(models, optimiser):
        (value, _), gradient = nnx.value_and_grad(loss, has_aux=True)(models.target)
        optimiser.update(models.target, gradient)
        return value

    losses = [train(models, optimiser) for _ in range(10)]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_gradient_is_the_same_on_the_callers_mesh(target, axis_type):
    module, gradient = jaxspec.load(target, None, kernels="xla").target, jax.jit(jax.grad(lambda *x: loss(*x)[0]))
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (axis_type,) * 2)
    sharded = jax.device_put(module, jax.NamedSharding(mesh, jax.P("fsdp")))
    with jax.set_mesh(mesh):
        actual = gradient(sharded, jax.device_put(TOKENS, jax.P("data")))
    for ours, expected in zip(jax.tree.leaves(actual), jax.tree.leaves(gradient(module, TOKENS)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_bfloat16_weights_get_bfloat16_gradients_under_strict_settings(target):
    module = jaxspec.load(target, None, kernels="xla", dtype="bfloat16").target
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        gradient = jax.grad(lambda module: jaxspec.forward(module, TOKENS)[:, :, 0].sum())(module)
    assert [one.dtype for one in jax.tree.leaves(gradient)] == [one.dtype for one in jax.tree.leaves(module)]
    assert all(one.any() and jnp.isfinite(one).all() for one in jax.tree.leaves(gradient))


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [
        ([1, 2], r"token_ids must be an array \[batch, length\] of integers, not int64 \[2\]"),
        ([[1, 2], [3]], "pad its rows"),
        ([[1.0]], "of integers, not float64"),
        ([[1, -100]], r"token_ids\[0, 1\] is -100, but must be from 0 to 269"),
        (np.zeros((1, 129), int), "129 tokens in a row, but the model's limit is 128"),
    ],
)
def test_bad_token_ids_are_refused(engine, compilations, token_ids, message):
    target = engine().loaded.target
    compilations.clear()
    with pytest.raises(jaxspec.JaxspecError, match=message):
        jaxspec.forward(target, token_ids)
    assert not compilations


def test_the_models_are_not_taken_for_their_target(engine):
    with pytest.raises(jaxspec.JaxspecError, match=r"must be models\.target from jaxspec\.load, not a LoadedModels"):
        jaxspec.forward(engine().loaded, TOKENS)
