"""The native kernels as functions of JAX arrays. `jaxspec.ops` defines what each one computes."""

import contextlib
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.cpu_kernels import library


def allocate(shape: tuple[int, ...], dtype: np.dtype, *, instruction_set: str) -> jax.Array:
    """An array that takes no memory until it is written. On a CPU, `lax.empty` fills its result with zeros."""
    return jax.ffi.ffi_call(library.handler_name("allocate", instruction_set), jax.ShapeDtypeStruct(shape, dtype))()


def pack(weight: np.ndarray, *, instruction_set: str) -> np.ndarray:
    """[..., outputs, inputs] to [..., panels, inputs, panel width], in aligned memory that JAX adopts as it is."""
    native = library.load(instruction_set)
    (*stacked, outputs, inputs), width = weight.shape, native.panel_width()
    shape = (*stacked, -(-outputs // width), inputs, width)
    memory = mmap.mmap(-1, math.prod(shape) * weight.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages stream faster, where the system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    packed, weight = np.frombuffer(memory, weight.dtype).reshape(shape), np.ascontiguousarray(weight)
    for index in np.ndindex(*stacked):
        native.pack_panels(weight[index].ctypes.data, outputs, inputs, weight.itemsize, packed[index].ctypes.data)
    return packed


def take_rows(packed: jax.Array, rows: jax.Array, *, instruction_set: str) -> jax.Array:
    """Native because XLA, inside a loop, widens a whole 16-bit table before it gathers from it."""
    result = jax.ShapeDtypeStruct((*rows.shape, packed.shape[1]), jnp.float32)
    return jax.ffi.ffi_call(library.handler_name("take_rows", instruction_set), result)(packed, rows)


def matmul(x: jax.Array, packed: jax.Array, outputs: int, *, instruction_set: str) -> jax.Array:
    result = jax.ShapeDtypeStruct((x.shape[0], outputs), jnp.float32)
    return jax.ffi.ffi_call(library.handler_name("matmul", instruction_set), result)(x, packed)


def expert_matmul(
    x: jax.Array, packed: jax.Array, experts: jax.Array, outputs: int, *, instruction_set: str
) -> jax.Array:
    result = jax.ShapeDtypeStruct((x.shape[0], outputs), jnp.float32)
    return jax.ffi.ffi_call(library.handler_name("expert_matmul", instruction_set), result)(x, packed, experts)


def local_argmax(
    x: jax.Array,
    packed: jax.Array,
    temperatures: jax.Array,
    keys: jax.Array,
    *,
    vocab_size: int,
    soft_cap: float | None = None,
    token_ids: jax.Array | None = None,
    instruction_set: str,
) -> tuple[jax.Array, jax.Array]:
    results = [jax.ShapeDtypeStruct(x.shape[:1], dtype) for dtype in (jnp.int32, jnp.float32)]
    ids, scores = jax.ffi.ffi_call(library.handler_name("argmax", instruction_set), results)(
        x,
        packed,
        temperatures,
        keys,
        np.zeros(0, np.int32) if token_ids is None else token_ids,
        outputs=np.int64(vocab_size if token_ids is None else len(token_ids)),
        vocab_size=np.int64(vocab_size),
        soft_cap=np.float32(soft_cap or 0),
    )
    return ids, scores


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
    instruction_set: str,
) -> jax.Array:
    result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    arrays = queries, pages, page_table, starts, counts, np.zeros(0, np.int32) if anchors is None else anchors
    return jax.ffi.ffi_call(library.handler_name("attention", instruction_set), result)(
        *arrays, scale=np.float32(scale), window=np.int64(window or 0), causal=causal
    )
