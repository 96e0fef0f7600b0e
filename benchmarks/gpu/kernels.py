"""Compares each Pallas kernel with its XLA definition."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu.report import Figures, Report
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec.ops import self_check
from jaxspec.ops.kernels import XLA
from jaxspec.ops.pallas_backends import OPERATIONS_OF

TEST_FILES = ["tests/ops/test_kernels.py", "tests/ops/test_attention.py"]


def compare(report: Report, setup: Setup) -> None:
    report.run("the self-check of kernels='auto'", _self_check, setup)
    for backend, operations in OPERATIONS_OF.items():
        for operation, name, options in _cases(setup, backend):
            if operation in operations:
                report.run(f"{backend} {operation}, {name}", _difference, setup, backend, operation, **options)
    report.run("top_k", _top_k, setup)


def run_tests(report: Report, setup: Setup) -> None:
    def run() -> Figures:
        selection = ["-k", "pallas and expert_matmul_in_16_bits"] if setup.is_rehearsal else ["-k", "pallas", "-n", "8"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection]
        command += ["-o", "pythonpath="]  # A CUDA plugin that `make` installed may be for another JAX.
        # The workers share the card, so none may take JAX's usual 75% of it.
        env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAXSPEC_TEST_WITHOUT_CPU_KERNELS": "1"}
        root = Path(__file__).parents[2]
        done = subprocess.run([*command, *TEST_FILES], cwd=root, env=env, capture_output=True, text=True)
        if done.returncode:
            print(done.stdout[-6000:], done.stderr[-2000:])
        done.check_returncode()
        return {"passed": int(re.findall(r"(\d+) passed", done.stdout)[-1])}

    report.run(" and ".join(TEST_FILES), run)


def _cases(setup: Setup, backend: str) -> list[tuple[str, str, dict[str, Any]]]:
    model, width, context = setup.model, DEPTH + 1, setup.context
    heads = {"heads": (model["num_attention_heads"], model["num_key_value_heads"]), "dim": model["head_dim"]}
    head, hidden = {"hidden": model["hidden_size"], "vocab_size": model["vocab_size"]}, model["hidden_size"]
    mixed_lengths = tuple(np.linspace(0, 2 * context, setup.batch).astype(int).tolist())
    cases = [
        ("paged_attention", "a plain step", heads | {"starts": (context,), "widths": (1,)}),
        ("paged_attention", "a batch of mixed lengths", heads | {"starts": mixed_lengths, "widths": (width,)}),
        ("paged_attention", "packed prompts", heads | {"starts": mixed_lengths, "widths": (16,)}),
        ("paged_attention", "a prompt chunk", heads | {"starts": (context,), "widths": (setup.chunk_tokens,)}),
        ("paged_attention", "a long context", heads | {"starts": (30 * context,), "widths": (width,)}),
        ("paged_attention", "a bidirectional block in a window", {"widths": (16,), "causal": False, "window": 100}),
        ("norm_rope_write", "a step", heads),
        ("normalise", "a step", {"rows": width, "size": max(hidden, 128)}),
        ("local_argmax", "one row", head | {"rows": 1}),
        ("local_argmax", "a batch, with a soft cap", head | {"rows": setup.batch * width, "soft_cap": 30.0}),
        ("expert_matmul", "a step", {"rows": 8 * width, "stack": (4 * setup.batch, 256, hidden // 2)}),
        ("expert_matmul", "a prompt chunk", {"rows": 8 * setup.chunk_tokens, "stack": (setup.batch, 704, hidden)}),
        ("int4_matmul", "a step", {"rows": width, "stack": (1, 64 * setup.batch, max(hidden, 128))}),
    ]
    uneven = 192 if backend == "mosaic" else 80  # Mosaic serves multiples of 64.
    dims = [uneven] if setup.is_rehearsal else [64, uneven, 256, 512]
    passes = {"a batch of mixed lengths": (mixed_lengths, width), "a prompt chunk": ((context,), setup.chunk_tokens)}
    for name, options in setup.other_attention.items():
        for kind, (starts, tokens) in list(passes.items())[: 1 if setup.is_rehearsal else None]:
            cases.append(("paged_attention", f"{name}, {kind}", options | {"starts": starts, "widths": (tokens,)}))
    return cases + [("paged_attention", f"head size {dim}", {"dim": dim}) for dim in dims]


def _self_check(setup: Setup) -> Figures:
    kernels = [(backend, operation) for backend in setup.backends for operation in OPERATIONS_OF[backend]]
    device = jax.devices()[0]
    failures = {
        (backend, operation, option): self_check.run(backend, operation, getattr(XLA, operation), device, option)
        for backend, operation in kernels
        for option in [None, *([] if setup.is_rehearsal else self_check.OPTION_CASES.get(operation, {}))]
    }
    assert not any(failures.values()), {kernel: failure for kernel, failure in failures.items() if failure}
    return {"kernels": len(kernels)}


def _difference(setup: Setup, backend: str, operation: str, **options: Any) -> Figures:
    case = functools.partial(self_check.CASES[operation], **options)
    kernel, definition = setup.kernel(backend, operation), getattr(XLA, operation)
    return {"largest_difference": self_check.compare(case, kernel, definition, "bfloat16")}


def _top_k(setup: Setup) -> Figures:
    """Compares top-k with a stable sort. The logits are rounded, so that many of them tie."""
    logits = np.random.default_rng(0).standard_normal((setup.batch, setup.model["vocab_size"]), np.float32).round(2)
    values, indices = jax.jit(setup.kernels.top_k, static_argnums=1)(logits, 64)
    expected = np.argsort(-logits, axis=1, kind="stable")[:, :64]
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(logits, expected, axis=1))
    return {"rows": len(logits)}
