"""Finds the Pallas backends that suit a GPU and the installed JAX, and routes each call to a kernel that serves it."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from jaxspec.errors import JaxspecWarning, KernelError

# Each backend has a kernel for these operations, in the module `pallas_kernels.<backend>.<operation>`.
OPERATIONS_OF = {
    "mosaic": ("paged_attention", "local_argmax", "expert_matmul", "int4_matmul", "norm_rope_write", "normalise"),
    "triton": ("paged_attention", "local_argmax", "expert_matmul"),
}
FIRST_JAX_FOR_MOSAIC = (0, 11, 2)  # An older JAX cannot interpret the Mosaic kernels, so they are untested there.
HOPPER = 9


class Kernel(NamedTuple):
    run: Callable[..., Any]
    serves: Callable[..., bool]  # This takes the arguments of `run`, and says whether it handles their types.


def installed() -> tuple[str, ...]:
    """Returns the backends that this JAX offers, the preferred one first."""
    has_mosaic = jax.__version_info__ >= FIRST_JAX_FOR_MOSAIC
    has_triton = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    return ("mosaic",) * has_mosaic + ("triton",) * has_triton


def for_generation(generation: int) -> tuple[str, ...]:
    """Returns the installed backends for a major compute capability. The Mosaic kernels use Hopper's instructions."""
    return tuple(backend for backend in installed() if backend == "triton" or generation == HOPPER)


def load(backend: str, operation: str, interpret: bool) -> Kernel:
    try:  # The import is late so that start-up on a CPU does not pay for Pallas.
        module = importlib.import_module(f"jaxspec.pallas_kernels.{backend}.{operation}")
    except ImportError as error:
        raise KernelError(f"The Pallas kernels do not import with JAX {jax.__version__} ({error}).") from error
    serves = getattr(module, "serves", lambda *args, **options: True)
    return Kernel(functools.partial(getattr(module, operation), interpret=interpret), serves)


def first_that_serves(kernels: Sequence[Kernel], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that picks a kernel by the dtypes and shapes of its arguments, as it is traced."""

    def call(*args: Any, **options: Any) -> Any:
        chosen = next((kernel.run for kernel in kernels if kernel.serves(*args, **options)), otherwise)
        return chosen(*args, **options)

    return call


def without_fallback(operation: str, backends: Sequence[str], interpret: bool) -> Callable[..., Any]:
    """Returns a function that runs the first of these backends' kernels that serves its arguments, or else raises."""

    def refuse(x: jax.Array, operand: Any, *args: Any, **options: Any) -> NoReturn:
        shapes = " and ".join(f"{array.dtype} {list(array.shape)}" for array in jax.tree.leaves((x, operand)))
        raise KernelError(
            f"No Pallas kernel serves {operation} for {shapes}. The backends for this device and JAX "
            f'{jax.__version__} are: {", ".join(backends) or "none"}. With kernels="auto", XLA runs such a call.'
        )

    return first_that_serves([load(backend, operation, interpret) for backend in backends], otherwise=refuse)


def with_warning(operation: str, reference: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the XLA reference, with a warning that it stands in for a Triton kernel."""

    def call(x: jax.Array, *args: Any, **options: Any) -> Any:
        message = (
            f"XLA runs {operation}, more slowly: the Mosaic GPU kernel does not serve {x.dtype} rows of size "
            f"{x.shape[-1]} with these options, and JAX {jax.__version__} offers no Triton backend."
        )
        warnings.warn(message, JaxspecWarning, stacklevel=1)
        return reference(x, *args, **options)

    return call
