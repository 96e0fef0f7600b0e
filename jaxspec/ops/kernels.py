"""Chooses an implementation of each hot operation: C++ for a CPU, Pallas for a GPU, or XLA."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxspec.cpu_kernels import calls, library
from jaxspec.errors import JaxspecWarning, KernelError
from jaxspec.numerics.groups import Grouped
from jaxspec.numerics.quantization import Int8, Weight
from jaxspec.ops import argmax, attention, matmul, pallas_backends, rows, self_check
from jaxspec.ops.group_search import search_groups
from jaxspec.ops.norm_rope_write import norm_rope_write
from jaxspec.ops.pallas_backends import OPERATIONS_OF
from jaxspec.ops.top_k import top_k_without_sort

OPERATIONS = ("matmul", "paged_attention", "local_argmax", "expert_matmul")
AMPERE = 8  # This major compute capability is the first that the Pallas kernels serve.
MOST_INT4_ROWS = 256  # The kernel widens a matrix once for each 64 rows, so more rows repay the copy that XLA makes.
XLA_IS_SLOW = "Plain XLA runs instead: it is several times slower, and drafts may gain nothing."


@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """Holds a kernel for each operation. The defaults are the XLA references, which document the signatures."""

    names: tuple[str, ...] = ("xla",) * len(OPERATIONS)  # This names the backend of each of OPERATIONS.
    allocate: Callable[[tuple[int, ...], np.dtype], jax.Array] = jax.lax.empty  # The result is uninitialised.
    # This converts a weight [..., outputs, inputs] to the layout that the other kernels read.
    pack: Callable[[np.ndarray], np.ndarray] = np.asarray
    unpack: Callable[[np.ndarray, int], np.ndarray] = lambda weight, outputs: weight  # This undoes `pack`.
    # This is `pack` for a grouped weight, given `Precision.terms`. Only the CPU kernels round activations.
    pack_groups: Callable[[Grouped, int], Any] = lambda weight, terms: weight
    search_groups: Callable[[np.ndarray], tuple[Any, Any, Any]] = search_groups
    take_rows: Callable[[Weight, jax.Array], jax.Array] = matmul.take_rows
    expert_matmul: Callable[[jax.Array, Weight, jax.Array, int], jax.Array] = matmul.expert_matmul
    # On a GPU, `expert_matmul` and `matmul` hand 4-bit weights to this.
    int4_matmul: Callable[[jax.Array, Grouped, jax.Array, int], jax.Array] = matmul.expert_matmul
    matmul: Callable[[jax.Array, Weight, int], jax.Array] = matmul.matmul
    paged_attention: Callable[..., jax.Array] = attention.paged_attention
    local_argmax: Callable[..., tuple[jax.Array, jax.Array]] = argmax.local_argmax
    top_two: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, ...]] = argmax.top_two
    write_pages: Callable[..., jax.Array] = attention.write_pages
    write_latents: Callable[..., Any] = attention.write_latents
    norm_rope_write: Callable[..., tuple[jax.Array | None, jax.Array]] = norm_rope_write
    normalise: Callable[..., jax.Array] = rows.normalise
    gate: Callable[[jax.Array, rows.Activation], jax.Array] = rows.gate
    rotate: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = rows.rotate
    top_k: Callable[[jax.Array, int], Any] = jax.lax.top_k
    # A GPU needs unrolled loops, because XLA leaves a loop, and any conditional that holds one, out of a CUDA graph.
    unroll_loops: bool = False
    serves_float32: bool = True  # Without Triton, the Pallas kernels take only 16-bit activations.
    projection_terms: int = 1  # A QKV projection of few rows hands `norm_rope_write` this many terms to add.

    def __deepcopy__(self, memo: Any) -> "Kernels":
        return self  # Kernels compare by identity, and a copy of a module must equal it in structure.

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
    steps = {name: native[name] for name in ("normalise", "rotate", "write_pages")}
    native["norm_rope_write"] = functools.partial(norm_rope_write, **steps)
    return Kernels((f"cpu-{instruction_set}",) * len(OPERATIONS), **native)


def pallas_kernels(
    interpret: bool,
    backends: tuple[str, ...] | None = None,
    failed: frozenset[tuple[str, str]] = frozenset(),
    check_on: jax.Device | None = None,
) -> Kernels:
    """Returns the GPU's kernels. A call goes to the first of `backends` that serves it, or else to XLA.

    The default backends are those of a Hopper card. `failed` holds the (backend, operation) pairs to leave out.
    With `check_on`, a kernel's rarer options must pass their self-check on that device when a call first uses them.
    """
    return _pallas_kernels(interpret, pallas_backends.installed() if backends is None else backends, failed, check_on)


@functools.cache  # Engines share compiled programs only if they have the same `Kernels` object.
def _pallas_kernels(
    interpret: bool, backends: tuple[str, ...], failed: frozenset[tuple[str, str]], check_on: jax.Device | None
) -> Kernels:
    candidates = collections.defaultdict(list)
    for backend, operation in _kernels_of(backends):
        if (backend, operation) not in failed:
            kernel = pallas_backends.load(backend, operation, interpret)
            if check_on is not None:
                kernel = self_check.checking_options(kernel, backend, operation, getattr(XLA, operation), check_on)
            candidates[operation].append(kernel)
    functions: dict[str, Any] = {}
    for operation, kernels in candidates.items():
        reference = getattr(XLA, operation)
        if operation in OPERATIONS_OF["triton"] and "triton" not in backends:
            reference = pallas_backends.with_warning(operation, reference)
        functions[operation] = pallas_backends.first_that_serves(kernels, otherwise=reference)
    grouped = {"local_argmax": XLA.local_argmax, "expert_matmul": functions.get("int4_matmul", XLA.expert_matmul)}
    for operation in grouped.keys() & functions.keys():
        functions[operation] = functools.partial(_unless_grouped, functions[operation], grouped[operation])
    if "norm_rope_write" in functions:
        functions["projection_terms"] = 4  # XLA splits Qwen3-8B's projection as many ways on an H100.
    name = "pallas-interpret" if interpret else "pallas"
    names = tuple(name if operation in functions else "xla" for operation in OPERATIONS)
    if "expert_matmul" in functions:
        functions["matmul"] = functools.partial(_gpu_matmul, functions["expert_matmul"], candidates["int4_matmul"])
    return Kernels(names, top_k=top_k_without_sort, unroll_loops=True, serves_float32="triton" in backends, **functions)


def _unless_grouped(
    usual: Callable, grouped: Callable, x: jax.Array, weight: Weight, *args: Any, **options: Any
) -> Any:
    return (grouped if isinstance(weight, Grouped) else usual)(x, weight, *args, **options)


def _gpu_matmul(
    multiply: Callable[..., jax.Array], int4: list[pallas_backends.Kernel], x: jax.Array, weight: Weight, outputs: int
) -> jax.Array:
    """Runs a matrix as the only expert of an expert matmul where XLA would move many more bytes, and else on XLA.

    XLA would read every row of a trimmed LM head, and would write a widened copy of a 4-bit matrix.
    """
    experts = np.zeros(len(x), np.int32)
    if isinstance(weight, Int8) and outputs < 0.9 * len(weight.values):  # Padding alone is a smaller share.
        return multiply(x, Int8(weight.values[None], weight.scales[None]), experts, outputs)
    if isinstance(weight, Grouped) and len(x) <= MOST_INT4_ROWS:
        stack = weight.map_rows(lambda part: part[None])
        if any(kernel.serves(x, stack, experts, outputs) for kernel in int4):
            return multiply(x, stack, experts, outputs)
    return matmul.matmul(x, weight, outputs)


def choose_kernels(choice: str, device: jax.Device, min_over_hosts: Callable[[int], int] = int) -> Kernels:
    """Returns the named kernels, or raises if they cannot run. `"auto"` picks the fastest that run on every host."""
    if choice == "auto":
        if _generation(device) >= AMPERE:
            return checked_pallas_kernels(device, min_over_hosts)
        fastest = {"cpu": "cpu", "gpu": "pallas"}.get(device.platform, "xla")
        try:
            return choose_kernels(fastest, device)
        except KernelError as error:
            warnings.warn(f"{error} {XLA_IS_SLOW}", JaxspecWarning, stacklevel=1)
            return XLA
    if choice == "cpu":
        if device.platform != "cpu":
            raise KernelError(f'kernels="cpu" cannot run on {device.device_kind}. Set JAX_PLATFORMS=cpu.')
        return cpu_kernels(library.usable_instruction_sets()[-1])
    if choice == "pallas":
        if _generation(device) < AMPERE:
            raise KernelError(
                f"The Pallas kernels need an NVIDIA GPU of compute capability 8.0 or later, not {device.device_kind}. "
                'kernels="pallas-interpret" checks their logic anywhere.'
            )
        return pallas_kernels(False, backends_for(device))
    return XLA if choice == "xla" else pallas_kernels(interpret=True)


def backends_for(device: jax.Device) -> tuple[str, ...]:
    """Returns the Pallas backends for a GPU from Ampere on, and warns if there is none."""
    if not (backends := pallas_backends.for_generation(_generation(device))):
        message = (
            f"The Pallas kernels for {device.device_kind} need the Triton backend, which JAX {jax.__version__} lacks. "
            f"{XLA_IS_SLOW} JAX 0.12.1 is the last version that has the backend."
        )
        warnings.warn(message, JaxspecWarning, stacklevel=1)
    return backends


def checked_pallas_kernels(device: jax.Device, min_over_hosts: Callable[[int], int] = int) -> Kernels:
    """Returns the Pallas kernels that pass their self-check on this device, and warns of the others."""
    backends, failed = backends_for(device), set()
    # The hosts of one engine must compile the same programs, so they vote on every kernel, even one that they lack.
    for backend, operation in _kernels_of(OPERATIONS_OF):
        failure = backend in backends and self_check.run(backend, operation, getattr(XLA, operation), device)
        if failure:
            message = (
                f"The {backend.title()} kernel {operation} failed its self-check on {device.device_kind} with JAX "
                f"{jax.__version__}, so a slower kernel or XLA runs that operation. The cause: {failure}"
            )
            warnings.warn(message, JaxspecWarning, stacklevel=1)
        if not min_over_hosts(int(backend in backends and not failure)) and backend in backends:
            failed.add((backend, operation))
    return pallas_kernels(device.platform != "gpu", backends, frozenset(failed), check_on=device)


def _kernels_of(backends: Iterable[str]) -> list[tuple[str, str]]:
    return [(backend, operation) for backend in backends for operation in OPERATIONS_OF[backend]]


def _generation(device: jax.Device) -> int:
    """Returns the major compute capability of an NVIDIA GPU, and 0 for any other device."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if device.platform == "gpu" and major.isdecimal() else 0
