"""Chooses an implementation of each hot operation: C++ for a CPU, Pallas for a GPU, or XLA."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxspec.cpu_kernels import calls, library
from jaxspec.errors import JaxspecWarning, KernelError
from jaxspec.numerics.quantization import Weight
from jaxspec.ops import argmax, attention, matmul, rows, self_check
from jaxspec.ops.top_k import top_k_without_sort
from jaxspec.utils import compile_cache
from jaxspec.utils.progress import status_message

OPERATIONS = ("matmul", "paged_attention", "local_argmax", "expert_matmul")


@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """Holds a kernel for each operation. The defaults are the XLA references, which document the signatures."""

    names: tuple[str, ...] = ("xla",) * len(OPERATIONS)  # This names the backend of each of OPERATIONS.
    allocate: Callable[[tuple[int, ...], np.dtype], jax.Array] = jax.lax.empty  # The result is uninitialised.
    # This converts a weight [..., outputs, inputs] to the layout that the other kernels read.
    pack: Callable[[np.ndarray], np.ndarray] = np.asarray
    take_rows: Callable[[Weight, jax.Array], jax.Array] = matmul.take_rows
    expert_matmul: Callable[[jax.Array, Weight, jax.Array, int], jax.Array] = matmul.expert_matmul
    matmul: Callable[[jax.Array, Weight, int], jax.Array] = matmul.matmul
    paged_attention: Callable[..., jax.Array] = attention.paged_attention
    local_argmax: Callable[..., tuple[jax.Array, jax.Array]] = argmax.local_argmax
    top_two: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, ...]] = argmax.top_two
    write_pages: Callable[..., jax.Array] = attention.write_pages
    normalise: Callable[..., jax.Array] = rows.normalise
    gate: Callable[[jax.Array, rows.Activation], jax.Array] = rows.gate
    rotate: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = rows.rotate
    top_k: Callable[[jax.Array, int], Any] = jax.lax.top_k
    # A GPU needs unrolled loops, because XLA leaves a loop, and any conditional that holds one, out of a CUDA graph.
    unroll_loops: bool = False

    @property
    def are_native(self) -> bool:
        return self.names[0].startswith("cpu")


XLA = Kernels()


@functools.cache
def cpu_kernels(instruction_set: str) -> Kernels:
    library.load(instruction_set)
    operations = [field.name for field in dataclasses.fields(Kernels) if hasattr(calls, field.name)]
    native: dict[str, Any] = {
        name: functools.partial(getattr(calls, name), instruction_set=instruction_set) for name in operations
    }
    return Kernels((f"cpu-{instruction_set}",) * len(OPERATIONS), **native)


@functools.cache  # Engines share compiled programs only if they have the same `Kernels` object.
def pallas_kernels(interpret: bool, operations: tuple[str, ...] = OPERATIONS[1:]) -> Kernels:
    """Returns the GPU's kernels: Pallas for these operations, and XLA for the others."""
    name = "pallas-interpret" if interpret else "pallas"
    functions: dict[str, Any] = {operation: _pallas_kernel(operation, interpret) for operation in operations}
    names = tuple(name if operation in functions else "xla" for operation in OPERATIONS)
    return Kernels(names, top_k=top_k_without_sort, unroll_loops=True, **functions)


def choose_kernels(choice: str, device: jax.Device, min_over_hosts: Callable[[int], int] = int) -> Kernels:
    """Returns the named kernels, or raises if they cannot run. `"auto"` picks the fastest that run on every host."""
    if choice == "auto":
        if _runs_triton(device):
            return checked_pallas_kernels(device, min_over_hosts)
        fastest = {"cpu": "cpu", "gpu": "pallas"}.get(device.platform, "xla")
        try:
            return choose_kernels(fastest, device)
        except KernelError as error:
            message = f"{error} Plain XLA runs instead: it is several times slower, and drafts may gain nothing."
            warnings.warn(message, JaxspecWarning, stacklevel=1)
            return XLA
    if choice == "cpu":
        if device.platform != "cpu":
            raise KernelError(f'kernels="cpu" cannot run on {device.device_kind}. Set JAX_PLATFORMS=cpu.')
        return cpu_kernels(library.usable_instruction_sets()[-1])
    if choice == "pallas" and not _runs_triton(device):
        raise KernelError(
            f"The Pallas kernels need an NVIDIA GPU of compute capability 8.0 or later, not {device.device_kind}. "
            'kernels="pallas-interpret" checks their logic anywhere.'
        )
    return XLA if choice == "xla" else pallas_kernels(interpret=choice == "pallas-interpret")


def checked_pallas_kernels(device: jax.Device, min_over_hosts: Callable[[int], int] = int) -> Kernels:
    """Returns the Pallas kernels that pass their self-check on this device. XLA replaces the others, with a warning."""
    failures = {operation: _run_self_check(operation, device) for operation in self_check.CASES}
    for operation, failure in failures.items():
        if failure:
            message = (
                f"The Pallas kernel {operation} failed its self-check on {device.device_kind} with JAX "
                f"{jax.__version__}, so XLA runs that operation, more slowly. The cause: {failure}"
            )
            warnings.warn(message, JaxspecWarning, stacklevel=1)
    # The hosts of one engine must compile the same programs.
    passed = tuple(operation for operation, failure in failures.items() if min_over_hosts(int(not failure)))
    return pallas_kernels(device.platform != "gpu", passed)


@functools.cache
def _run_self_check(operation: str, device: jax.Device) -> str | None:
    """Runs a kernel's self-check, and returns the error's text or None.

    A success is recorded on disk. A failure is not, because its cause may be temporary, such as a GPU out of memory.
    """
    folder = compile_cache.user_cache_folder("checked-kernels")
    marker = folder and folder / f"{operation}-{_kernel_version(device)}"
    try:
        kernel = _pallas_kernel(operation, interpret=device.platform != "gpu")
        if marker and marker.exists():
            return None
        with status_message(f"Checking {operation}"), jax.default_device(device), jax.enable_x64(False):
            for dtype in self_check.TOLERANCES:
                self_check.compare(self_check.CASES[operation], kernel, getattr(XLA, operation), dtype)
    except Exception as error:  # Pallas and its compilers raise errors of many types.
        return f"{type(error).__name__}: {error}"[:500]
    if marker:
        with contextlib.suppress(OSError):
            marker.touch()
    return None


def _kernel_version(device: jax.Device) -> str:
    """Returns a hash of the GPU model, the versions of CUDA and JAX, and the source of `pallas_kernels`."""
    package = Path(__file__).parent.parent
    sources = [
        path for name in ("pallas_kernels", "numerics", "ops") for path in sorted((package / name).rglob("*.py"))
    ]
    versions = device.device_kind, device.client.platform_version, jax.__version__, jaxlib.__version__
    return hashlib.sha256(repr([*versions, *map(Path.read_bytes, sources)]).encode()).hexdigest()[:16]


def _pallas_kernel(operation: str, interpret: bool) -> Callable[..., Any]:
    try:  # The import is late so that start-up on a CPU does not pay for Pallas.
        module = importlib.import_module(f"jaxspec.pallas_kernels.triton.{operation}")
    except ImportError as error:
        raise KernelError(f"The Pallas kernels do not import with JAX {jax.__version__} ({error}).") from error
    return functools.partial(getattr(module, operation), interpret=interpret)


def _runs_triton(device: jax.Device) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdecimal() and int(major) >= 8
