"""Finds, loads and registers the compiled kernels."""

import ctypes
import functools
import importlib.util
import math
import os
from pathlib import Path

import jax
import psutil

from jaxspec.errors import KernelError, OptionError

# `processor_level` in bindings.cc returns an index into this.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512vnni")
HANDLERS = (
    "allocate",
    "take_rows",
    "matmul",
    "expert_matmul",
    "argmax",
    "top_two",
    "attention",
    "write_pages",
    "normalise",
    "gate",
    "rotate",
)


def usable_instruction_sets() -> tuple[str, ...]:
    """Returns the builds that this processor can run, slowest first."""
    return INSTRUCTION_SETS[: load("portable").processor_level() + 1]


def handler_name(handler: str, instruction_set: str) -> str:
    return f"jaxspec_{handler}_{instruction_set}"


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    if spec is None or spec.origin is None:
        raise KernelError(
            "The CPU kernels were not built when jaxspec was installed. "
            "Install a C++17 compiler (g++ or clang++), then reinstall jaxspec with --no-cache-dir."
        )
    try:
        library = ctypes.CDLL(spec.origin)
        for handler in HANDLERS:
            capsule = jax.ffi.pycapsule(getattr(library, handler))
            jax.ffi.register_ffi_target(handler_name(handler, instruction_set), capsule, platform="cpu")
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        raise KernelError(f"The CPU kernels do not load ({error}). Reinstall jaxspec on this machine.") from error
    library.pack_panels.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p]
    library.search_groups.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, *[ctypes.c_void_p] * 3]
    library.pack_panels.restype = library.search_groups.restype = library.set_thread_count.restype = None
    library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    library.set_thread_count(thread_count())
    return library


def thread_count() -> int:
    """Returns `JAXSPEC_NUM_THREADS`, or else one thread per physical core that this process may use."""
    if setting := os.environ.get("JAXSPEC_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise OptionError(f"JAXSPEC_NUM_THREADS must be a positive integer, not {setting!r}.")
        return int(setting)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    container_quota = Path("/sys/fs/cgroup/cpu.max")
    if container_quota.exists():
        quota, period = container_quota.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
