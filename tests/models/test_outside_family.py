"""Tests `register_family` and `jaxspec.nn`, mostly with the Arcee family that the manual writes."""

import functools
import inspect
import operator
import re
from pathlib import Path
from unittest import mock

import jax
import pytest
import torch

import jaxspec
from jaxspec import loader, nn
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.drafters import trained_head
from jaxspec.convert.families.registry import FAMILIES
from jaxspec.convert.files.source import Source
from jaxspec.errors import CheckpointError, OptionError
from jaxspec.layers.weights import SHAPES_ONLY, split_of
from tests.conftest import cases
from tests.oracles import qwen
from tests.support import tiny, weights
from tests.support.checkpoints import assert_same_engine, stored

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
(EXAMPLE,) = [code for code in re.findall(r"^```python\n(.*?)^```", MANUAL, re.S | re.M) if "register_family" in code]
PROMPT, GREEDY = tiny.prompt(14), {"max_tokens": 12, "logprobs": 3}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}


def register_the_example():
    """Runs the example up to the line that loads a model, and returns its `build`. `test_docs.py` runs all of it."""
    exec(compile(EXAMPLE[: EXAMPLE.index("engine = ")], "models.md", "exec"), names := {})
    return names["build_arcee"]


@pytest.fixture(scope="module")
def arcee(tmp_path_factory):
    return tiny.save(tiny.model("arcee", **SIZES), tmp_path_factory.mktemp("arcee"))


@pytest.fixture(autouse=True)
def _restored_families():
    with mock.patch.dict(FAMILIES):
        yield


@pytest.fixture
def build():
    return register_the_example()


def generate(folder, draft=None, **options):
    return jaxspec.Engine(folder, draft, **tiny.USUAL | options).generate(PROMPT, **GREEDY)


def test_the_example_has_under_60_lines_and_imports_only_public_names():
    assert len(EXAMPLE.splitlines()) < 60
    assert re.findall(r"^(?:from|import) jaxspec.*", EXAMPLE, re.M) == ["import jaxspec", "from jaxspec import nn"]


def test_it_matches_transformers_and_a_drafter_changes_nothing(build, arcee, tmp_path):
    tiny.assert_matches_reference(arcee, PROMPT, plain := generate(arcee))
    drafted = generate(arcee, tiny.save(tiny.disturbed(tiny.model("arcee", **SIZES), 0.01), tmp_path))
    tiny.assert_same(drafted, plain)
    assert 0 < sum(drafted.stats.accepted) < sum(drafted.stats.drafted)


def test_its_mlp_is_sharded(build, arcee):
    engine = jaxspec.Engine(arcee, None, **tiny.USUAL, tensor_parallel=2)
    tiny.assert_matches_reference(arcee, PROMPT, engine.generate(PROMPT, **GREEDY))
    mlp = engine.loaded.target.layers[0].mlp
    assert [split_of(linear.weight).axis for linear in (mlp.up_proj, mlp.down_proj)] == [0, 1]


def test_in_int4_it_is_rounded_as_a_built_in_family_is(build, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "FAST_TERMS", 3)  # The oracle does not round activations.
    folder = tiny.save(tiny.model("arcee", hidden_size=64, intermediate_size=128), tmp_path / "source")
    engine = jaxspec.Engine(folder, None, **tiny.USUAL, quantize="int4")
    rounded = weights.int4_copy(folder, tmp_path, engine.loaded.kernels)
    tiny.assert_matches_reference(rounded, PROMPT, engine.generate(PROMPT, **GREEDY))


def test_in_int4_a_drafter_changes_nothing(build, arcee):
    drafted = generate(arcee, arcee, quantize="int4")
    tiny.assert_same(drafted, generate(arcee, quantize="int4"))
    assert sum(drafted.stats.accepted)


def test_it_converts_and_the_result_needs_the_registration(build, arcee, tmp_path):
    report = jaxspec.convert_checkpoint(arcee, tmp_path / "out", verify=True)
    assert report.family == "arcee"
    assert report.verified < 1e-4
    assert_same_engine(arcee, report.out)
    del FAMILIES["arcee"]
    with pytest.raises(CheckpointError, match=r"model_type 'arcee'.*jaxspec\.register_family"):
        jaxspec.Engine(report.out)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_act": "silu"}, "hidden_act 'silu' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE scaling 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        ({"architectures": ["ArceeForTokenClassification"]}, "only ArceeForCausalLM"),
    ],
)
def test_a_config_that_it_does_not_implement_is_refused(build, arcee, tmp_path, assert_refused, fields, message):
    tiny.edit_json((folder := tiny.clone(arcee, tmp_path)) / "config.json", **fields)
    assert_refused(folder, message)


def test_a_size_that_the_devices_cannot_share_is_refused(build, tmp_path, assert_refused):
    folder = tiny.save(tiny.model("arcee", intermediate_size=71), tmp_path)
    assert_refused(folder, "2 devices cannot share 71 units.*tensor_parallel to one of 1", tensor_parallel=2)


def test_registering_again_replaces_the_family(arcee):
    first, second = register_the_example(), register_the_example()
    mlp = open_model(Source(arcee, None, "model")).abstract_model(SHAPES_ONLY).layers[0].mlp
    assert type(mlp) is second.__globals__["SquaredReluMLP"] is not first.__globals__["SquaredReluMLP"]


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma4_text", "nemo_speechlm", "gemma4_assistant", trained_head.MODEL_TYPE]
)
def test_a_built_in_model_type_cannot_be_replaced(build, model_type):
    with pytest.raises(OptionError, match="is built in"):
        jaxspec.register_family(model_type, build, "Mine", config_type="llama")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_type": ""}, "model_type must be a string"),
        ({"model_type": ["arcee"]}, "model_type must be a string"),
        ({"model_type": "mine"}, "no config class for 'mine'. Set config_type"),
        ({"config_type": "lama"}, "no config class for 'lama'"),
        ({"config_type": dict}, "config_type must be a string"),
        ({"build": "build"}, r"takes \(config, compute\)"),
        ({"build": lambda config: None}, r"takes \(config, compute\)"),
        ({"architecture": None}, "architecture must be a string"),
        ({"renames": [("a", "b")]}, "renames must be a dict"),
        ({"renames": {"a": None}}, "renames must hold only strings"),
        ({"renames": {"(": "b"}}, "In renames, .* not a valid regex"),
        ({"renames": {"a": r"\1"}}, "invalid group reference"),
        ({"renames": {"a": r"\g<name>"}}, "unknown group name"),
        ({"ignored": "a"}, "ignored must be a list"),
        ({"ignored": None}, "ignored must be a list"),
        ({"ignored": ["*"]}, "In ignored, .* not a valid regex"),
    ],
)
def test_a_bad_argument_is_refused_and_changes_nothing(build, arguments, message):
    before = dict(FAMILIES)
    with pytest.raises(OptionError, match=message):
        jaxspec.register_family(**{"model_type": "arcee", "build": build, "architecture": "Mine"} | arguments)
    assert before == FAMILIES


MISTAKES = {
    "must return a jaxspec.nn.Decoder, not a NoneType": lambda config, compute: None,
    "must return a jaxspec.nn.Decoder, not a Linear": lambda config, compute: nn.Linear(8, 8, compute),
    "inputs or its outputs, but not both": lambda _, compute: nn.Linear(*[nn.sharded(8, compute)] * 2, compute),
    "size must be an integer": lambda _, compute: nn.sharded(8 / 2, compute),
    "layer_type must be one of": lambda config, _: nn.attention_config(config, "sliding"),
    "scale must be a number above 0": lambda config, _: nn.attention_config(config, scale=0),
    "at least one axis": lambda *_: nn.weight(),
    "Each size of a weight must be an integer": lambda *_: nn.weight((2, 3)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_build_is_reported(arcee, assert_refused, message):
    jaxspec.register_family("arcee", MISTAKES[message], "ArceeForCausalLM")
    assert_refused(arcee, message)


def test_a_model_that_transformers_lacks_loads_from_renamed_and_fused_tensors(build, arcee, tmp_path, assert_refused):
    def rearrange(tensors):
        for name in [name for name in tensors if ".q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
        for name in list(tensors):
            tensors[name.replace("model.", "net.").replace("self_attn", "attn")] = tensors.pop(name)
        tensors["value_head.weight"] = torch.ones(3)

    tiny.edit_tensors(folder := tiny.clone(arcee, tmp_path), rearrange)
    # The stale flag shows that the stored biases are found under their new names.
    tiny.edit_json(folder / "config.json", model_type="mine", architectures=["Mine"], attention_bias=False)
    renames = {r"^model\.": "net.", r"\.self_attn\.": ".attn.", r"\.[qkv]_proj": ".qkv_proj"}
    register = functools.partial(jaxspec.register_family, "mine", build, "Mine", renames=renames, config_type="llama")
    register()
    assert_refused(folder, "holds value_head.weight")
    register(ignored=[r"value_head\..*"])
    assert stored(jaxspec.Engine(folder)) == stored(jaxspec.Engine(arcee))


@pytest.mark.parametrize("names", [["head.weight"], ["head.weight", "wte.weight"]])
def test_a_renamed_tied_matrix_loads_under_the_heads_name_or_both(build, tmp_path, names):
    def rename(tensors):
        matrix = tensors.pop("model.embed_tokens.weight")
        tensors.update({name: matrix.clone() for name in names})

    source = tiny.save(tiny.model("arcee", tie_word_embeddings=True), tmp_path / "source")
    expected = stored(jaxspec.Engine(source))
    tiny.edit_tensors(folder := tiny.clone(source, tmp_path), rename)
    jaxspec.register_family("arcee", build, "ArceeForCausalLM", renames={"model.embed_tokens": "wte", "lm_": ""})
    assert stored(jaxspec.Engine(folder)) == expected


def build_moe(config, compute, is_gated=True):
    hidden, norm = config.hidden_size, functools.partial(nn.RMSNorm, epsilon=config.rms_norm_eps, compute=compute)
    sizes = hidden, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok

    def layer():
        experts = nn.Experts(*sizes, compute, is_gated=is_gated)
        attention = nn.SelfAttention(hidden, nn.attention_config(config, qk_norm=True), norm, compute)
        return nn.Block(
            hidden, norm, attention, nn.SparseMLP(hidden, experts, compute, renormalise=config.norm_topk_prob)
        )

    return nn.Decoder(config, [layer() for _ in range(config.num_hidden_layers)], compute)


@pytest.mark.parametrize("stacked", [False, True])
def test_renamed_experts_load_as_the_built_in_ones_do(tmp_path, stacked):
    folder = tiny.clone(source := qwen.save_qwen3_moe(tmp_path / "source", fused=stacked), tmp_path)
    tiny.edit_tensors(folder, lambda t: t.update({name.replace(".mlp.", ".moe."): t.pop(name) for name in list(t)}))
    tiny.edit_json(folder / "config.json", model_type="mine", architectures=["Mine"])
    jaxspec.register_family("mine", build_moe, "Mine", renames={r"\.mlp\.": ".moe."}, config_type="qwen3_moe")
    assert stored(jaxspec.Engine(folder)) == stored(jaxspec.Engine(source))


def test_ungated_experts_load_with_the_manuals_renames(tmp_path):
    def remove_gates(tensors):
        for name in [name for name in tensors if "gate_proj" in name or "gate_up_proj" in name]:
            if (tensor := tensors.pop(name)).ndim == 3:
                tensors[name.replace("gate_up_proj", "up_proj")] = tensor.chunk(2, dim=1)[1].contiguous()

    loaded, build = [], functools.partial(build_moe, is_gated=False)
    for stacked, renames in [(False, {"gate_proj": "up_proj"}), (True, {"gate_up_proj": "up_proj"})]:
        tiny.edit_tensors(folder := qwen.save_qwen3_moe(tmp_path / str(stacked), fused=stacked), remove_gates)
        tiny.edit_json(folder / "config.json", model_type="mine", architectures=["Mine"])
        jaxspec.register_family("mine", build, "Mine", renames=renames, config_type="qwen3_moe")
        loaded.append(stored(jaxspec.Engine(folder)))
    assert loaded[0] == loaded[1]


class GraniteBlock(nn.Block):
    """Scales each branch by a weight of its own, where transformers' Granite has one number in its config."""

    def __init__(self, *parts):
        super().__init__(*parts)
        self.multiplier = nn.weight(1)

    def __call__(self, x, cache, view):
        mixed, *state = self.mixer(self.input_layernorm(x), cache, view)
        multiplier = self.multiplier[...].astype(x.dtype)
        x += multiplier * mixed
        return x + multiplier * self.mlp(self.post_attention_layernorm(x)), *state


@pytest.mark.parametrize("devices", cases([1, 2], [2]))
def test_a_block_of_ones_own_with_a_declared_weight_matches_transformers(tmp_path, devices):
    def build(config, compute):
        hidden, norm = config.hidden_size, functools.partial(nn.RMSNorm, epsilon=config.rms_norm_eps, compute=compute)
        attention = nn.attention_config(config, scale=config.attention_multiplier)
        mixer, mlp = nn.SelfAttention(hidden, attention, norm, compute), nn.GatedMLP(hidden, 72, compute)
        return nn.Decoder(config, [GraniteBlock(hidden, norm, mixer, mlp)], compute)

    model = tiny.model("granite", num_hidden_layers=1, attention_multiplier=0.1, residual_multiplier=0.5)
    folder = tiny.clone(source := tiny.save(model, tmp_path / "source"), tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.multiplier": torch.tensor([0.5])}))
    jaxspec.register_family("granite", build, "GraniteForCausalLM")
    tiny.assert_matches_reference(source, PROMPT, generate(folder, tensor_parallel=devices))


def test_attention_config_reads_the_window_and_the_rotary_fraction_only_when_asked():
    config = tiny.model("arcee", sliding_window=8).config
    assert (nn.attention_config(config).window, nn.attention_config(config, "sliding_attention").window) == (None, 8)
    config.rope_parameters["partial_rotary_factor"] = 0.5
    assert len(nn.attention_config(config, partial_rotary=True).rotary.frequencies) == 4


# These are the released parameters. One with a default may be added at the end, and none may be removed or renamed.
RELEASED = {
    "register_family": "model_type, build, architecture, *, renames=None, ignored=(), config_type=None",
    "nn.Block": "hidden, norm, mixer, mlp",
    "nn.Decoder": "config, layers, compute, norm=None, cap=None",
    "nn.Experts": "hidden, inner, count, per_token, compute, activation=silu, *, is_gated=True",
    "nn.GatedMLP": "hidden, inner, compute, *, bias=False, activation=silu",
    "nn.Linear": "inputs, outputs, compute, *, bias=False, is_sensitive=False",
    "nn.RMSNorm": "size, epsilon, compute, offset=0",
    "nn.SelfAttention": "hidden, config, norm, compute, inputs=None",
    "nn.SparseMLP": "hidden, experts, compute, *, renormalise, shared_inner=0",
    "nn.attention_config": "config, layer_type='full_attention', *, qkv_bias=False, output_bias=False, qk_norm=False, "
    "scale=None, partial_rotary=False",
    "nn.sharded": "size, compute",
    "nn.weight": "*shape",
}


def test_the_released_names_are_exported():
    assert {"nn", "register_family"} <= set(jaxspec.__all__)
    assert set(nn.__all__) == {"Compute", *(name[3:] for name in RELEASED if name.startswith("nn."))}


@pytest.mark.parametrize("name", RELEASED)
def test_the_released_parameters_remain(name):
    def parameters(function):
        return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]

    public = operator.attrgetter(name)(jaxspec)
    actual = parameters(public.__init__)[1:] if inspect.isclass(public) else parameters(public)
    released = parameters(eval(f"lambda {RELEASED[name]}: None", {"silu": jax.nn.silu}))
    assert actual[: len(released)] == released
    assert all(default is not inspect.Parameter.empty for *_, default in actual[len(released) :])
    assert public.__doc__
