"""The head norms, RoPE and the KV cache write in one launch, in place on the cache.

A program takes one token, and either one query head or the key and the value of one KV head. It holds a head in parts:
the two halves that RoPE pairs, and the rest.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.pallas_kernels.mosaic.backend import WGMMA_DTYPES, Ref, launch
from jaxspec.pallas_kernels.mosaic.vectors import SHORTEST_VECTOR, load_vector

Parts = Sequence[jax.Array]


def serves(terms: jax.Array, pages: jax.Array, places: Any, angles: Any, *gains: Any, **options: Any) -> bool:
    dim, pairs = terms.shape[-1], angles[0].shape[-1]
    return pages.dtype in WGMMA_DTYPES and dim in range(64, 513, 64) and pairs % SHORTEST_VECTOR == 0


@functools.partial(jax.jit, static_argnames=("layout", "dtype", "epsilon", "normalise_values", "interpret"))
def norm_rope_write(
    terms: jax.Array,
    pages: jax.Array,
    places: tuple[jax.Array, jax.Array],
    angles: tuple[jax.Array, jax.Array],
    gains: tuple[jax.Array | None, jax.Array | None] = (None, None),
    *,
    layout: tuple[range, range, range],
    dtype: jnp.dtype,
    epsilon: float = 0,
    normalise_values: bool = False,
    interpret: bool = False,
) -> tuple[jax.Array | None, jax.Array]:
    """See `jaxspec.ops.norm_rope_write.norm_rope_write`."""
    (_, batch, width, _, dim), heads, kv_heads = terms.shape, len(layout[0]), len(layout[1])
    pages_ref = jax.new_ref(pages)
    queries = launch(
        functools.partial(_kernel, pages_ref, layout=layout, epsilon=epsilon, normalise_values=normalise_values),
        name="norm_rope_write",
        grid={"sequence": batch, "token": width, "head": heads + kv_heads},
        results=[jax.ShapeDtypeStruct((batch, width, heads, dim), dtype)] if heads else [],
        interpret=interpret,
    )(terms, places, angles if angles[0].size else (), gains)
    return queries[0] if heads else None, jax.freeze(pages_ref)


def _kernel(
    pages_ref: Ref,
    terms_ref: Ref,
    place_refs: tuple[Ref, Ref],
    angle_refs: tuple[Ref, ...],
    gain_refs: tuple[Ref | None, Ref | None],
    queries_ref: Ref | None = None,
    *,
    layout: tuple[range, range, range],
    epsilon: float,
    normalise_values: bool,
) -> None:
    sequence, token, head = (lax.axis_index(axis) for axis in ("sequence", "token", "head"))
    (query_heads, key_heads, value_heads), dim, dtype = layout, terms_ref.shape[-1], pages_ref.dtype
    pairs = angle_refs[0].shape[-1] if angle_refs else 0
    columns = [pl.ds(first, size) for first, size in [(0, pairs), (pairs, pairs), (2 * pairs, dim - 2 * pairs)] if size]

    def load(ref: Ref) -> Parts:
        return [load_vector(ref.at[part]).astype(jnp.float32) for part in columns]

    def rounded(parts: Parts) -> Parts:
        return [part.astype(dtype).astype(jnp.float32) for part in parts]

    def load_head(heads: range, index: jax.Array) -> Parts:
        place = sequence, token, heads.start + heads.step * index
        terms = [load(terms_ref.at[term, *place]) for term in range(terms_ref.shape[0])]
        return rounded([functools.reduce(jnp.add, part) for part in zip(*terms, strict=True)])

    def store(parts: Parts, ref: Ref) -> None:
        def join(joined: Ref) -> None:  # A store to global memory must fill whole cache lines, and a part may not.
            for part, values in zip(columns, parts, strict=True):
                joined[part] = values.astype(dtype)
            ref[...] = load_vector(joined)

        pl.run_scoped(join, plgpu.SMEM((dim,), dtype))

    def normalise(parts: Parts, gain_ref: Ref | None = None) -> Parts:
        scale = lax.rsqrt(sum((part * part).sum() for part in parts) / dim + epsilon)
        parts = [part * scale for part in parts]
        if gain_ref is not None:
            parts = [part * gain for part, gain in zip(parts, load(gain_ref), strict=True)]
        return rounded(parts)

    def prepare(parts: Parts, gain_ref: Ref | None) -> Parts:
        parts = parts if gain_ref is None else normalise(parts, gain_ref)
        if not pairs:
            return parts
        (first, second, *rest), (cos, sin) = parts, (load_vector(ref.at[sequence, token, 0]) for ref in angle_refs)
        return [first * cos - second * sin, second * cos + first * sin, *rest]

    if queries_ref is not None:

        @pl.when(head < len(query_heads))
        def _() -> None:
            store(prepare(load_head(query_heads, head), gain_refs[0]), queries_ref.at[sequence, token, head])

    kv_head, (page_id, offset) = head - len(query_heads), (ref[sequence, token] for ref in place_refs)

    @pl.when((kv_head >= 0) & (page_id < pages_ref.shape[0]))
    def _() -> None:
        keys, values = prepare(load_head(key_heads, kv_head), gain_refs[1]), load_head(value_heads, kv_head)
        values = normalise(values) if normalise_values else values
        # As in `write_pages`, a non-finite value is stored as 0, and its key as NaN.
        are_finite = [jnp.abs(part) < jnp.inf for part in values]
        for index, (parts, otherwise) in enumerate([(keys, jnp.nan), (values, 0)]):
            marked = [jnp.where(finite, part, otherwise) for finite, part in zip(are_finite, parts, strict=True)]
            store(marked, pages_ref.at[page_id, index, kv_head, offset])
