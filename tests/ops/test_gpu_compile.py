"""Compiles the Pallas kernels, and the whole step at real models' sizes, for real GPUs. Nothing is executed."""

import functools
import math
import re
import sys

import jax
import jax.numpy as jnp
import pytest

from benchmarks import shapes
from benchmarks.gpu import audit
from benchmarks.gpu.compiler import abstract, abstract_devices, build
from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.decoding import programs, step
from jaxspec.distributed.sharding import AXIS, UNSHARDED, Shards
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.ngram import NGram
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import Compute
from jaxspec.models.base import Audio
from jaxspec.numerics.quantization import Int8
from jaxspec.ops.kernels import pallas_kernels
from jaxspec.pallas_kernels.triton import local_argmax
from jaxspec.sampling_params import SamplerMode
from tests.conftest import cases
from tests.support.collectives import exchanged_sizes

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.optimised_code,
    pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin exists only for Linux"),
    pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning"),
]
KERNELS = pallas_kernels(interpret=False, backends=("triton",))  # The Mosaic GPU kernels have their own test files.
FUSED, TOP_K, FULL = SamplerMode
CARDS = ["NVIDIA A100", "NVIDIA H100"]


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dim", cases([64, 96, 128, 256, 512], [96]))
@pytest.mark.parametrize(
    ("width", "options"),
    [(5, {}), (16, {"causal": False, "window": 1024}), (512, {})],
    ids=["verify", "block", "prompt"],
)
def test_attention_compiles_without_spills(tmp_path, card, dtype, dim, width, options):
    per_row = array("int32", 2)
    args = (
        array(dtype, 2, width, 16, dim),
        array(dtype, 999, 2, 4, PAGE_SIZE, dim),
        array("int32", 2, 512),
        per_row,
        per_row,
    )
    attend = jax.jit(functools.partial(KERNELS.paged_attention, scale=0.1, **options))
    assert set(build(card, attend, args, tmp_path).spilled_bytes.values()) == {0}


def attention_spills(dump, card, queries, pages, sinks=None, **options):
    """Returns the bytes that each Triton kernel spills. XLA has no entry, so a call that Triton declines gives none."""
    per_row = array("int32", len(queries))
    args = sinks, queries, pages, array("int32", len(queries), 40960 // PAGE_SIZE), per_row, per_row
    attend = jax.jit(lambda sinks, *arrays: KERNELS.paged_attention(*arrays, scale=0.1, sinks=sinks, **options))
    return set(build(card, attend, args, dump).spilled_bytes.values())


@pytest.mark.parametrize("card", cases(CARDS, ["NVIDIA A100"]))
@pytest.mark.parametrize("window", cases([128, None], [128]))
@pytest.mark.parametrize("width", cases([5, 512], [5]), ids=["verify", "prompt"])
def test_the_attention_of_gpt_oss_compiles_without_spills(tmp_path, card, window, width):
    queries, pages = array("bfloat16", 2, width, 64, 64), array("bfloat16", 999, 2, 8, PAGE_SIZE, 64)
    assert attention_spills(tmp_path, card, queries, pages, array("float32", 64), window=window) == {0}


LATENTS = [(heads, 576, 512, "bfloat16") for heads in (20, 8, 16, 64, 128)]
LATENTS += [(20, 576, 512, "float32"), (3, 30, 22, "float32")]


@pytest.mark.parametrize("card", cases(CARDS, ["NVIDIA A100"]))
@pytest.mark.parametrize("latent", cases(LATENTS, LATENTS[:1]), ids=str)
@pytest.mark.parametrize("width", [5, 512], ids=["verify", "prompt"])
def test_latent_attention_compiles_without_spills(tmp_path, card, latent, width):
    heads, dim, value_dim, dtype = latent
    queries, pages = array(dtype, 2, width, heads, dim), array(dtype, 999, 1, 1, PAGE_SIZE, dim)
    assert attention_spills(tmp_path, card, queries, pages, value_dim=value_dim) == {0}


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", cases(["bfloat16", "float16", "float32"], ["bfloat16", "float32"]))
@pytest.mark.parametrize(("rows", "hidden", "reduced"), [(1, 576, False), (5, 4096, True), (160, 4096, False)])
def test_local_argmax_compiles_without_spills_or_logits(tmp_path, card, dtype, rows, hidden, reduced):
    outputs = 32000 if reduced else 151936

    def choose(*args):
        return KERNELS.local_argmax(*args[:4], vocab_size=151669, soft_cap=30.0 if reduced else None, token_ids=args[4])

    args = array(dtype, rows, hidden), array(dtype, outputs, hidden), array("float32", rows), array("uint32", rows, 2)
    built = build(card, jax.jit(choose), (*args, array("int32", outputs) if reduced else None), tmp_path)
    assert list(built.spilled_bytes.values()) == [0]
    assert built.compiled.memory_analysis().temp_size_in_bytes < 4 * rows * outputs


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("rows", "stack"), [(32, (256, 1024, 2048)), (4096, (128, 2816, 704)), (4096, (8, 1000, 200))])
def test_expert_matmul_compiles_without_spills(tmp_path, card, dtype, rows, stack):
    multiply = jax.jit(functools.partial(KERNELS.expert_matmul, outputs=stack[1]))
    args = array(dtype, rows, stack[2]), array(dtype, *stack), array("int32", rows)
    assert list(build(card, multiply, args, tmp_path).spilled_bytes.values()) == [0]


@pytest.mark.parametrize("card", CARDS)
def test_int8_weights_compile_without_spills(tmp_path, card):
    def both(x, lm_head, temperatures, keys, stack, experts):
        chosen = KERNELS.local_argmax(x, lm_head, temperatures, keys, vocab_size=32000)
        return chosen, KERNELS.expert_matmul(x, stack, experts, 512)

    lm_head, stack = (Int8(array("int8", *shape, 2048), array("float32", *shape)) for shape in [(32000,), (8, 512)])
    args = array("bfloat16", 5, 2048), lm_head, array("float32", 5), array("uint32", 5, 2), stack, array("int32", 5)
    assert list(build(card, jax.jit(both), args, tmp_path).spilled_bytes.values()) == [0, 0]


@pytest.mark.exhaustive
def test_oversized_tiles_show_up_as_spills(tmp_path, monkeypatch):
    monkeypatch.setattr(local_argmax, "choose_tiling", lambda *args: local_argmax.Tiling(128, 256, 16))
    args = array("bfloat16", 256, 64), array("bfloat16", 512, 64), array("float32", 256), array("uint32", 256, 2)
    choose = jax.jit(functools.partial(KERNELS.local_argmax, vocab_size=512))
    (spilled,) = build("NVIDIA H100", choose, args, tmp_path).spilled_bytes.values()
    assert spilled > 0


def cut(fields, **changes):
    """Returns a config with other layers, and all its widths unchanged."""
    return fields | ({"text_config": fields["text_config"] | changes} if "text_config" in fields else changes)


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


# Further layers would repeat the same code, so each model keeps one layer of each kind.
GEMMA_PAIR, HYBRID_PAIR = (shapes.SLIDING, shapes.FULL), ("linear_attention", shapes.FULL)
DFLASH2_SETTINGS = shapes.DRAFTS["Qwen3.5-27B DFlash 2"]["dflash_config"]
FEWEST_LAYERS = {
    "Qwen3-0.6B": {"num_hidden_layers": 1},
    "Qwen3-8B": {"num_hidden_layers": 2},  # DFlash cannot tap the output of the last layer.
    "Qwen3-8B DFlash": {"num_hidden_layers": 1, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0] * 5}},
    "Qwen3-8B DSpark": {"num_hidden_layers": 1, "target_layer_ids": [0] * 5},
    "Qwen3.5-27B DFlash 2": layers(shapes.SLIDING)
    | {"dflash_config": DFLASH2_SETTINGS | {"target_layer_ids": [0] * 5}},
    "Qwen3-8B EAGLE-3": {"eagle_aux_hidden_state_layer_ids": [0] * 3},
    "Gemma 4 E2B": layers(*GEMMA_PAIR * 2) | {"num_kv_shared_layers": 2},
    "Gemma 4 E2B assistant": layers(*GEMMA_PAIR),
    "Gemma 4 26B-A4B": layers(*GEMMA_PAIR),
    "Qwen3.5-27B": layers(*HYBRID_PAIR),
    "Qwen3.5-35B-A3B": layers(*HYBRID_PAIR),
    "Nemotron 3.5 30B-A3B": {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
}
SHALLOW = {name: cut((shapes.TARGETS | shapes.DRAFTS)[name], **changes) for name, changes in FEWEST_LAYERS.items()}


def abstract_models(target, draft, shards=UNSHARDED, configs=SHALLOW):
    compute = Compute(pallas_kernels(interpret=False), jnp.dtype("bfloat16"), shards)
    if draft == "ngram":
        return step.Models(abstract(shapes.plans(configs[target], None, compute)[0]), NGram())
    if draft in configs:
        model, smaller = (abstract(shapes.plans(configs[name], None, compute)[0]) for name in (target, draft))
        return step.Models(model, DraftModel(smaller))
    return step.Models(*map(abstract, shapes.plans(configs[target], configs.get(f"{target} {draft}", draft), compute)))


def total_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def pending_bytes(target, cache, rows, width):
    """Returns the bytes that recurrent layers hold between the forward pass and `commit`."""
    per_row = array("int32", rows)
    view = AttentionMetadata(per_row, array("int32", rows, 8), per_row, per_row)
    pending = jax.eval_shape(lambda model, *args: model(*args)[2], target, array("int32", rows, width), cache, view)
    return total_bytes(pending)


STEPS = [
    ("Qwen3-8B", "Qwen3-0.6B", 4),
    ("Qwen3-8B", "DFlash", 15),
    ("Qwen3-8B", "EAGLE-3", 3),
    ("Gemma 4 E2B", "assistant", 3),
    ("Gemma 4 26B-A4B", "ngram", 3),
    ("Qwen3.5-27B", "mtp", 3),
    ("Qwen3.5-35B-A3B", "mtp", 3),
    ("Nemotron 3.5 30B-A3B", "mtp", 3),
    ("Qwen3-8B", "DSpark", 7),
    ("Qwen3.5-27B", "DFlash 2", 7),
]
PROGRAMS = ["decode", "decode with full logits", "prefill"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "draft", "depth", "program"),
    [(*one, name) for one in STEPS for name in PROGRAMS] + [(*STEPS[index], "packed prefill") for index in (2, 5)],
)
def test_the_whole_step_compiles_for_an_h100_and_updates_its_cache_in_place(tmp_path, target, draft, depth, program):
    models, cache_config = (
        abstract_models(target, draft),
        CacheConfig(pages=8192, slots=8, max_context=40960, longest_write=512),
    )
    rows, width, mode = 1, 512, FUSED
    if program == "packed prefill":
        rows, width = (8, 64) if models.target.recurrent else (32, 16)
    if "full logits" in program:
        # Each draft repeats the sampler, which is slow to compile and the same for every model. Tests below cover FULL.
        rows, mode, depth = 8 if draft in shapes.TARGETS else 2, TOP_K, 1
    structure, weights = programs.flatten(models)
    state = jax.eval_shape(lambda: step.init_state(models, cache_config))
    args = [
        weights,
        programs.FlatState.of(state),
        step.Batch(array("int32", rows), array("int32", rows, cache_config.table_width)),
    ]
    if "prefill" in program:
        jitted = programs.jitted(step.prefill, structure, None, bucket=step.Bucket(width))
        audio = Audio(array("float32", 1, 513, 2688), array("bool", 1, 513)) if "Nemotron" in target else None
        args += [array("int32", rows), audio]
    else:
        jitted = programs.jitted(step.decode, structure, None, bucket=step.Bucket(depth + 1, mode, 32))
    compiled, spilled_bytes, _ = build("NVIDIA H100", jitted, args, tmp_path)

    # The assistant's clustered LM head uses the expert matmul too.
    has_experts = "-A" in target or (draft == "assistant" and program != "prefill")
    assert set(spilled_bytes.values()) == {0}
    assert any("paged_attention" in name for name in spilled_bytes)
    assert any("local_argmax" in name for name in spilled_bytes) == (mode == FUSED)
    assert any("expert_matmul" in name for name in spilled_bytes) == has_experts
    caches, memory = jax.tree.leaves((state.cache, state.draft)), compiled.memory_analysis()
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in caches]
    assert memory.alias_size_in_bytes >= sum(sizes)
    pending = pending_bytes(models.target, state.cache, rows, width if "prefill" in program else depth + 1)
    assert memory.temp_size_in_bytes < max(sizes) / 2 + 1.5 * pending
    for pages in {leaf.shape for leaf in caches if leaf.ndim == 5}:
        cache_shapes = f"{','.join(map(str, pages))}|{math.prod(pages[:-1])},{pages[-1]}"
        assert not re.search(rf"bf16\[({cache_shapes})\]\S* (copy|transpose)\(", compiled.as_text())


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.exhaustive
def test_qwen3_5_27b_with_its_mtp_head_compiles_for_four_h100s(tmp_path, program):
    mesh = jax.sharding.Mesh(abstract_devices("NVIDIA H100", 4), (AXIS,))

    def global_array(shard, spec):
        shape = (4 * shard.shape[0], *shard.shape[1:]) if spec else shard.shape
        return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=jax.NamedSharding(mesh, spec))

    models, cache_config = (
        abstract_models("Qwen3.5-27B", "mtp", Shards(4)),
        CacheConfig(8192, 8, 40960, longest_write=512),
    )
    structure, weights = programs.flatten(models)
    state = jax.eval_shape(lambda: step.init_state(models, cache_config))
    flat = programs.FlatState.of(state)
    args = [
        [*map(global_array, weights, structure.specs)],
        jax.tree.map(lambda part: global_array(part, jax.P(AXIS)), flat),
    ]
    args += [step.Batch(array("int32", 1), array("int32", 1, cache_config.table_width))]
    bucket = step.Bucket(512 if program == "prefill" else 2, FULL if "full logits" in program else FUSED, 32)
    jitted = programs.jitted(step.prefill if program == "prefill" else step.decode, structure, mesh, bucket=bucket)
    args += [array("int32", 1)] * (program == "prefill")
    compiled, spilled_bytes, _ = build("NVIDIA H100", jitted, args, tmp_path, mesh)

    assert set(spilled_bytes.values()) == {0}
    assert any("paged_attention" in name for name in spilled_bytes)
    assert any("local_argmax" in name for name in spilled_bytes) == (bucket.mode == FUSED)
    assert max(exchanged_sizes(compiled)) == bucket.width * 5120  # The largest collective carries the residual stream.
    memory, state_bytes = compiled.memory_analysis(), total_bytes(state)
    assert memory.alias_size_in_bytes >= state_bytes
    assert memory.argument_size_in_bytes - state_bytes == pytest.approx(total_bytes(weights), rel=0.01)


def test_each_of_four_gpus_holds_a_quarter_of_the_55_gb_of_qwen3_5_27b():
    assert 13e9 < total_bytes(abstract_models("Qwen3.5-27B", "mtp", Shards(4), shapes.TARGETS)) < 14e9


ONE_LAYER = cut(shapes.TARGETS["Qwen3-8B"], num_hidden_layers=1)
ONE_GRAPH = {"command_buffers": 1, "outside_them": 0, "loops": 0, "sorts": 0}


@pytest.mark.parametrize("drafter", [None, "EAGLE-3"])
@pytest.mark.parametrize("options", ["greedy", "top-k 20 and top-p 0.95"])
def test_the_step_is_one_cuda_graph_without_a_sort_or_a_conditional(drafter, options):
    figures = audit.audit(audit.abstract_models(ONE_LAYER, drafter), audit.OPTIONS[options])
    assert figures.items() >= (ONE_GRAPH | {"conditionals": 0}).items()
    assert figures["launches"] > 20


@pytest.mark.exhaustive
def test_the_step_with_every_sampling_option_is_one_cuda_graph_too():
    figures = audit.audit(audit.abstract_models(ONE_LAYER, None), audit.OPTIONS["top-p with logprobs"])
    assert figures.items() >= ONE_GRAPH.items()
    assert figures["conditionals"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("make_drafter", [DraftModel, lambda target: NGram()], ids=["a draft model", "n-grams"])
def test_the_step_is_one_cuda_graph_with_a_draft_model_or_ngrams(make_drafter):
    target = audit.abstract_models(ONE_LAYER, None).target
    figures = audit.audit(step.Models(target, make_drafter(target)), audit.OPTIONS["greedy"])
    assert figures.items() >= ONE_GRAPH.items()


def test_the_audit_detects_a_deliberate_sort_and_loop(tmp_path):
    def sample(logits):
        largest, _ = jax.lax.top_k(logits, 64)
        return jax.lax.fori_loop(0, 31, lambda _, x: jnp.sin(x) - x.sum(), largest)

    compiled = build("NVIDIA H100", jax.jit(sample), [array("float32", 1, 151936)], tmp_path).compiled
    figures = audit.structure_of(compiled, tmp_path)
    assert min(figures["sorts"], figures["loops"], figures["outside_them"]) >= 1
