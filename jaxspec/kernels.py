"""Paged attention, local argmax and expert matmul, as functions of plain JAX or NumPy arrays.

They work inside `jax.jit`, where every option that is not an array must be static. They have no gradients. Activations
are float32, bfloat16 or float16, and indices have any integer dtype. A float64 array is rounded to float32, even with
`jax_enable_x64`. A wrong shape, dtype or option raises `OptionError`.

`kernels=` chooses the implementation, for JAX's default device:

- "auto" runs a Pallas kernel on an NVIDIA GPU of compute capability 8.0 or later, if it passes its self-check and
  serves the arguments. Otherwise XLA runs.
- "pallas" runs a Pallas kernel with no self-check, or raises `KernelError`.
- "pallas-interpret" does the same in Pallas's interpreters, which need no GPU.
- "xla" runs the reference implementation.
"""

import functools
import numbers
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxspec.errors import OptionError, brief
from jaxspec.numerics.quantization import Int8, Weight
from jaxspec.ops import pallas_backends
from jaxspec.ops.kernels import XLA, Kernels, backends_for, choose_kernels
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_array_rules, default_jax_settings

__all__ = ["expert_matmul", "local_argmax", "paged_attention", "write_pages"]

_CHOICES = ("auto", "xla", "pallas", "pallas-interpret")
_FLOATS = ("float32", "bfloat16", "float16")
_LARGEST = float(jnp.finfo(jnp.float32).max)


def write_pages(
    keys: ArrayLike,
    values: ArrayLike,
    pages: ArrayLike,
    page_table: ArrayLike,
    starts: ArrayLike,
    counts: ArrayLike | None = None,
) -> jax.Array:
    """Stores new tokens' keys and values in a paged KV cache, in the layout that `paged_attention` reads.

    This is one XLA scatter on every device, so it has no `kernels` option. It copies the cache unless it runs inside a
    `jax.jit` that donates `pages`. A token is dropped if its position is outside the page table or its page id is
    outside the cache, as -1 is. A value that is not finite makes attention NaN only for the queries that see it.

    Args:
        keys: [batch, width, kv_heads, dim], in the dtype of `pages`. Token i of a sequence is at position start + i.
        values: [batch, width, kv_heads, dim], in the dtype of `pages`.
        pages: [pages, 2, kv_heads, page_size, dim], the cache. Each page holds its keys and then its values.
        page_table: [batch, table_width]. Position p of sequence b is in page `page_table[b, p // page_size]`.
        starts: [batch], the position of each sequence's first new token.
        counts: [batch], how many of its `width` tokens are real. The rest are padding. By default all are real.

    Returns:
        The updated cache, shaped like `pages`.
    """
    check = _Arguments()
    pages = check.array("pages", pages, "pages, 2, kv_heads, page_size, dim", _FLOATS)
    keys = check.array("keys", keys, "batch, width, kv_heads, dim", (pages.dtype.name,))
    values = check.array("values", values, "batch, width, kv_heads, dim", (pages.dtype.name,))
    return _run(_write, keys, values, pages, *check.sequences(page_table, starts, counts))


def paged_attention(
    queries: ArrayLike,
    pages: ArrayLike,
    page_table: ArrayLike,
    starts: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    kernels: str = "auto",
) -> jax.Array:
    """Attends from each sequence's new tokens to its keys in a paged KV cache, which must already hold the new ones.

    Args:
        queries: [batch, width, heads, dim], in the dtype of `pages`. Query i of a sequence is at position start + i.
            Head h reads KV head h // (heads // kv_heads).
        pages: [pages, 2, kv_heads, page_size, dim], as `write_pages` fills it. A sequence's values must be finite,
            even before its window, but anything may be stored past its end.
        page_table: [batch, table_width], each sequence's page ids in order. An id outside the cache counts as the
            nearest one inside it. Entries past the sequence's end are ignored.
        starts: [batch], the position of each sequence's first query.
        counts: [batch], how many of its `width` queries are real, by default all. The sequence ends at start + count.
        scale: The scores are multiplied by this. The default is dim ** -0.5.
        window: If given, a query at position p sees nothing before p - window + 1.
        causal: If false, a query also sees the new tokens after it.
        kernels: "auto", "pallas", "pallas-interpret" or "xla", as the module's docstring explains.

    Returns:
        [batch, width, heads, dim] in the queries' dtype, with zeros for padding.
    """
    check = _Arguments()
    pages = check.array("pages", pages, "pages, 2, kv_heads, page_size, dim", _FLOATS)
    queries = check.array("queries", queries, "batch, width, heads, dim", (pages.dtype.name,))
    if (heads := check.sizes["heads"]) % (kv_heads := check.sizes["kv_heads"]):
        raise OptionError(f"queries must have a multiple of the {kv_heads} KV heads in pages, not {heads} heads.")
    return _run(
        _attend,
        queries,
        pages,
        *check.sequences(page_table, starts, counts),
        scale=check.sizes["dim"] ** -0.5 if scale is None else _positive("scale", scale),
        window=None if window is None else validation.integer("window", _static("window", window), 1),
        causal=validation.boolean("causal", _static("causal", causal)),
        kernel=_kernel("paged_attention", kernels),
    )


def local_argmax(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    scales: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    keys: ArrayLike | None = None,
    vocab_size: int | None = None,
    soft_cap: float | None = None,
    kernels: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Chooses a token for each row from the logits `x @ weights.T`. The Pallas kernels never store those logits.

    The token is the argmax of logits + temperature * Gumbel noise, which is a sample of softmax(logits / temperature).
    The noise depends only on the row's key and the token id. The lowest id wins a tie.

    Args:
        x: [rows, inputs], the hidden states.
        weights: [outputs, inputs], the LM head, in the dtype of `x` or in int8.
        scales: [outputs], for int8 weights only. Each output is multiplied by its scale.
        temperature: A number or [rows]. By default, and wherever it is 0 or an array's entry is negative, the choice
            is greedy.
        keys: [rows] keys from `jax.random.split`, or their uint32 [rows, 2] data. A temperature needs them, unless
            it is the number 0.
        vocab_size: Outputs from this one on are padding and are never chosen. The default is `outputs`.
        soft_cap: If given, each logit first becomes soft_cap * tanh(logit / soft_cap).
        kernels: "auto", "pallas", "pallas-interpret" or "xla", as the module's docstring explains.

    Returns:
        The token ids, int32 [rows], and their scores, float32 [rows]. A score is the token's logit plus its scaled
        noise. A row with a NaN logit gives id 0 and a score that is not finite.
    """
    check = _Arguments()
    x = check.array("x", x, "rows, inputs", _FLOATS)
    head = check.weights(weights, scales, "outputs", x.dtype)
    outputs = check.sizes["outputs"]
    if vocab_size is not None:
        outputs = validation.integer("vocab_size", _static("vocab_size", vocab_size), 1, outputs)
    return _run(
        _choose,
        x,
        head,
        *check.sampling(temperature, keys),
        vocab_size=outputs,
        soft_cap=None if soft_cap is None else _positive("soft_cap", soft_cap),
        kernel=_kernel("local_argmax", kernels),
    )


def expert_matmul(
    x: ArrayLike, weights: ArrayLike, expert_ids: ArrayLike, *, scales: ArrayLike | None = None, kernels: str = "auto"
) -> jax.Array:
    """Multiplies each row by its expert's matrix, as `weights[expert_ids[r]] @ x[r]`. Unused matrices are not read.

    Args:
        x: [rows, inputs], in any order. For top-k routing, repeat each token's row k times.
        weights: [experts, outputs, inputs], in the dtype of `x` or in int8.
        expert_ids: [rows], each row's expert. An id outside the stack, such as -1, gives a row of zeros.
        scales: [experts, outputs], for int8 weights only. Each output is multiplied by its scale.
        kernels: "auto", "pallas", "pallas-interpret" or "xla", as the module's docstring explains.

    Returns:
        float32 [rows, outputs].
    """
    check = _Arguments()
    x = check.array("x", x, "rows, inputs", _FLOATS)
    stack = check.weights(weights, scales, "experts, outputs", x.dtype)
    expert_ids = check.indices("expert_ids", expert_ids, "rows")
    return _run(_multiply, x, stack, expert_ids, kernel=_kernel("expert_matmul", kernels))


def _write(
    keys: jax.Array, values: jax.Array, pages: jax.Array, page_table: jax.Array, starts: jax.Array, counts: jax.Array
) -> jax.Array:
    tokens = jnp.arange(keys.shape[1])
    columns, offsets = jnp.divmod(starts[:, None] + tokens, pages.shape[3])
    page_ids = jnp.take_along_axis(page_table, columns, axis=1, mode="clip")
    is_stored = (tokens < counts[:, None]) & _in_range(columns, page_table.shape[1]) & _in_range(page_ids, len(pages))
    return XLA.write_pages(pages, keys, values, jnp.where(is_stored, page_ids, len(pages)), offsets)


def _attend(
    queries: jax.Array,
    pages: jax.Array,
    page_table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    kernel: Callable[..., jax.Array],
    **options: Any,
) -> jax.Array:
    page_table = jnp.clip(page_table, 0, len(pages) - 1)  # The Pallas kernels do not check their addresses.
    return kernel(queries, pages, page_table, starts, jnp.clip(counts, 0, queries.shape[1]), **options)


def _choose(
    x: jax.Array,
    head: Weight,
    temperature: jax.Array,
    keys: jax.Array,
    *,
    kernel: Callable[..., tuple[jax.Array, jax.Array]],
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    return kernel(x, head, jnp.broadcast_to(jnp.maximum(temperature, 0), len(x)), keys, **options)


def _multiply(x: jax.Array, stack: Weight, expert_ids: jax.Array, *, kernel: Callable[..., jax.Array]) -> jax.Array:
    experts, outputs, _ = jax.tree.leaves(stack)[0].shape
    # The kernels would give a row whose id is too large the place of another row.
    return kernel(x, stack, jnp.where(_in_range(expert_ids, experts), expert_ids, -1), outputs)


def _in_range(indices: jax.Array, size: int) -> jax.Array:
    return (indices >= 0) & (indices < size)


def _run(function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Runs a function as one program, so that a call outside `jax.jit` compiles only once for each shape."""
    with default_array_rules():
        return _jitted(function, tuple(options))(*arrays, **options)


@functools.cache
def _jitted(function: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    return jax.jit(function, static_argnames=static)


def _kernel(operation: str, choice: str) -> Callable[..., Any]:
    return _kernel_on(_default_device(), operation, validation.one_of("kernels", choice, _CHOICES))


def _default_device() -> jax.Device:
    """A traced array has no device, so the arguments cannot say where the call will run."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


@functools.cache
def _kernel_on(device: jax.Device, operation: str, choice: str) -> Callable[..., Any]:
    if choice == "pallas-interpret":
        return pallas_backends.without_fallback(operation, pallas_backends.installed(), interpret=True)
    if choice == "pallas":
        choose_kernels("pallas", device)  # This raises on a device that cannot run them.
        return pallas_backends.without_fallback(operation, backends_for(device), interpret=False)
    # The C++ kernels read packed weights and transposed keys, so a CPU runs XLA.
    return getattr(_checked_kernels(device) if choice == "auto" and device.platform == "gpu" else XLA, operation)


@functools.cache
def _checked_kernels(device: jax.Device) -> Kernels:
    """Runs the self-check in a new thread. It needs concrete results, and the caller's thread may be tracing."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(default_jax_settings()(choose_kernels), "auto", device).result()


def _static(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise OptionError(f"{name} must be known at compile time. Pass a Python value, or make it static in jax.jit.")
    return validation.to_python(value)


def _positive(name: str, value: Any) -> float:
    return validation.real(name, _static(name, value), 0, _LARGEST, above=True)


class _Arguments:
    """Converts one call's arrays to the kernels' dtypes, and checks that axes with the same name have the same size."""

    def __init__(self) -> None:
        self.sizes = {"2": 2}

    def array(self, name: str, value: Any, axes: str, dtypes: tuple[str, ...]) -> jax.Array:
        array = _as_array(name, value)
        if array.dtype.name not in dtypes:
            raise OptionError(f"{name} must have dtype {' or '.join(dtypes)}, not {array.dtype}.")
        return self._with_axes(name, array, axes)

    def indices(self, name: str, value: Any, axes: str) -> jax.Array:
        array = _as_array(name, value)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise OptionError(f"{name} must have an integer dtype, not {array.dtype}.")
        return self._with_axes(name, array.astype(jnp.int32), axes)

    def sequences(self, page_table: Any, starts: Any, counts: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        return (
            self.indices("page_table", page_table, "batch, table_width"),
            self.indices("starts", starts, "batch"),
            self.indices("counts", [self.sizes["width"]] * self.sizes["batch"] if counts is None else counts, "batch"),
        )

    def weights(self, weights: Any, scales: Any, output_axes: str, dtype: jnp.dtype) -> Weight:
        weights = self.array("weights", weights, f"{output_axes}, inputs", (dtype.name, "int8"))
        if (weights.dtype == jnp.int8) == (scales is None):
            raise OptionError(f"scales must be given for int8 weights and no others, and these are {weights.dtype}.")
        if scales is None:
            return weights
        return Int8(weights, self.array("scales", scales, output_axes, _FLOATS).astype(jnp.float32))

    def sampling(self, temperature: Any, keys: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the temperature, float32 [] or [rows], and the keys, uint32 [rows, 2]."""
        if is_number := temperature is None or isinstance(temperature, numbers.Real):
            temperature = validation.real("temperature", 0 if temperature is None else temperature, 0, _LARGEST)
        if keys is None:
            if not is_number or temperature:
                raise OptionError("keys must be given with a temperature, for example jax.random.split(key, rows).")
            keys = np.zeros((self.sizes["rows"], 2), np.uint32)
        elif isinstance(keys, jax.Array) and jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
            keys = jax.random.key_data(keys)
        temperature = _as_array("temperature", temperature)
        if jnp.issubdtype(temperature.dtype, jnp.integer):
            temperature = temperature.astype(jnp.float32)
        temperature = self.array("temperature", temperature, "rows" if temperature.ndim else "", _FLOATS)
        return temperature.astype(jnp.float32), self.array("keys", keys, "rows, 2", ("uint32",))

    def _with_axes(self, name: str, array: jax.Array, axes: str) -> jax.Array:
        names = axes.replace(",", "").split()
        found = dict(zip(names, array.shape, strict=False))
        if array.ndim != len(names) or any(self.sizes.get(axis, size) != size for axis, size in found.items()):
            known = ", ".join(f"{axis}={self.sizes[axis]}" for axis in names if axis in self.sizes and axis != "2")
            where = known and f" with {known}"
            raise OptionError(f"{name} must have shape [{axes}]{where}, not {list(array.shape)}.")
        if not array.size:
            raise OptionError(f"{name} must not be empty, but its shape is {list(array.shape)}.")
        self.sizes |= found
        return array


def _as_array(name: str, value: Any) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise OptionError(f"{name} must be an array of numbers, not {brief(value)}.") from error
    return array.astype(jnp.float32) if array.dtype == jnp.float64 else array
