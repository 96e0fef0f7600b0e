"""Tests the published low-bit formats, on checkpoints that `tests/fixtures/make_quantised.py` wrote and ran."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import jaxspec
from jaxspec import convert_checkpoint
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from tests.conftest import cases
from tests.oracles import qwen
from tests.support import tiny, weights
from tests.support.checkpoints import assert_same_engine

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantised"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))
TOKENS = EXPECTED.pop("tokens").tolist()
# These are the bits of the attention's matrices, of the MLP's first and of its second.
BITS = dict.fromkeys(EXPECTED, (4, 4, 4)) | {name: (16, 16, 16) for name in EXPECTED if "fp" in name}
BITS |= {"gptq-v2-dynamic": (4, 4, 8), "compressed-mixed": (8, 4, 4), "compressed-int8": (8, 8, 8)}
SMALL = {"chunk_tokens": 16, "max_batch": 1}
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def assert_matches_oracle(folder, name, **options):
    dtype = "bfloat16" if name == "compressed-nvfp4" else "float32"  # That package always unpacks FP4 to bfloat16.
    engine = jaxspec.Engine(folder, None, dtype=dtype, **SMALL | options)
    out = engine.generate(TOKENS, max_tokens=1, prompt_logprobs=10)
    for top, row in zip(out.prompt_logprobs[1:], log_softmax(EXPECTED[name], axis=1)[:-1], strict=True):
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-3)


def matrices(folder):
    tensors = open_model(Source(folder, None, "model")).tensors
    return {name: header.read().tobytes() for name, header in tensors.headers.items()}


def edit_settings(folder, **fields):
    settings = tiny.read_json(folder / "config.json")["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | fields)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_published_format_matches_the_package_that_wrote_it(name):
    assert_matches_oracle(FIXTURES / name, name)


@pytest.mark.parametrize("name", EXPECTED)
def test_integers_stay_small_and_a_converted_folder_keeps_them(name, tmp_path):
    bits = weights.bits_by_path(jaxspec.Engine(FIXTURES / name).loaded.target)
    assert tuple(bits[f"layers.0.{one}_proj.weight"] for one in ("mixer.qkv", "mlp.gate_up", "mlp.down")) == BITS[name]
    convert_checkpoint(FIXTURES / name, tmp_path / "out")
    assert_same_engine(FIXTURES / name, tmp_path / "out")


BACKENDS = {"xla": {"kernels": "xla"}, "pallas": {"kernels": "pallas-interpret"}, "sharded": {"tensor_parallel": 2}}
OTHER_ROUTES = [f"{name}, {backend}" for name in ("gptq", "compressed-mixed") for backend in BACKENDS]
OTHER_ROUTES += ["gptq-activation-order, xla"]


@pytest.mark.parametrize("case", cases(OTHER_ROUTES, ["gptq, sharded"]))
def test_integers_give_the_same_results_on_other_kernels_and_devices(case):
    name, backend = case.split(", ")
    assert_matches_oracle(FIXTURES / name, name, **BACKENDS[backend])


def test_activation_order_is_not_sharded(assert_refused):
    assert_refused(FIXTURES / "gptq-activation-order", "desc_act.*tensor_parallel=1", tensor_parallel=2)


def test_a_fused_projection_with_a_float_part_is_widened(tmp_path):
    folder = tiny.clone(FIXTURES / "awq", tmp_path)
    widened = open_model(Source(folder, None, "model")).tensors.headers[f"{Q}.weight"].read()

    def unquantise(tensors):
        for part in ("qweight", "scales", "qzeros"):
            del tensors[f"{Q}.{part}"]
        tensors[f"{Q}.weight"] = torch.from_numpy(widened).contiguous()

    tiny.edit_tensors(folder, unquantise)
    assert_matches_oracle(folder, "awq")


def test_a_fused_projection_whose_parts_differ_in_order_is_widened(tmp_path):
    folder = tiny.clone(FIXTURES / "gptq-activation-order", tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({f"{Q}.g_idx": tensors[f"{Q}.g_idx"].flip(0)}))
    bits = weights.bits_by_path(jaxspec.Engine(folder).loaded.target)
    assert (bits["layers.0.mixer.qkv_proj.weight"], bits["layers.0.mixer.o_proj.weight"]) == (16, 4)


def test_experts_stay_small_and_match_their_widened_copy(tmp_path):
    folder = qwen.save_qwen3_moe(tmp_path / "moe")
    plain, packed = tiny.clone(folder, tmp_path), {}

    def round_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            scales = (tensors[name].abs().amax(1, keepdim=True) / 127).bfloat16().float()
            packed[name], packed[f"{name}_scale"] = (tensors[name] / scales).round().clamp(-127, 127).char(), scales
            tensors[name] = packed[name] * scales

    tiny.edit_tensors(plain, round_experts)
    tiny.edit_tensors(folder, lambda tensors: tensors.update(packed))
    settings = tiny.read_json(FIXTURES / "compressed-int8/config.json")["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    engine, prompt = jaxspec.Engine(folder, None, **SMALL), tiny.prompt(9)
    assert {bits for path, bits in weights.bits_by_path(engine.loaded.target).items() if ".experts." in path} == {8}
    tiny.assert_matches_reference(plain, prompt, engine.generate(prompt, max_tokens=4, logprobs=3))


@pytest.mark.parametrize(
    ("word", "symmetric", "zeros"),
    [(0x77777777, True, [8, 8]), (0x88888888, True, [8, 8]), (0x88888888, False, [9, 9]), (0x7777776F, False, [0, 8])],
)
def test_the_zero_points_of_gptqs_first_format(tmp_path, word, symmetric, zeros):
    folder = tiny.clone(FIXTURES / "gptq", tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors[f"{Q}.qzeros"].fill_(int(np.uint32(word).view(np.int32))))
    edit_settings(folder, sym=symmetric)
    read = open_model(Source(folder, None, "model")).tensors.headers[f"{Q}.weight"].quantised.read()
    assert read.zeros[:2, 0].tolist() == zeros


def test_fp8_with_one_scale_for_each_matrix_reads_alike_under_each_method(tmp_path):
    folder = tiny.clone(FIXTURES / "modelopt-fp8", tmp_path)
    expected = matrices(folder)
    (folder / "hf_quant_config.json").unlink()
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {Q: {"quant_algo": "FP8"}}}
    for settings in ({"quant_method": "fp8", "weight_block_size": None}, {"quant_method": "modelopt", **mixed}):
        tiny.edit_json(folder / "config.json", quantization_config=settings)
        assert matrices(folder) == expected


def settings(**fields):
    return lambda folder: edit_settings(folder, **fields)


def compressed_weights(**fields):
    return settings(config_groups={"a": {"weights": {"num_bits": 4, "strategy": "group"} | fields}})


def tensor(name, change):
    return lambda folder: tiny.edit_tensors(folder, lambda t: t.update({name: change(t.get(name)).contiguous()}))


def without(name):
    return lambda folder: tiny.edit_tensors(folder, lambda tensors: tensors.pop(name))


REFUSED = {
    "version is 'gemv'": ("awq", settings(version="gemv")),
    "zero_point is False": ("awq", settings(zero_point=False)),
    "group_size is 'big'": ("awq", settings(group_size="big")),
    r"scales is F16 \[\d+, \d+\], but blocks of": ("awq", settings(group_size=32)),
    f"lacks {Q}.qzeros": ("awq", without(f"{Q}.qzeros")),
    f"{Q}.qweight is F32": ("awq", tensor(f"{Q}.qweight", torch.Tensor.float)),
    f"stores {Q} twice": ("awq", tensor(f"{Q}.weight", lambda _: torch.zeros(32, 64))),
    "bits is 3": ("gptq", settings(bits=3)),
    "bits is 2": ("gptq", settings(dynamic={"+:.*": {"bits": 2}})),
    "checkpoint_format is 'marlin'": ("gptq", settings(checkpoint_format="marlin")),
    "g_idx .* does not put 64 inputs in each group": ("gptq", tensor(f"{DOWN}.g_idx", torch.zeros_like)),
    "sets transform_config": ("compressed-int4", settings(transform_config={"config_groups": {}})),
    "sets sparsity_config": ("compressed-int4", settings(sparsity_config={"format": "sparse-24-bitmask"})),
    "format is 'mxfp4-pack-quantized'": ("compressed-int4", settings(format="mxfp4-pack-quantized")),
    "num_bits is 6": ("compressed-int4", compressed_weights(num_bits=6)),
    "strategy is 'token'": ("compressed-int4", compressed_weights(strategy="token")),
    f"lacks {Q}.weight_zero_point": ("compressed-int4-asymmetric", without(f"{Q}.weight_zero_point")),
    f"lacks {Q}.weight_scale": ("compressed-fp8-channel", without(f"{Q}.weight_scale")),
    f"holds {Q}.pre_quant_scale": ("modelopt-nvfp4", tensor(f"{Q}.pre_quant_scale", lambda _: torch.ones(64))),
    "hf_quant_config.json says. Its quant_algo is 'W4A16_AWQ'": (
        "modelopt-fp8",
        lambda folder: tiny.edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "W4A16_AWQ"}),
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unsupported_variant_or_a_damaged_matrix_is_refused_by_name(tmp_path, assert_refused, message):
    name, damage = REFUSED[message]
    damage(folder := tiny.clone(FIXTURES / name, tmp_path))
    assert_refused(folder, message)


@pytest.mark.exhaustive
def test_a_checkpoint_of_integers_passes_verify_and_takes_a_trained_head(tmp_path):
    assert convert_checkpoint(FIXTURES / "gptq-activation-order", tmp_path / "out", verify=True).verified < 1e-4
    jaxspec.train_head(FIXTURES / "awq", tmp_path / "head", [TOKENS * 4] * 8, steps=2)
    engines = (jaxspec.Engine(FIXTURES / "awq", draft, **SMALL, depth=2) for draft in (tmp_path / "head", None))
    tiny.assert_same(*(engine.generate(TOKENS, max_tokens=12) for engine in engines))
