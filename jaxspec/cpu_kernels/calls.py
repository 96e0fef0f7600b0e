"""The native kernels as functions of JAX arrays. `jaxspec.ops` has the reference for each one."""

import contextlib
import dataclasses
import math
import mmap
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.cpu_kernels import library
from jaxspec.numerics.groups import LARGEST_GROUP, Grouped, powers_of_two, round_scales, static
from jaxspec.numerics.quantization import Weight, values_and_scales

FP4_ZERO = np.uint8(12)  # The kernels turn an FP4 code into twice its value plus this zero point.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupPanels:
    """A `Grouped` weight in the layout that grouped_matmul.h describes."""

    words: Any  # uint32 [..., panels, groups, 1 + words of codes, panel width]
    order: Any
    inputs: int = static()
    terms: int = static()
    is_fp4: bool = static()


Packed = Weight | GroupPanels


def allocate(shape: tuple[int, ...], dtype: np.dtype, *, instruction_set: str) -> jax.Array:
    """Returns an array that takes no memory until it is written. On a CPU, `lax.empty` would fill it with zeros."""
    return jax.ffi.ffi_call(library.handler_name("allocate", instruction_set), jax.ShapeDtypeStruct(shape, dtype))()


def map_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages stream faster, where the system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def pack(weight: np.ndarray, *, instruction_set: str) -> np.ndarray:
    """Repacks [..., outputs, inputs] as [..., panels, inputs, panel width], aligned so that JAX need not copy it."""
    native = library.load(instruction_set)
    (*stacked, outputs, inputs), width = weight.shape, native.panel_width()
    shape = (*stacked, -(-outputs // width), inputs, width)
    memory = map_memory(math.prod(shape) * weight.itemsize)
    packed, weight = np.frombuffer(memory, weight.dtype).reshape(shape), np.ascontiguousarray(weight)
    for index in np.ndindex(*stacked):
        native.pack_panels(weight[index].ctypes.data, outputs, inputs, weight.itemsize, packed[index].ctypes.data)
    return packed


def unpack(packed: np.ndarray, outputs: int, *, instruction_set: str) -> np.ndarray:
    """Undoes `pack`, and drops the rows with which it would pad a weight of this many outputs."""
    *stacked, panels, inputs, width = packed.shape
    # NumPy copies its own types several times as fast as bfloat16.
    rows = packed.view(f"u{packed.itemsize}").mT.reshape(*stacked, panels * width, inputs).view(packed.dtype)
    return rows[..., : panels * width - -outputs % width, :]


def pack_groups(weight: Grouped, terms: int, *, instruction_set: str) -> GroupPanels:
    weight = weight.regrouped(LARGEST_GROUP)
    scales, zeros = (powers_of_two(weight.scales) / 2, FP4_ZERO) if weight.is_mxfp4 else (weight.scales, weight.zeros)
    headers = round_scales(scales).view(np.uint32) | zeros
    codes = np.ascontiguousarray(weight.codes).view(np.uint32).reshape(*headers.shape, -1)
    words = np.concatenate([headers[..., None], codes], axis=-1)
    panels = pack(words.reshape(*words.shape[:-2], -1), instruction_set=instruction_set)
    panels = panels.reshape(*panels.shape[:-2], *words.shape[-2:], -1)
    return GroupPanels(panels, weight.order, weight.shape[-1], terms, weight.is_mxfp4)


def search_groups(weights: np.ndarray, *, instruction_set: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (count, size), weights = weights.shape, np.ascontiguousarray(weights, np.float32)
    results = np.empty((count, size // 2), np.uint8), np.empty(count, np.float32), np.empty(count, np.uint8)
    library.load(instruction_set).search_groups(weights.ctypes.data, count, size, *(one.ctypes.data for one in results))
    return results


def take_rows(packed: Packed, rows: jax.Array, *, instruction_set: str) -> jax.Array:
    """Looks up rows. This is native because inside a loop, XLA upcasts a whole 16-bit matrix before it gathers."""
    operands, group_format = _operands(packed)
    inputs = packed.inputs if isinstance(packed, GroupPanels) else operands[0].shape[1]
    vectors = _call("take_rows", instruction_set, (*rows.shape, inputs))(*operands, rows, format=group_format)
    order = getattr(packed, "order", None)
    return vectors if order is None else vectors[..., jnp.argsort(order)]


def matmul(x: jax.Array, packed: Packed, outputs: int, *, instruction_set: str) -> jax.Array:
    operands, group_format = _operands(packed)
    return _call("matmul", instruction_set, (len(x), outputs))(_ordered(x, packed), *operands, format=group_format)


def expert_matmul(x: jax.Array, packed: Packed, experts: jax.Array, outputs: int, *, instruction_set: str) -> jax.Array:
    operands, group_format = _operands(packed)
    multiply = _call("expert_matmul", instruction_set, (len(x), outputs))
    return multiply(_ordered(x, packed), *operands, experts, format=group_format)


def local_argmax(
    x: jax.Array,
    packed: Packed,
    temperatures: jax.Array,
    keys: jax.Array,
    *,
    vocab_size: int,
    soft_cap: float | None = None,
    token_ids: jax.Array | None = None,
    instruction_set: str,
) -> tuple[jax.Array, jax.Array]:
    results = [jax.ShapeDtypeStruct(x.shape[:1], dtype) for dtype in (jnp.int32, jnp.float32)]
    operands, group_format = _operands(packed)
    ids, scores = jax.ffi.ffi_call(library.handler_name("argmax", instruction_set), results)(
        _ordered(x, packed),
        *operands,
        temperatures,
        keys,
        _optional(token_ids, np.int32),
        format=group_format,
        outputs=np.int64(vocab_size if token_ids is None else len(token_ids)),
        vocab_size=np.int64(vocab_size),
        soft_cap=np.float32(soft_cap or 0),
    )
    return ids, scores


def top_two(
    logits: jax.Array, temperatures: jax.Array, keys: jax.Array, *, instruction_set: str
) -> tuple[jax.Array, ...]:
    shape = logits.shape[:-1]
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)]
    call = jax.ffi.ffi_call(library.handler_name("top_two", instruction_set), results)
    return tuple(call(logits, jnp.broadcast_to(temperatures, shape), jnp.broadcast_to(keys, (*shape, 2))))


def paged_attention(
    queries: jax.Array,
    pages: jax.Array,
    page_table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    anchors: jax.Array | None = None,
    causal: bool = True,
    sinks: jax.Array | None = None,
    value_dim: int | None = None,
    instruction_set: str,
) -> jax.Array:
    arrays = queries, pages, page_table, starts, counts, _optional(anchors, np.int32), _optional(sinks, np.float32)
    attend = _call("attention", instruction_set, (*queries.shape[:3], value_dim or queries.shape[3]))
    return attend(*arrays, scale=np.float32(scale), window=np.int64(window or 0), causal=causal)


def write_pages(pages: jax.Array, *kv_and_indices: jax.Array, instruction_set: str) -> jax.Array:
    return _call("write_pages", instruction_set, pages.shape, input_output_aliases={0: 0})(pages, *kv_and_indices)


def normalise(x: jax.Array, epsilon: float, gain: jax.Array | None = None, *, instruction_set: str) -> jax.Array:
    return _call("normalise", instruction_set, x.shape)(x, _optional(gain, np.float32), epsilon=np.float32(epsilon))


def gate(gate_up: jax.Array, activation: Callable, *, instruction_set: str) -> jax.Array:
    shape, is_gelu = (*gate_up.shape[:-1], gate_up.shape[-1] // 2), (jax.nn.silu, jax.nn.gelu).index(activation) == 1
    return _call("gate", instruction_set, shape)(gate_up, gelu=is_gelu)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, *, instruction_set: str) -> jax.Array:
    return _call("rotate", instruction_set, x.shape)(x, cos, sin) if cos.size else x


def _call(handler: str, instruction_set: str, shape: tuple[int, ...], **options: Any) -> Callable[..., jax.Array]:
    """Returns the FFI call for a handler that has one float32 result."""
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(library.handler_name(handler, instruction_set), result, **options)


def _operands(packed: Packed) -> tuple[tuple[Any, Any], dict[str, Any]]:
    """Returns the two arrays and the `GroupFormat` of bindings.cc, which is how a handler takes any weight."""
    if isinstance(packed, GroupPanels):
        return (packed.words, _optional(None, np.float32)), {"terms": np.int64(packed.terms), "is_fp4": packed.is_fp4}
    values, scales = values_and_scales(packed)
    return (values, _optional(scales, np.float32)), {"terms": np.int64(0), "is_fp4": False}


def _ordered(x: jax.Array, packed: Packed) -> jax.Array:
    order = getattr(packed, "order", None)
    return x if order is None else x[:, order]


def _optional(array: jax.Array | None, dtype: type) -> Any:
    """Replaces None with an empty array, which the handlers read as a missing argument."""
    return np.zeros(0, dtype) if array is None else array
