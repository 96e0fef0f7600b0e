"""Compares a GPU kernel with its XLA reference on a small input, to catch a compiler or driver that breaks it."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from jaxspec.errors import JaxspecWarning, KernelError
from jaxspec.numerics.groups import Grouped
from jaxspec.numerics.quantization import quantise
from jaxspec.ops import pallas_backends
from jaxspec.ops.norm_rope_write import HeadLayout
from jaxspec.utils import compile_cache
from jaxspec.utils.jax_settings import default_jax_settings
from jaxspec.utils.progress import status_message

# A case takes a kernel or its reference, and the dtype of the activations. It returns the operation's results.
Case = Callable[[Callable[..., Any], str], Any]
TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}
DTYPES = {"mosaic": ("bfloat16",), "triton": ("bfloat16", "float32")}  # Each dtype uses its own instructions.


@functools.cache
def run(
    backend: str, operation: str, reference: Callable[..., Any], device: jax.Device, option: str | None = None
) -> str | None:
    """Runs the self-check of a kernel or of one of its `OPTION_CASES`, and returns the error's text or None.

    A success is recorded on disk. A failure is not, because its cause may be temporary, such as a GPU out of memory.
    """
    options = OPTION_CASES.get(operation, {})
    if option is None and jax.process_count() > 1:
        # Hosts agree on their kernels only at start-up, so no check may be left to fail later on one of them.
        for name in options:
            if failure := run(backend, operation, reference, device, name):
                return failure
    folder = compile_cache.user_cache_folder("checked-kernels")
    marker = folder and folder / "-".join(filter(None, (backend, operation, option, _kernel_version(device))))
    try:
        kernel = pallas_backends.load(backend, operation, interpret=device.platform != "gpu")
        if marker and marker.exists():
            return None
        with status_message(f"Checking {operation}"), jax.default_device(device), jax.enable_x64(False):
            for dtype in DTYPES[backend]:
                compare(options[option] if option else CASES[operation], kernel.run, reference, dtype)
    except Exception as error:  # Pallas and its compilers raise errors of many types.
        return f"{type(error).__name__}: {error}"[:500]
    if marker:
        with contextlib.suppress(OSError):
            marker.touch()
    return None


def checking_options(
    kernel: pallas_backends.Kernel, backend: str, operation: str, reference: Callable[..., Any], device: jax.Device
) -> pallas_backends.Kernel:
    """Returns the kernel, which now checks an option when a call first uses it, and declines one that fails.

    A model without the option thus neither waits for that check nor loses the kernel to its failure.
    """

    @functools.cache
    def passes(option: str) -> bool:
        with ThreadPoolExecutor(1) as thread:  # The check needs concrete results, and the caller's thread is tracing.
            failure = thread.submit(default_jax_settings()(run), backend, operation, reference, device, option).result()
        if failure:
            message = (
                f"The {backend.title()} kernel {operation} failed its self-check with {option} on {device.device_kind} "
                f"with JAX {jax.__version__}, so a slower kernel or XLA runs such calls. The cause: {failure}"
            )
            warnings.warn(message, JaxspecWarning, stacklevel=1)
        return not failure

    def serves(*args: Any, **options: Any) -> bool:
        used = [option for option in OPTION_CASES.get(operation, {}) if options.get(option) is not None]
        return kernel.serves(*args, **options) and all(map(passes, used))

    return kernel._replace(serves=serves)


def compare(case: Case, kernel: Callable[..., Any], reference: Callable[..., Any], dtype: str) -> float:
    """Returns the largest difference between the results, and raises `KernelError` if it is more than rounding."""
    actual, expected = (jax.tree.leaves(case(function, dtype)) for function in (kernel, reference))
    pairs = zip(actual, expected, strict=True)
    difference = float(np.max([np.abs(np.asarray(a, float) - np.asarray(b, float)).max() for a, b in pairs]))
    if not difference <= TOLERANCES[dtype]:  # A NaN fails too.
        raise KernelError(f"its {dtype} result differs from the XLA reference by {difference:.3g}")
    return difference


def attention_case(
    attend: Callable[..., Any],
    dtype: str,
    *,
    starts: tuple[int, ...] = (3, 300),  # The longer sequence has two splits.
    widths: tuple[int, ...] = (5, 70),  # A step merges its splits in a second launch, and a chunk in the same one.
    heads: tuple[int, int] = (8, 2),
    dim: int = 128,
    has_sinks: bool = False,
    **options: Any,
) -> list[jax.Array]:
    """Attends over sequences in shuffled pages, with NaN past their ends. `heads` counts query heads and KV heads."""
    run = jax.jit(functools.partial(attend, scale=dim**-0.5, **options))
    # These sinks range from far below a head's largest score to above it.
    sinks = np.linspace(0, 9, heads[0], dtype=np.float32) if has_sinks else None
    parts = 1 if options.get("value_dim") else 2
    return [run(*_attention_inputs(dtype, starts, width, heads, dim, parts), sinks=sinks) for width in widths]


def _attention_inputs(
    dtype: str, starts: tuple[int, ...], width: int, heads: tuple[int, int], dim: int, parts: int
) -> tuple:
    rng, page_size, ends = np.random.default_rng(0), 16, np.add(starts, width)
    table = rng.permutation(len(starts) * (ends.max() // page_size + 1)).reshape(len(starts), -1).astype(np.int32)
    pages = np.full((table.size, parts, heads[1], page_size, dim), np.nan, jnp.dtype(dtype))
    for page_ids, end in zip(table, ends, strict=True):
        columns, offsets = np.divmod(np.arange(end), page_size)
        pages[page_ids[columns], :, :, offsets] = rng.uniform(-1, 1, (end, parts, heads[1], dim))
    # Large queries make attention sharp, so a key that is wrongly seen or hidden changes the result.
    queries = 4 * _normal(rng, dtype, len(starts), width, heads[0], dim)
    lengths = np.array(starts, np.int32), np.full(len(starts), width, np.int32)
    return queries, pages, table, *lengths


def norm_case(normalise: Callable[..., Any], dtype: str, *, rows: int = 3, size: int = 512) -> jax.Array:
    rng = np.random.default_rng(0)
    x, gain = _normal(rng, dtype, rows, size, scale=3), _normal(rng, "float32", size, scale=0.2)
    return jax.jit(normalise, static_argnums=1)(x, 1e-6, gain)


def write_case(
    write: Callable[..., Any], dtype: str, *, heads: tuple[int, int] = (4, 2), dim: int = 128
) -> list[tuple[jax.Array, jax.Array]]:
    """Prepares three tokens, of which the last is padding. The gains are small, so rounding stays in the tolerance.

    A step's projection comes as several float32 terms, and a prompt chunk's as one term of the activations' dtype.
    """
    rng, layout = np.random.default_rng(0), HeadLayout.of(*heads)
    terms = _normal(rng, "float32", 2, 1, 3, layout.values.stop, dim)
    pages = _normal(rng, dtype, 3, 2, heads[1], 16, dim)
    places = np.array([[2, 0, 3]], np.int32), np.array([[15, 0, 1]], np.int32)
    angles, gains = _normal(rng, "float32", 1, 3, 1, min(dim // 2, 32)), _normal(rng, "float32", 2, dim, scale=0.2)
    run = jax.jit(functools.partial(write, layout=layout, dtype=pages.dtype, epsilon=1e-6))
    shared = pages, places, (np.cos(angles), np.sin(angles)), tuple(gains)
    return [run(form, *shared) for form in (terms, terms[:1].astype(pages.dtype))]


def argmax_case(
    choose: Callable[..., Any], dtype: str, *, rows: int = 5, hidden: int = 384, vocab_size: int = 1000, **options: Any
) -> list[tuple[jax.Array, jax.Array]]:
    """Chooses tokens for a mix of greedy and sampled rows."""
    rng = np.random.default_rng(0)
    x, weight = _normal(rng, dtype, rows, hidden, scale=hidden**-0.5), _normal(rng, dtype, vocab_size, hidden)
    temperatures, keys = np.resize(np.array([0, 0.7], np.float32), rows), rng.integers(0, 2**32, (rows, 2), np.uint32)
    run = jax.jit(functools.partial(choose, vocab_size=vocab_size, **options))
    return [run(x, form, temperatures, keys) for form in _forms_of(weight)]


def expert_case(
    multiply: Callable[..., Any], dtype: str, *, rows: int = 40, stack: tuple[int, int, int] = (4, 104, 384)
) -> list[jax.Array]:
    """Multiplies rows by a stack [experts, outputs, inputs]. Some rows have no expert."""
    rng, (count, outputs, inputs) = np.random.default_rng(0), stack
    x, weights = _normal(rng, dtype, rows, inputs, scale=inputs**-0.5), _normal(rng, dtype, *stack)
    run, experts = jax.jit(functools.partial(multiply, outputs=outputs)), rng.integers(-1, count, rows, np.int32)
    return [run(x, form, experts) for form in _forms_of(weights)]


def int4_case(
    multiply: Callable[..., Any], dtype: str, *, rows: int = 12, stack: tuple[int, int, int] = (2, 64, 768)
) -> list[jax.Array]:
    """Multiplies rows by stacks [experts, outputs, inputs] of 4-bit integers and of MXFP4. Some rows have no expert."""
    rng, (count, outputs, inputs) = np.random.default_rng(0), stack
    scales = _normal(rng, "float32", count, outputs, inputs // 64, scale=0.15)
    codes = rng.integers(0, 256, (count, outputs, inputs // 2), np.uint8)
    weights = Grouped(codes, scales, rng.integers(0, 16, scales.shape, np.uint8))
    x, experts = _normal(rng, dtype, rows, inputs, scale=inputs**-0.5), rng.integers(-1, count, rows, np.int32)
    # MXFP4 has 64 inputs fewer, which gives it the narrow blocks that gpt-oss uses.
    mxfp4 = Grouped(codes[..., 32:], rng.integers(123, 127, (count, outputs, inputs // 32 - 2), np.uint8), None)
    run = jax.jit(functools.partial(multiply, outputs=outputs))
    return [run(x, weights, experts), run(x[:, 64:], mxfp4, experts)]


CASES: dict[str, Case] = {
    "paged_attention": attention_case,
    "norm_rope_write": write_case,
    "normalise": norm_case,
    "local_argmax": argmax_case,
    "expert_matmul": expert_case,
    "int4_matmul": int4_case,
}
# Each of these options of a kernel compiles to other code, which few models need.
OPTION_CASES: dict[str, dict[str, Case]] = {
    "paged_attention": {
        "sinks": functools.partial(attention_case, dim=64, has_sinks=True, window=128),
        "value_dim": functools.partial(attention_case, heads=(3, 1), dim=576, value_dim=512),
    }
}


def _kernel_version(device: jax.Device) -> str:
    """Returns a hash of the GPU model, the versions of CUDA and JAX, and the source of the kernels."""
    package = Path(__file__).parent.parent
    sources = [
        path for name in ("pallas_kernels", "numerics", "ops") for path in sorted((package / name).rglob("*.py"))
    ]
    versions = device.device_kind, device.client.platform_version, jax.__version__, jaxlib.__version__
    return hashlib.sha256(repr([*versions, *map(Path.read_bytes, sources)]).encode()).hexdigest()[:16]


def _forms_of(weight: np.ndarray) -> list[Any]:
    """A 16-bit kernel reads int8 weights, and those with an odd number of outputs, with other instructions."""
    if weight.dtype == np.float32:
        return [weight]
    return [weight, quantise(weight), np.concatenate([weight, weight[..., :1, :]], axis=-2)]


def _normal(rng: np.random.Generator, dtype: str, *shape: int, scale: float = 1) -> np.ndarray:
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))
