"""The choice of kernels: one implementation of each hot operation."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxspec.cpu_kernels import calls, library
from jaxspec.errors import JaxspecWarning, KernelError, OptionError
from jaxspec.int8 import Weight
from jaxspec.ops import argmax, attention, matmul, rows

CHOICES = ("auto", "xla", "cpu", "pallas", "pallas-interpret")
OPERATIONS = ("matmul", "paged_attention", "local_argmax", "expert_matmul")


@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """The defaults are the XLA definitions, which also document the signatures."""

    names: tuple[str, ...] = ("xla",) * len(OPERATIONS)  # Who runs each of OPERATIONS.
    allocate: Callable[[tuple[int, ...], np.dtype], jax.Array] = jax.lax.empty  # Its contents are undefined.
    pack: Callable[[np.ndarray], np.ndarray] = np.asarray  # [..., outputs, inputs] to the layout that the rest read.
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

    @property
    def are_native(self) -> bool:
        return self.names[0].startswith("cpu")


XLA = Kernels()


@functools.cache
def cpu_kernels(instruction_set: str) -> Kernels:
    library.load(instruction_set)
    operations = [field.name for field in dataclasses.fields(Kernels) if field.name != "names"]
    native: dict[str, Any] = {
        name: partial(getattr(calls, name), instruction_set=instruction_set) for name in operations
    }
    return Kernels((f"cpu-{instruction_set}",) * len(OPERATIONS), **native)


@functools.cache
def pallas_kernels(interpret: bool) -> Kernels:
    # Imported here so that start-up on a CPU does not pay for Pallas.
    from jaxspec.pallas_kernels.expert_matmul import expert_matmul
    from jaxspec.pallas_kernels.local_argmax import local_argmax
    from jaxspec.pallas_kernels.paged_attention import paged_attention

    name = "pallas-interpret" if interpret else "pallas"
    return Kernels(
        names=("xla", name, name, name),
        paged_attention=partial(paged_attention, interpret=interpret),
        local_argmax=partial(local_argmax, interpret=interpret),
        expert_matmul=partial(expert_matmul, interpret=interpret),
    )


def choose_kernels(choice: str, device: jax.Device) -> Kernels:
    """`"auto"` gives the fastest kernels that run on the device. Any other choice runs or raises."""
    if choice not in CHOICES:
        raise OptionError(f"kernels must be one of {', '.join(CHOICES)}, not {choice!r}.")
    if choice == "auto":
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


def _runs_triton(device: jax.Device) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdecimal() and int(major) >= 8
