"""`rollout` gives the engine's tokens and logprobs, inside the caller's programs and meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec.decoding import loop, step
from jaxspec.numerics import noise
from tests.conftest import cases
from tests.support import tiny
from tests.support.gpu_emulation import pools_full_of_nan

PROMPTS = [tiny.prompt(1), tiny.prompt(37, seed=1), [5, 6, 7] * 7, tiny.prompt(16, seed=2), tiny.prompt(32, seed=3)]
PROMPTS = [[token % 90 + 4 for token in prompt] for prompt in PROMPTS]
LENGTHS, SEEDS = np.array([*map(len, PROMPTS)]), np.array([0, 1, -5, 2**31 - 1, 7])
TOKEN_IDS = np.array([[*prompt, *[-1] * (40 - len(prompt))] for prompt in PROMPTS])
DRAFTERS = ["ngram", "model", "mtp", "assistant", "dflash", "eagle3", "self", "recurrent model", "trained head"]
DRAFTERS += ["mtp, moe", "mtp, nemotron", "mtp, mimo, three steps", "mtp, deepseek", "speech"]
DRAFTERS += ["dspark, rnn", "dflash2"]
OPTIONS = {"max_tokens": 20, "temperature": 0.7, "stop_token_ids": range(10, 20)}


@pytest.fixture(scope="module", autouse=True)
def _small_chunks_and_dirty_pools():
    with pytest.MonkeyPatch.context() as patch, pools_full_of_nan():
        patch.setattr(loop, "CHUNK_TOKENS", 16)
        yield


@pytest.fixture(scope="module")
def models(target, draft):
    return jaxspec.load(target, draft)


@pytest.fixture(scope="module")
def plain(models):
    return jaxspec.Engine(models, depth=0, chunk_tokens=16)


@functools.partial(jax.jit, static_argnames="depth")
def callers_program(models, token_ids, lengths, seeds, depth=3):
    return jaxspec.rollout(models, token_ids, lengths, seeds, depth=depth, **OPTIONS)


def assert_equals_engine(out, engine, seeds=SEEDS, prompts=PROMPTS, **options):
    out = jax.device_get(out)
    for row, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        own = {name: value[row] if isinstance(value, np.ndarray) else value for name, value in options.items()}
        expected, length = engine.generate(prompt, seed=seed, logprobs=0, **own), out.lengths[row]
        assert out.token_ids[row, :length].tolist() == expected.token_ids
        np.testing.assert_allclose(out.logprobs[row, :length], expected.logprobs, atol=1e-4)
        assert not out.token_ids[row, length:].any()
        assert not out.logprobs[row, length:].any()
        assert (out.truncated[row], out.failed[row]) == (expected.finish_reason == "length", False)


@pytest.mark.parametrize("name", cases(DRAFTERS, ["ngram", "model", "mtp", "eagle3"]))
def test_a_rollout_in_the_callers_jit_equals_plain_decoding_and_drafts_as_the_engine_does(pair, name):
    models = jaxspec.load(pair(name).target, pair(name).draft)
    out = callers_program(models, TOKEN_IDS, LENGTHS, SEEDS)
    assert_equals_engine(out, jaxspec.Engine(models, depth=0, chunk_tokens=16), **OPTIONS)
    assert out.drafted.sum() > 0
    if name != "ngram":  # Lookup reads the other rows' text, so its drafts depend on the batch.
        engine = jaxspec.Engine(models, depth=3, chunk_tokens=16, reuse_prefixes=False)
        outs = [engine.generate(one, seed=SEEDS[row], logprobs=0, **OPTIONS) for row, one in enumerate(PROMPTS)]
        assert out.accepted.tolist() == [sum(one.stats.accepted) for one in outs]
        assert out.steps == max(len(one.stats.tokens_by_step) for one in outs)


def test_a_rollout_runs_on_the_gpus_kernels(target):
    out = callers_program(jaxspec.load(target, "ngram", kernels="pallas-interpret"), TOKEN_IDS, LENGTHS, SEEDS)
    expected = callers_program(jaxspec.load(target, "ngram"), TOKEN_IDS, LENGTHS, SEEDS)
    np.testing.assert_array_equal(out.token_ids, expected.token_ids)
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize("name", cases(["self", "model", "mtp", "eagle3"], ["eagle3"]))
def test_the_default_depth_changes_no_token(pair, name):
    models = jaxspec.load(pair(name).target, pair(name).draft)
    out = callers_program(models, TOKEN_IDS, LENGTHS, SEEDS, "auto")
    assert_equals_engine(out, jaxspec.Engine(models, depth=0, chunk_tokens=16), **OPTIONS)


@pytest.mark.parametrize(
    ("name", "reused"),
    [
        ("model", [0, 32, 16, 0, 32]),
        ("eagle3", [0, 32, 0, 0, 32]),  # A head reads the token after a page, in which the third prompt differs.
        ("mtp", [0] * 5),  # A recurrent state is in no page.
        pytest.param("dflash", [0, 32, 16, 0, 32], marks=pytest.mark.exhaustive),
        pytest.param("mtp, mimo, three steps", [0, 32, 0, 0, 32], marks=pytest.mark.exhaustive),
    ],
)
def test_rows_share_the_pages_of_a_common_prefix_and_draft_as_if_alone(pair, name, reused):
    first = PROMPTS[1]
    prompts = [first, first, [*first[:16], 3, *first[17:]], first[:16], [*first, 5, 6, 7]]
    token_ids = np.array([[*prompt, *[0] * (40 - len(prompt))] for prompt in prompts])
    models, lengths = jaxspec.load(pair(name).target, pair(name).draft), np.array([*map(len, prompts)])
    out = callers_program(models, token_ids, lengths, SEEDS)
    engine = jaxspec.Engine(models, depth=3, chunk_tokens=16, reuse_prefixes=False)
    assert_equals_engine(out, engine, SEEDS, prompts, **OPTIONS)
    alone = [engine.generate(one, seed=seed, logprobs=0, **OPTIONS) for one, seed in zip(prompts, SEEDS, strict=True)]
    assert out.accepted.tolist() == [sum(one.stats.accepted) for one in alone]
    config = step.prefix_cache_config(step.Models(models.target, models.drafter), engine.core.cache_config)
    assert loop._share_prefixes(token_ids, lengths, config)[1].tolist() == reused


def test_drafts_save_steps(models):
    steps = [callers_program(models, TOKEN_IDS, LENGTHS, SEEDS, depth) for depth in (0, 3)]
    assert steps[0].steps == steps[0].lengths.max() - 1 > 1.3 * steps[1].steps
    assert 0 < steps[1].truncated.sum() < len(PROMPTS)


@pytest.mark.parametrize("logprobs_mode", ["raw_logprobs", "processed_logprobs"])
def test_every_option_and_a_traced_temperature_for_each_row(models, logprobs_mode):
    options = {"max_tokens": 12, "min_tokens": 3, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "logit_bias": {9: 5}}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2, "stop_token_ids": [9]}
    options |= {"allowed_token_ids": range(200)}
    temperature, seeds = np.array([0, 0.5, 1, 0, 2]), [2**64 - 1, -(2**63), 2**40 + 3, 1, 2]

    def run(temperature):
        more = {"temperature": temperature, "logprobs_mode": logprobs_mode}
        return jaxspec.rollout(models, TOKEN_IDS, LENGTHS, seeds, **options, **more)

    engine = jaxspec.Engine(models, depth=0, chunk_tokens=16, logprobs_mode=logprobs_mode)
    assert_equals_engine(jax.jit(run)(temperature), engine, seeds, temperature=temperature, **options)


def test_processed_logprobs_are_those_that_a_trainer_computes(target):
    models = jaxspec.load(target, "ngram", kernels="xla")
    options = {"max_tokens": 8, "temperature": 0.6, "logprobs_mode": "processed_logprobs"}

    def ratios(target):
        out = jaxspec.rollout(models.replace(target=target), TOKEN_IDS[1:2], LENGTHS[1:2], [3], **options)
        logits = jaxspec.forward(target, jnp.concatenate([TOKEN_IDS[1:2, :37], out.token_ids], axis=1))[0, 36:-1]
        return jnp.exp(jax.nn.log_softmax(logits / 0.6)[jnp.arange(8), out.token_ids[0]] - out.logprobs[0])

    gradient, values = jax.jit(nnx.grad(lambda one: ((value := ratios(one)).sum(), value), has_aux=True))(models.target)
    np.testing.assert_allclose(values, 1, atol=1e-4)
    assert all(one.any() for one in jax.tree.leaves(gradient))  # It would be 0 if the rollout had a gradient too.


def test_traced_seeds_give_the_engines_keys():
    seeds = [0, 1, 2**32 - 1, 2**32, 2**64 - 1, *np.random.default_rng(0).integers(0, 2**63, 50).tolist()]
    words = np.array([[seed % 2**32, seed >> 32] for seed in seeds], np.uint32)
    np.testing.assert_array_equal(jax.jit(noise.first_sample_keys)(words), [noise.request_key(one, 0) for one in seeds])


def test_64_bit_mode_keeps_whole_seeds(models, plain):
    seeds = SEEDS * 2**31
    with jax.enable_x64():
        out = callers_program(models, TOKEN_IDS, LENGTHS, seeds)
    assert_equals_engine(out, plain, seeds, **OPTIONS)


@pytest.mark.parametrize("name", cases(["model", "mtp", "dflash"], ["model"]))
def test_tensor_parallel_on_four_devices(pair, name):
    count = 4 if name == "model" else 2
    models = jaxspec.load(pair(name).target, pair(name).draft, tensor_parallel=count)
    engine = pair(name).engine(None, chunk_tokens=16)
    assert_equals_engine(callers_program(models, TOKEN_IDS, LENGTHS, SEEDS), engine, **OPTIONS)


@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
@pytest.mark.parametrize("setup", cases(["set", "not set", "tensor parallel"], ["set"]))
def test_on_the_callers_mesh_of_four_devices(target, draft, plain, axis_type, setup):
    """Five rows do not divide between the devices, and the weights are sharded as a trainer would shard them."""
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (jax.sharding.AxisType[axis_type],) * 2)
    if setup == "tensor parallel":
        models = jaxspec.load(target, draft, tensor_parallel=4)
    else:
        models = jax.device_put(jaxspec.load(target, draft, kernels="xla"), jax.NamedSharding(mesh, jax.P("fsdp")))
    with jax.set_mesh(None if setup == "not set" else mesh):
        out = callers_program(models, TOKEN_IDS, LENGTHS, SEEDS)
        assert_equals_engine(out, plain, **OPTIONS)  # An engine works inside the mesh too.


def test_in_the_callers_shard_map(models, plain):
    mesh, rows = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), rows, rows, rows), out_specs=rows, check_vma=False)
    def run(*arguments):
        return callers_program(*arguments)._replace(steps=None)

    replicated = jax.device_put(models, jax.NamedSharding(mesh, jax.P()))
    out = jax.jit(run)(replicated, TOKEN_IDS[:4], LENGTHS[:4], SEEDS[:4])
    assert_equals_engine(out, plain, SEEDS[:4], PROMPTS[:4], **OPTIONS)


def test_a_users_drafter_observes_one_prompt_at_a_time(models, plain):
    class Repeat(jaxspec.Drafter):
        def propose(self, state, context, depth):
            newest = context.rows.read(context.rows.length - 1, 1)
            return jaxspec.Proposal(jnp.tile(newest, depth), jnp.full_like(context.rows.length, depth)), state

        def observe(self, state, context, verified):
            assert verified.proposed or len(verified.tokens) == 1
            return state

    assert_equals_engine(callers_program(models.replace(drafter=Repeat()), TOKEN_IDS, LENGTHS, SEEDS), plain, **OPTIONS)


def test_rows_end_at_the_context_limit(models, plain):
    prompts = [tiny.prompt(127), tiny.prompt(120, seed=1)]
    token_ids = [[*prompt, *[0] * (140 - len(prompt))] for prompt in prompts]
    out = jaxspec.rollout(models, token_ids, [127, 120], [1, 2], max_tokens=16)
    assert out.lengths.tolist() == [1, 8]
    assert_equals_engine(out, plain, [1, 2], prompts, max_tokens=16)


def test_a_row_with_bad_traced_values_fails_alone(models):
    good = callers_program(models, TOKEN_IDS, LENGTHS, SEEDS)
    token_ids = TOKEN_IDS.copy()
    token_ids[2, 5] = tiny.VOCAB
    out = callers_program(models, token_ids, np.array([0, 41, *LENGTHS[2:]]), SEEDS)
    assert out.failed.tolist() == [True] * 3 + [False] * 2
    assert not out.lengths[:3].any()
    np.testing.assert_array_equal(out.token_ids[3:], good.token_ids[3:])


def test_weights_that_have_diverged_fail_every_row(models):
    diverged = models.replace(target=jax.tree.map(lambda weight: weight * np.nan, models.target))
    out = callers_program(diverged, TOKEN_IDS, LENGTHS, SEEDS)
    assert out.failed.all()
    assert not out.lengths.any()


def test_new_weights_and_option_values_compile_nothing(models, compilations):
    def run(models, **options):
        return jaxspec.rollout(models, TOKEN_IDS, LENGTHS, SEEDS, max_tokens=20, depth=3, **options)

    halved = models.replace(target=jax.tree.map(lambda weight: weight / 2, models.target))
    before = run(models)
    compilations.clear()
    after = run(halved, temperature=0.3, top_p=0.5, stop_token_ids=[3])
    assert not compilations
    assert not np.array_equal(before.token_ids, after.token_ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": LENGTHS[:2]}, "lengths has 2 entries, but token_ids has 5 rows"),
        ({"lengths": LENGTHS * 0}, r"lengths\[0\] is 0, but must be from 1 to 40"),
        ({"lengths": LENGTHS + 1}, r"token_ids\[0, 1\] is -1"),
        ({"seeds": 3}, r"seeds must be an array \[batch\] of integers"),
        ({"seeds": jax.random.split(jax.random.key(0), 5)}, "of integers, not key"),
        ({"max_tokens": 0}, "max_tokens must be an integer from 1 to 128"),
        ({"temperature": np.array([1, 1, -1, 1, 1])}, "temperature must be a number from 0"),
        ({"temperature": [1, 1]}, r"a number or an array \[5\]"),
        ({"depth": 65}, "depth must be"),
        ({"logprobs_mode": "processed"}, "logprobs_mode must be one of"),
        ({"stop": "."}, "does not take stop.*stop_token_ids"),
        ({"n": 4}, "does not take n. Repeat the row"),
        ({"seed": 0}, "does not take seed"),
        ({"logprobs": 0}, "does not take logprobs"),
        ({"topk": 3}, "Did you mean 'top_k'"),
        ({"stop_token_ids": [999]}, "Each id in stop_token_ids"),
        ({"models": "a name"}, r"takes the result of jaxspec\.load, not a str"),
    ],
)
def test_bad_arguments_are_refused_before_anything_compiles(models, compilations, changes, message):
    arguments = {"models": models, "token_ids": TOKEN_IDS, "lengths": LENGTHS, "seeds": SEEDS, "max_tokens": 4}
    with pytest.raises(jaxspec.JaxspecError, match=message):
        jaxspec.rollout(**arguments | changes)
    assert not compilations


def test_a_traced_option_is_refused_by_name(models):
    with pytest.raises(jaxspec.JaxspecError, match="top_p must be a Python value"):
        jax.jit(lambda top_p: jaxspec.rollout(models, TOKEN_IDS, LENGTHS, SEEDS, max_tokens=4, top_p=top_p))(0.5)
