"""Engines on loaded models, new weights for an engine, and sleep."""

import copy
import gc

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file

import jaxspec
from jaxspec.distributed.memory import Memory
from jaxspec.drafters.scripted import Scripted
from tests.conftest import cases
from tests.support import tiny
from tests.support.checkpoints import UP, stored

PROMPT, OPTIONS = tiny.prompt(40), {"max_tokens": 12, "temperature": 1, "seed": 1, "logprobs": 2}


def tensors_of(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}


def tuned(folder, out, keep=()):
    """Returns a copy of a checkpoint in which every float tensor has changed, except those with a prefix in `keep`."""

    def disturb(tensors):
        generator = torch.Generator().manual_seed(0)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not name.startswith(keep):
                tensor *= 1 + 0.2 * torch.rand(tensor.shape, generator=generator)

    tiny.edit_tensors(changed := tiny.clone(folder, out), disturb)
    return changed


@pytest.fixture(scope="module")
def new(target, tmp_path_factory):
    return tuned(target, tmp_path_factory.mktemp("tuned"))


@pytest.fixture
def fresh(target, draft):
    return jaxspec.Engine(target, draft, **tiny.USUAL)


def test_output_equals_a_new_engines_even_for_a_cached_prompt_and_nothing_compiles(fresh, new, draft, compilations):
    before = fresh.generate(PROMPT, **OPTIONS)
    assert fresh.generate(PROMPT, **OPTIONS).stats.reused_tokens == 32
    module = jaxspec.load(new, None, kernels="xla", tensor_parallel=4).target
    compilations.clear()
    fresh.update_weights(module)
    after = fresh.generate(PROMPT, **OPTIONS)
    assert not compilations
    assert after.stats.reused_tokens == 0
    assert after.token_ids != before.token_ids
    tiny.assert_same(after, jaxspec.Engine(new, draft, **tiny.USUAL).generate(PROMPT, **OPTIONS))


SETUPS = {
    "a 4-bit copy": ("self", {}),
    "a copy of the LM head": ("mtp", {"dtype": "bfloat16"}),
    "dflash with a copy of the LM head": ("dflash", {"dtype": "bfloat16", "depth": "auto"}),
    "int4": ("model", {"quantize": "int4"}),
    "int8 on two devices": ("mtp, mimo", {"quantize": "int8", "kernels": "xla", "tensor_parallel": 2}),
    "sharded experts": ("mtp, moe", {"tensor_parallel": 2}),
    "nemotron": ("mtp, nemotron", {}),
    "gemma": ("assistant", {}),
    "speech": ("speech", {}),
}


@pytest.mark.parametrize("form", ["tensors", "module"])
@pytest.mark.parametrize("setup", cases(SETUPS, [*SETUPS][:7]))
def test_the_target_and_what_its_drafter_derived_become_a_new_engines(pair, setup, form, tmp_path, compilations):
    """A module has no MTP head or audio encoder, so the engine keeps its own."""
    name, options = SETUPS[setup]
    others = ("mtp.", "model.mtp_layers.", "llm.mtp.", "perception.") if form == "module" else ()
    folder, engine = tuned(pair(name).target, tmp_path, others), pair(name).engine(**options)
    expected = stored(jaxspec.Engine(folder, pair(name).draft, **{"depth": 4} | options))
    assert stored(engine) != expected
    weights = tensors_of(folder) if form == "tensors" else jaxspec.load(folder, None).target
    compilations.clear()
    engine.update_weights(weights)
    assert not compilations
    assert stored(engine) == expected


@pytest.mark.exhaustive
def test_a_speech_models_encoder_is_updated_too(pair, tmp_path):
    folder, engine = tuned(pair("speech").target, tmp_path), pair("speech").engine()
    engine.generate(PROMPT, **OPTIONS)
    engine.update_weights(tensors_of(folder))
    expected = pair("speech")._replace(target=folder).engine().generate(PROMPT, **OPTIONS)
    tiny.assert_same(engine.generate(PROMPT, **OPTIONS), expected)


def test_arrays_of_any_library_and_sharding_are_copied(target, new):
    engine, expected = (jaxspec.Engine(folder, kernels="xla") for folder in (target, new))
    sharding = jax.NamedSharding(mesh := jax.make_mesh((2, 2), ("data", "model")), jax.P("model"))
    # JAX shares the memory of a NumPy array that is aligned as PyTorch aligns its tensors.
    tensors = {name: torch.tensor(array) for name, array in tensors_of(new).items()}
    for weights in (tensors, {name: tensor.numpy() for name, tensor in tensors.items()}):
        engine.update_weights(weights)
        for tensor in tensors.values():
            tensor.neg_()
        assert stored(engine) == stored(expected)
        for tensor in tensors.values():
            tensor.neg_()
    with jax.set_mesh(mesh):
        on_devices = jax.device_put(tensors_of(new), sharding)
        engine.update_weights(on_devices)
    for array in on_devices.values():
        array.delete()
    assert stored(engine) == stored(expected)


def test_weights_get_the_type_that_the_engine_holds(tmp_path):
    built = tiny.model(tie_word_embeddings=True)
    engine = jaxspec.Engine(tiny.save(tiny.model(seed=1, tie_word_embeddings=True).bfloat16(), tmp_path / "old"))
    engine.update_weights(built.state_dict())  # This holds the tied matrix under both names.
    expected = stored(jaxspec.Engine(tiny.save(built, tmp_path / "new"), dtype="bfloat16"))
    assert stored(engine) == expected
    engine.update_weights(built.bfloat16().state_dict())
    assert stored(engine) == expected
    with pytest.raises(jaxspec.JaxspecError, match=r"lm_head\.weight that differs from the embedding"):
        engine.update_weights(built.state_dict() | {"lm_head.weight": built.lm_head.weight.data + 1})


def test_bad_weights_are_refused_by_name_and_the_engine_keeps_all_of_its_own(fresh, new, tmp_path):
    good, before = tensors_of(new), (fresh.generate(PROMPT, **OPTIONS), stored(fresh))
    biases = tiny.model(attention_bias=True).state_dict()
    donated = jax.device_put(good["model.norm.weight"].copy())
    donated.delete()

    def module(name, **changes):
        return jaxspec.load(tiny.save(tiny.model(**changes), tmp_path / name), None).target

    refusals = [
        ({name: array for name, array in good.items() if name != UP}, f"lacks {UP}"),
        (good | {"model.layers.0.mlp.lora_A": good[UP]}, "holds model.layers.0.mlp.lora_A"),
        (good | {UP: good[UP].T}, rf"has {UP} of shape \[48, 72\], not \[72, 48\]"),
        (good | {UP: good[UP].astype(np.int8)}, f"{UP} of The update .* is stored as int8"),
        (good | {UP: torch.tensor(good[UP], requires_grad=True)}, f"The new {UP} cannot be read"),
        (good | {"model.norm.weight": donated}, "The new model.norm.weight cannot be read"),
        (good | {UP: [1.0]}, "up_proj.weight' is a list"),
        (biases, r"holds model\.layers\.0\.self_attn\.o_proj\.bias"),
        ({}, "holds no tensors"),
        (module("deeper", num_hidden_layers=3), r"The target module holds layers\.2\."),
        (module("wider", intermediate_size=80), r"mlp\.\w+\.weight of the target module has shape"),
        (jaxspec.load(new, None, quantize="int8").target, "quantised target cannot be turned back"),
        (nnx.state(fresh.loaded.target), r"pass nnx\.merge"),
        (jaxspec.load(new, "ngram"), r"another drafter .* Pass models\.target"),
        (fresh.loaded.drafter, "not a DraftModel"),
    ]
    for weights, message in refusals:
        with pytest.raises(jaxspec.JaxspecError, match=message):
            fresh.update_weights(weights)
        assert stored(fresh) == before[1]
    tiny.assert_same(out := fresh.generate(PROMPT, **OPTIONS), before[0])
    assert out.stats.reused_tokens == 32


def test_a_converted_folder_rounds_new_weights_as_it_did_its_own(target, new, tmp_path):
    jaxspec.convert_checkpoint(target, tmp_path / "int4", "ngram", quantize="int4")
    engine = jaxspec.Engine(tmp_path / "int4")
    engine.update_weights(tensors_of(new))
    assert stored(engine) == stored(jaxspec.Engine(new, "ngram", quantize="int4"))
    with pytest.raises(jaxspec.JaxspecError, match="load the unquantised model"):
        jaxspec.Engine(tmp_path / "int4", quantize="none").update_weights(tensors_of(new))


def test_an_open_stream_goes_on_with_the_new_weights(fresh, new, draft):
    stream = fresh.stream(PROMPT, **OPTIONS | {"max_tokens": 30})
    first = next(stream).token_ids
    fresh.update_weights(tensors_of(new))
    rest = [token for piece in stream for token in piece.token_ids]
    expected = jaxspec.Engine(new, draft, **tiny.USUAL).generate(PROMPT + first, **OPTIONS | {"max_tokens": 29})
    assert rest == expected.token_ids


def test_a_hundred_updates_leave_no_arrays_behind(target, new):
    engine, tensors = jaxspec.Engine(target, "self", **tiny.USUAL), tensors_of(new)

    def live_after(updates):
        for _ in range(updates):
            engine.update_weights(tensors)
            engine.generate(PROMPT, max_tokens=2)
        gc.collect()
        modules = sum(type(one) is type(engine.loaded.target) for one in gc.get_objects())
        return sum(array.nbytes for array in jax.live_arrays()), modules

    assert live_after(1) == live_after(100)


def test_sleep_frees_the_pool_until_the_next_request(fresh, compilations):
    before, devices = fresh.generate(PROMPT, **OPTIONS), fresh.loaded.devices
    gc.collect()
    pool, reserved = jax.tree.leaves(fresh.core.runner.state), Memory.of(devices).reserved
    compilations.clear()
    fresh.sleep()
    assert all(array.is_deleted() for array in pool)
    assert reserved - Memory.of(devices).reserved == sum(array.nbytes for array in pool)
    tiny.assert_same(after := fresh.generate(PROMPT, **OPTIONS), before)
    assert (after.stats.reused_tokens, Memory.of(devices).reserved, compilations) == (0, reserved, [])


def test_engines_share_loaded_weights_and_an_update_changes_only_one(target, draft, new, fresh):
    models = jaxspec.load(target, draft)
    first, second = (jaxspec.Engine(models, **tiny.USUAL) for _ in range(2))

    def buffers(modules):
        return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(modules)}

    assert buffers(first.core.runner.models) == buffers(second.core.runner.models) == buffers(models)
    first.update_weights(tensors_of(new))
    assert stored(second) == stored(jaxspec.Engine(models, **tiny.USUAL)) == stored(fresh) != stored(first)
    assert (second.tokenizer, second.draft) == (models.tokenizer, str(draft))


def test_an_engine_recovers_from_a_step_that_donates_the_models(target, draft):
    models = jaxspec.load(target, draft, kernels="xla")
    models = jax.tree.map(lambda weight: weight + 0, models)  # JAX never donates an array that shares NumPy's memory.
    engine = jaxspec.Engine(models, **tiny.USUAL)
    models = jax.jit(lambda tree: jax.tree.map(lambda weight: weight * 0.9, tree), donate_argnums=0)(models)
    with pytest.raises(jaxspec.JaxspecError, match=r"donated\. Pass the updated models to update_weights"):
        engine.generate(PROMPT, **OPTIONS)
    with pytest.raises(jaxspec.JaxspecError, match="drafter's arrays have been donated"):
        engine.update_weights(models.target)
    engine.update_weights(models)
    assert stored(engine) == stored(jaxspec.Engine(models, **tiny.USUAL))
    assert len(engine.generate(PROMPT, **OPTIONS).token_ids) == 12


def test_copies_and_replaced_drafters_keep_the_pytrees_structure(fresh):
    models = fresh.loaded
    for other in (copy.deepcopy(models), models.replace(drafter=copy.deepcopy(models.drafter))):
        assert jax.tree.structure(models.replace(target=other.target)) == jax.tree.structure(other)
    first, second = (models.replace(drafter=Scripted([[token] * 4], 1)) for token in (1, 2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert jaxspec.Engine(first).draft is first.drafter


def test_options_that_cannot_apply_are_refused(target, engine):
    models, everywhere = engine().loaded, jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P())
    refusals = [
        (lambda: jaxspec.Engine(models, "ngram"), "pass draft to jaxspec.load"),
        (lambda: jaxspec.Engine(models, dtype="bfloat16"), "pass dtype to jaxspec.load"),
        (lambda: jaxspec.Engine(models, max_context=129), "the model's limit is 128"),
        (lambda: jaxspec.Engine(jax.device_put(models, everywhere)), "on your own mesh"),
        (lambda: jaxspec.load(target, max_batch=2), "Unknown option 'max_batch'"),
        (lambda: models.replace(target=jaxspec.load(target, None, kernels="xla").target), "Load both alike"),
        (lambda: models.replace(drafter="ngram"), "must be a jaxspec.Drafter"),
    ]
    for call, message in refusals:
        with pytest.raises(jaxspec.JaxspecError, match=message):
            call()
