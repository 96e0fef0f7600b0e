"""Runs a whole generation through the Mosaic GPU kernels, as on a JAX that has no Triton backend."""

import collections
import contextlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec
from jaxspec.ops import kernels, pallas_backends
from tests.conftest import cases
from tests.support.gpu_emulation import bfloat16_activations

pytestmark = pytest.mark.skipif(
    "mosaic" not in pallas_backends.installed(), reason="this JAX is too old for the Mosaic kernels"
)
VOCAB, HIDDEN, HEAD_SIZE, EXPERTS, INNER = 200, 128, 64, 4, 64
CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": HEAD_SIZE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": INNER,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}


def save_model(folder):
    """Writes a bfloat16 Qwen3-MoE checkpoint without PyTorch."""
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate": (EXPERTS, HIDDEN),
    }
    layer |= {f"self_attn.{name}_proj": (HEAD_SIZE, HIDDEN) for name in "kv"}
    layer |= {f"self_attn.{name}_norm": (HEAD_SIZE,) for name in "qk"}
    for expert in range(EXPERTS):
        layer |= {f"mlp.experts.{expert}.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")}
        layer |= {f"mlp.experts.{expert}.down_proj": (HIDDEN, INNER)}
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCAB, HIDDEN)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)

    def draw(shape):
        return np.ones(shape) if len(shape) == 1 else rng.normal(size=shape) * shape[1] ** -0.5

    tensors = {f"{name}.weight": draw(shape).astype(jnp.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def runs(monkeypatch):
    """Makes the Triton backend impossible to import, and counts how often each kernel is executed."""
    counts, load = collections.Counter(), pallas_backends.load

    def load_counted(backend, operation, interpret):
        kernel = load(backend, operation, interpret)

        def run(*args, **options):
            jax.debug.callback(lambda: counts.update([(backend, operation)]))
            return kernel.run(*args, **options)

        return kernel._replace(run=run)

    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.delattr("jax.experimental.pallas.triton", raising=False)
    monkeypatch.setattr(pallas_backends, "load", load_counted)
    kernels._pallas_kernels.cache_clear()
    yield counts
    kernels._pallas_kernels.cache_clear()


@pytest.mark.parametrize("quantize", cases(["auto", "int4"], ["auto"]))
def test_a_speculative_generation_runs_through_the_mosaic_kernels(tmp_path, runs, quantize):
    """A call that fell back to XLA would warn, and a warning is an error in these tests."""

    def generate(draft, choice):
        with bfloat16_activations() if choice == "xla" else contextlib.nullcontext():
            engine = jaxspec.Engine(
                tmp_path, draft, kernels=choice, quantize=quantize, depth=2, chunk_tokens=32, max_batch=2
            )
        params = [jaxspec.SamplingParams(temperature=0), jaxspec.SamplingParams(temperature=0.8, seed=1)]
        return engine.generate([list(range(5, 19)), [9, 3]], params, max_tokens=7, ignore_eos=True)

    with pytest.raises(ImportError):
        from jax.experimental.pallas import triton  # noqa: F401
    save_model(tmp_path)
    outs = generate(tmp_path, "pallas-interpret")
    jax.effects_barrier()
    expected = {*pallas_backends.OPERATIONS_OF["mosaic"]} - ({"int4_matmul"} if quantize == "auto" else set())
    assert set(runs) == {("mosaic", operation) for operation in expected}
    assert [(out.error, out.token_ids) for out in outs] == [(None, out.token_ids) for out in generate(None, "xla")]
    assert all(max(out.stats.tokens_by_step) == 3 for out in outs)
