"""Compiles the Mosaic GPU kernels of local argmax and expert matmul for an H100. Nothing is executed."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu.compiler import build
from jaxspec.numerics.groups import Grouped
from jaxspec.numerics.quantization import Int8
from jaxspec.ops import pallas_backends
from jaxspec.ops.kernels import pallas_kernels
from jaxspec.pallas_kernels.mosaic import expert_matmul, local_argmax
from tests.conftest import cases

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.optimised_code,
    pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin exists only for Linux"),
    pytest.mark.skipif("mosaic" not in pallas_backends.installed(), reason="this JAX is too old for these kernels"),
]


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def operands(dtype, rows, *shape):
    """Returns activations, and weights of this dtype and shape."""
    if dtype == "int8":
        return array("bfloat16", rows, shape[-1]), Int8(array(dtype, *shape), array("float32", *shape[:-1]))
    return array(dtype, rows, shape[-1]), array(dtype, *shape)


def build_argmax(folder, dtype, rows, outputs, hidden, is_reduced=False):
    def choose(token_ids, *args):
        options = {"vocab_size": 151669, "soft_cap": 30.0} if is_reduced else {"vocab_size": outputs}
        return local_argmax.local_argmax(*args, token_ids=token_ids if is_reduced else None, **options)

    args = *operands(dtype, rows, outputs, hidden), array("float32", rows), array("uint32", rows, 2)
    return build("NVIDIA H100", jax.jit(choose), (array("int32", outputs), *args), folder)


HEADS = {
    "a step": ("bfloat16", 5, 151936, 4096),
    "a batch": ("bfloat16", 160, 151936, 4096),
    "a trimmed int8 head": ("int8", 32, 32001, 4096, True),
    "the tallest tile": ("bfloat16", 64, 151936, 4096),
    "the tallest tile, reduced": ("int8", 64, 32000, 4096, True),
    "an odd vocabulary": ("float16", 1, 50257, 576),
}
STACKS = {
    "a step": ("bfloat16", 40, 256, 1024, 2048),
    "a prompt chunk in int8": ("int8", 4096, 128, 2816, 704),
    "a prompt chunk": ("bfloat16", 4096, 128, 1408, 2816),
    "ragged sizes": ("float16", 4096, 8, 1001, 200),
}


@pytest.mark.parametrize("name", cases(HEADS, ["a step", "a batch", "a trimmed int8 head"]))
def test_local_argmax_compiles_without_spills_or_logits(tmp_path, name):
    built, (_, rows, outputs, *_) = build_argmax(tmp_path, *HEADS[name]), HEADS[name]
    assert list(built.spilled_bytes.values()) == [0]
    assert built.compiled.memory_analysis().temp_size_in_bytes < 4 * rows * outputs


@pytest.mark.parametrize("name", cases(STACKS, ["a step", "a prompt chunk in int8"]))
def test_expert_matmul_compiles_without_spills(tmp_path, name):
    dtype, rows, *stack = STACKS[name]
    multiply = jax.jit(functools.partial(expert_matmul.expert_matmul, outputs=stack[1]))
    built = build("NVIDIA H100", multiply, (*operands(dtype, rows, *stack), array("int32", rows)), tmp_path)
    assert list(built.spilled_bytes.values()) == [0]


INT4 = {"a step": ("bfloat16", 5, 64, 4096, 12288), "a batch": ("float16", 160, 128, 24576, 4096)}
INT4["attention's projection"] = ("bfloat16", 5, 32, 6144, 4096)
INT4["experts"] = ("bfloat16", 4096, 64, 128, 1536, 2048)


@pytest.mark.parametrize("name", cases(INT4, ["a step"]))
def test_a_4_bit_product_compiles_without_spills_or_a_widened_copy(tmp_path, name):
    (dtype, rows, group, *shape), kernels = INT4[name], pallas_kernels(interpret=False)
    codes, scales, zeros = (
        array(kind, *shape[:-1], shape[-1] // each)
        for kind, each in [("uint8", 2), ("float32", group), ("uint8", group)]
    )
    operation, experts = (kernels.expert_matmul, [array("int32", rows)]) if len(shape) == 3 else (kernels.matmul, [])
    args = array(dtype, rows, shape[-1]), Grouped(codes, scales, zeros), *experts
    built = build("NVIDIA H100", jax.jit(lambda *args: operation(*args, shape[-2])), args, tmp_path)
    assert list(built.spilled_bytes.values()) == [0]
    assert built.compiled.memory_analysis().temp_size_in_bytes < 2 * codes.size  # A widened copy takes twice this.


# These are gpt-oss-120b's stacks. Each case has a card, its backends, the rows, the outputs and the inputs.
MXFP4 = {
    "a step": ("NVIDIA H100", ("mosaic",), 20, 5760, 2880),
    "a prompt chunk": ("NVIDIA H100", ("mosaic",), 2048, 2880, 2880),
    "one of four shards": ("NVIDIA H100", ("mosaic",), 20, 2880, 768),
    "a card without the kernel": ("NVIDIA A100", (), 2048, 5760, 2880),
}


@pytest.mark.parametrize("name", cases(MXFP4, ["a step"]))
def test_mxfp4_experts_compile_without_spills_or_a_widened_stack(tmp_path, name):
    card, backends, rows, outputs, inputs = MXFP4[name]
    stack = Grouped(array("uint8", 128, outputs, inputs // 2), array("uint8", 128, outputs, inputs // 32), None)
    multiply = jax.jit(functools.partial(pallas_kernels(False, backends).expert_matmul, outputs=outputs))
    built = build(card, multiply, (array("bfloat16", rows, inputs), stack, array("int32", rows)), tmp_path)
    assert list(built.spilled_bytes.values()) == [0] * len(backends)
    assert built.compiled.memory_analysis().temp_size_in_bytes < stack.codes.size  # A widened one takes 4 times this.


def test_a_kernel_that_was_compiled_before_is_reported_again(tmp_path_factory):
    first, second = (build_argmax(tmp_path_factory.mktemp("dump"), "bfloat16", 1, 512, 64) for _ in range(2))
    assert list(first.spilled_bytes.values()) == list(second.spilled_bytes.values()) == [0]


@pytest.mark.exhaustive
def test_oversized_tiles_show_up_as_spills(tmp_path, monkeypatch):
    monkeypatch.setattr(local_argmax, "choose_tiling", lambda rows: local_argmax.Tiling(rows))
    (spilled,) = build_argmax(tmp_path, "bfloat16", 128, 512, 64).spilled_bytes.values()
    assert spilled > 0
