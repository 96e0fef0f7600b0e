"""Compares the NEON build, under emulation, with the portable build, which tests/ops/test_kernels.py checks."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "jaxspec/cpu_kernels"
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-pthread", "-I", KERNELS]
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not all(map(shutil.which, [COMPILER, EMULATOR])), reason=f"needs {COMPILER} and {EMULATOR}"),
]


def build_and_run(program, compiler, *launcher):
    subprocess.check_call([*compiler, *FLAGS, "-static", HERE / "print_kernels.cc", "-o", program])
    lines = map(str.split, subprocess.check_output([*launcher, program], text=True).splitlines())
    return [(name, np.array(values, float)) for name, *values in lines]


@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.2-a+dotprod"])
def test_neon_gives_the_results_of_the_portable_build(tmp_path, architecture):
    neon = build_and_run(tmp_path / "neon", [COMPILER, f"-march={architecture}"], EMULATOR)
    portable = build_and_run(tmp_path / "portable", ["g++"])
    assert portable[-1][0] == "rotate"
    for (name, actual), (_, expected) in zip(neon, portable, strict=True):
        assert expected.any(), name
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False, err_msg=name)


def test_the_bindings_compile_for_arm():
    headers = Path(importlib.util.find_spec("jaxlib").origin).parent / "include"
    subprocess.check_call([COMPILER, *FLAGS, "-fsyntax-only", "-isystem", headers, KERNELS / "bindings.cc"])
