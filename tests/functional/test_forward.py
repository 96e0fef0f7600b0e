"""`forward` and its gradient, against transformers and PyTorch."""

import copy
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
from tests.oracles import gemma4, nemotron_h, qwen
from tests.oracles.targets import reference
from tests.support import tiny

WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
FAMILIES = {
    "dense": lambda folder: tiny.save(tiny.model(tie_word_embeddings=True, attention_bias=True), folder),
    "sliding": lambda folder: tiny.save(tiny.model("qwen3", **WINDOW), folder),
    "experts": qwen.save_qwen3_moe,
    "gated delta": qwen.save_qwen3_5,
    "mamba and experts": nemotron_h.save_nemotron_h,
    "shared keys": functools.partial(gemma4.save_gemma4, size="e2b"),
    "gemma experts": functools.partial(gemma4.save_gemma4, size="26b"),
    "gated delta and experts": functools.partial(qwen.save_qwen3_5, moe=True),
}
TOKENS = np.array([tiny.prompt(70), tiny.prompt(70, seed=1)]) % 90 + 4  # They fill more than one block of the scans.


@pytest.fixture(scope="module", autouse=True)
def _several_query_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(differentiable, "QUERY_BLOCK", 32)
        yield


def loss(target, token_ids=TOKENS, **options):
    logits = jaxspec.forward(target, token_ids, **options)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], token_ids[:, 1:]).mean(), logits


def check_against_pytorch(folder, out, differentiated=loss, **options):
    """The gradient is saved as if it were the weights, so transformers names it as it names its own."""
    models = jaxspec.load(folder, None, kernels="xla", **options)
    gradient, logits = jax.jit(jax.grad(differentiated, has_aux=True))(models.target)
    jaxspec.save(models.replace(target=gradient), out)

    model = copy.deepcopy(reference(folder))
    expected = model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS), use_cache=False)
    expected.loss.backward()
    assert logits.dtype == jnp.float32
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=2e-4)
    ours = dict(reference(out).named_parameters())
    for name, weight in model.named_parameters():
        scale = weight.grad.abs().max().item()
        assert scale > 0, name
        np.testing.assert_allclose(ours[name].detach(), weight.grad, atol=5e-4 * scale, err_msg=name)


@pytest.mark.parametrize("family", cases(FAMILIES, [*FAMILIES][:6]))
def test_logits_and_gradients_match_pytorch(family, tmp_path):
    check_against_pytorch(FAMILIES[family](tmp_path / "model"), tmp_path / "gradient")


@pytest.mark.parametrize("family", cases(["dense", "experts", "gated delta", "mamba and experts"], ["dense"]))
def test_a_sharded_target_has_the_same_gradient(family, tmp_path):
    """Four devices share the dense model's two KV heads, and pad its vocabulary."""
    count = 4 if family == "dense" else 2
    check_against_pytorch(FAMILIES[family](tmp_path / "model"), tmp_path / "gradient", tensor_parallel=count)


@pytest.mark.parametrize("family", cases(["dense", "shared keys", "gated delta and experts"], ["shared keys"]))
def test_checkpointing_changes_no_gradient(family, tmp_path):
    rematerialised = jax.checkpoint(functools.partial(loss, remat=True))
    check_against_pytorch(FAMILIES[family](tmp_path / "model"), tmp_path / "gradient", rematerialised)


def gradient_bytes(target, length, **options):
    gradient = jax.jit(jax.grad(lambda target, token_ids: loss(target, token_ids, **options)[0]))
    return gradient.lower(target, jnp.zeros((1, length), jnp.int32)).compile().memory_analysis().temp_size_in_bytes


def test_a_gradient_takes_the_memory_of_an_ordinary_pass_and_remat_takes_less(tmp_path):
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


@pytest.mark.parametrize("family", cases(["experts", "sliding", "gated delta"], ["experts"]))
def test_the_cpu_kernels_give_logits_and_say_how_to_get_a_gradient(family, tmp_path):
    folder = FAMILIES[family](tmp_path)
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
