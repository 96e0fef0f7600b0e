"""Builds the CPU kernels, once per instruction set. Everything else is in pyproject.toml."""

import importlib.util
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("jaxspec/cpu_kernels")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]
INSTRUCTION_SETS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512bw"]
    INSTRUCTION_SETS["avx512vnni"] = [*INSTRUCTION_SETS["avx512"], "-mavx512vnni"]


class BuildKernels(build_ext):
    def build_extension(self, extension):
        headers = Path(importlib.util.find_spec("jaxlib").origin).parent / "include"
        extension.extra_compile_args += ["-isystem", str(headers)]
        self.force = True  # The builds share one source, so one must never reuse another's object file.
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"jaxspec.cpu_kernels._{name}",
            sources=[str(SOURCES / "bindings.cc")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            optional=True,  # Without a compiler the package still installs, and runs on XLA.
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
