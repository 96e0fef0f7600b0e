"""Times the kernels at other tile sizes. Each timing reads many times as much data as the L2 cache holds."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.random_engine import normal
from benchmarks.gpu.report import Figures, Report, Skipped
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec.config import PAGE_SIZE, pages_for
from jaxspec.pallas_kernels.triton import local_argmax, paged_attention

WIDTH = DEPTH + 1
SWEPT_BYTES = 2**29  # An H100's L2 cache holds a tenth of this.


def measure(report: Report, setup: Setup) -> None:
    def some(values: list) -> list:
        return values[:2] if setup.is_rehearsal else values

    attention = itertools.product((32, 64, 128), (4, 8), (2, 3, 5))
    changes = some([{}, *(dict(zip(("keys", "warps", "stages"), one, strict=True)) for one in attention)])
    for batch, context in some([(1, setup.context), (setup.batch, setup.context), (1, 16 * setup.context)]):
        inputs = functools.cache(functools.partial(_attention, setup, batch, context))
        for change in changes:
            name = f"attention, {batch} x {context} keys, {change or 'the default'}"
            report.run(name, _time, paged_attention, change, inputs)

    argmax = itertools.product((64, 128), (64, 128, 256), (3, 4))
    changes = some([{}, *(dict(zip(("outputs", "inputs", "stages"), one, strict=True)) for one in argmax)])
    for rows in WIDTH, setup.batch * WIDTH:
        inputs = functools.cache(functools.partial(_argmax, setup, rows))
        for change in changes:
            report.run(f"local argmax, {rows} rows, {change or 'the default'}", _time, local_argmax, change, inputs)


def _attention(setup: Setup, batch: int, context: int) -> tuple:
    """Returns a chain of attention calls, its arguments, the number of calls, and the bytes that each reads.

    Each call has its own pages, as each layer of a model does.
    """
    heads, kv_heads, dim = (setup.model[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    columns, page = pages_for(context + WIDTH), (2, kv_heads, PAGE_SIZE, dim)
    bytes_per_call = batch * columns * 2 * int(np.prod(page))
    calls = 2 if setup.is_rehearsal else max(SWEPT_BYTES // bytes_per_call, 16)
    tables = np.random.default_rng(0).permutation(calls * batch * columns).reshape(calls, batch, columns)
    # The tables have the width of a long-context engine's, since the kernel chooses its splits by that width.
    tables = np.pad(tables, ((0, 0), (0, 0), (0, pages_for(setup.model["max_position_embeddings"]) - columns)))

    def chain(queries: jax.Array, pages: jax.Array, tables: list[jax.Array]) -> jax.Array:
        lengths = jnp.full(batch, context), jnp.full(batch, WIDTH)
        for table in tables:
            queries = setup.kernels.paged_attention(queries, pages, table, *lengths, scale=dim**-0.5)
        return queries

    arrays = (
        normal(0, (batch, WIDTH, heads, dim)),
        normal(1, (calls * batch * columns, *page)),
        [*map(jnp.asarray, tables)],
    )
    return chain, arrays, calls, bytes_per_call


def _argmax(setup: Setup, rows: int) -> tuple:
    """Returns the same four values as `_attention`, for a chain of argmax calls over the LM head."""
    hidden, vocab_size, calls = setup.model["hidden_size"], setup.model["vocab_size"], 2 if setup.is_rehearsal else 16

    def chain(x: jax.Array, weight: jax.Array) -> jax.Array:
        for _ in range(calls):
            greedy = jnp.zeros(rows), jnp.zeros((rows, 2), jnp.uint32)
            _, scores = setup.kernels.local_argmax(x, weight, *greedy, vocab_size=vocab_size)
            x += (1e-6 * scores[:, None]).astype(x.dtype)  # Each call depends on the last, so XLA merges none.
        return x

    return chain, (normal(0, (rows, hidden)), normal(1, (vocab_size, hidden))), calls, 2 * vocab_size * hidden


def _time(module: Any, change: dict[str, int], inputs: Callable[[], tuple]) -> Figures:
    """Times one call with a changed tiling. The calls are chained in one program, so dispatch time does not count."""
    chain, arrays, calls, bytes_per_call = inputs()
    default_tiling = module.choose_tiling
    jax.clear_caches()
    try:
        with mock.patch.object(module, "choose_tiling", lambda *args: default_tiling(*args)._replace(**change)):
            run = jax.jit(chain).lower(*arrays).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or not change:
            raise
        raise Skipped("the tile needs too much shared memory") from None
    times = []
    for _ in range(8):
        began = time.perf_counter()
        jax.block_until_ready([run(*arrays) for _ in range(4)])
        times.append((time.perf_counter() - began) / (4 * calls))
    return {"microseconds": 1e6 * min(times), "gigabytes_per_second": bytes_per_call / min(times) / 1e9}
