"""Times each kernel with every backend, and at other tile sizes. Weights and keys never fit in the L2 cache."""

import contextlib
import functools
import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.random_engine import normal
from benchmarks.gpu.report import Figures, Report, Skipped
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec.config import PAGE_SIZE, pages_for
from jaxspec.numerics.quantization import Int8
from jaxspec.ops.norm_rope_write import HeadLayout
from jaxspec.ops.pallas_backends import OPERATIONS_OF

WIDTH = DEPTH + 1
SWEPT_BYTES = 2**29  # An H100's L2 cache holds a tenth of this.
MOST_CALLS = 128  # More would compile slowly. Only prompt chunks reach this, and they are bound by compute.
MOSAIC_PRODUCT = {"outputs": (64, 128), "inputs": (64, 128), "stages": (3, 4, 6)}
TRITON_PRODUCT = {"outputs": (64, 128), "inputs": (64, 128, 256), "stages": (3, 4)}
# The sweep tries every combination of these fields of a kernel's `Tiling`.
TILES = {
    ("mosaic", "paged_attention"): {"key_stages": (1, 2, 3), "value_stages": (1, 2), "programs": (132, 264, 528)},
    ("mosaic", "local_argmax"): MOSAIC_PRODUCT,
    ("mosaic", "expert_matmul"): MOSAIC_PRODUCT,
    ("triton", "paged_attention"): {"keys": (32, 64, 128), "warps": (4, 8), "stages": (2, 3, 5)},
    ("triton", "local_argmax"): TRITON_PRODUCT,
    ("triton", "expert_matmul"): TRITON_PRODUCT,
}


class Chain(NamedTuple):
    """Holds several calls that each depend on the last, so that XLA merges none and dispatch time does not count."""

    run: Callable[..., Any]  # This takes the kernel, and then the arrays.
    arrays: tuple[Any, ...]
    calls: int
    bytes_per_call: int


def compare(report: Report, setup: Setup) -> None:
    for operation, name, make_chain in _workloads(setup, is_sweep=False):
        chain = functools.cache(make_chain)
        for backend in [*(name for name, offered in OPERATIONS_OF.items() if operation in offered), "xla"]:
            report.run(f"{backend} {operation}, {name}", _time, setup, backend, operation, {}, chain)


def compare_other_attention(report: Report, setup: Setup) -> None:
    passes = [("a batch", [setup.context] * setup.batch, WIDTH), ("a chunk", [setup.context], setup.chunk_tokens)]
    for name, lengths, width in passes[:1] if setup.is_rehearsal else passes:
        for kind, options in setup.other_attention.items():
            chain = functools.cache(functools.partial(_attention, setup, lengths, width, **options))
            for backend in [*OPERATIONS_OF, "xla"]:
                report.run(
                    f"{backend} paged_attention, {kind}, {name}", _time, setup, backend, "paged_attention", {}, chain
                )


def measure(report: Report, setup: Setup) -> None:
    """Sweeps the backend that an engine would prefer."""
    for backend, (operation, name, make_chain) in itertools.product(setup.backends[:1], _workloads(setup, True)):
        chain, fields = functools.cache(make_chain), TILES[backend, operation]
        changes = [dict(zip(fields, values, strict=True)) for values in itertools.product(*fields.values())]
        for change in changes[:1] if setup.is_rehearsal else [{}, *changes]:
            case = f"{backend} {operation}, {name}, {change or 'the default'}"
            report.run(case, _time, setup, backend, operation, change, chain)


def _workloads(setup: Setup, is_sweep: bool) -> Iterator[tuple[str, str, Callable[[], Chain]]]:
    """Yields each operation with its inputs. A rehearsal takes one of each, and the sweep leaves out the rarer ones."""
    batch, context, chunk = setup.batch, setup.context, setup.chunk_tokens

    def some(usual: list, rarer: list) -> list:
        return usual[:1] if setup.is_rehearsal else usual if is_sweep else usual + rarer

    model = setup.model
    usual = {"heads": (model["num_attention_heads"], model["num_key_value_heads"]), "dim": model["head_dim"]}
    one_long = [16 * context] + [context] * (batch - 1)
    for name, lengths, width in some(
        [("one request", [context], WIDTH), ("a batch", [context] * batch, WIDTH)],
        [("a long request", one_long[:1], WIDTH), ("a batch with one", one_long, WIDTH), ("a chunk", [context], chunk)],
    ):
        yield "paged_attention", name, functools.partial(_attention, setup, lengths, width, **usual)
    for rows, is_int8 in some([(WIDTH, False), (batch * WIDTH, False)], [(1, True)]):
        yield "local_argmax", f"{rows} rows{', int8' * is_int8}", functools.partial(_argmax, setup, rows, is_int8)
    for tokens in some([WIDTH, chunk], [batch * WIDTH]):
        yield "expert_matmul", f"{tokens} tokens", functools.partial(_experts, setup, tokens)
    for tokens in [] if is_sweep else some([WIDTH, chunk], []):  # These kernels have no tile sizes.
        yield "norm_rope_write", f"{tokens} tokens", functools.partial(_cache_write, setup, tokens)
        yield "normalise", f"{tokens} tokens", functools.partial(_norm, setup, tokens)


def _attention(
    setup: Setup,
    lengths: list[int],
    width: int,
    *,
    heads: tuple[int, int],
    dim: int,
    has_sinks: bool = False,
    window: int | None = None,
    value_dim: int | None = None,
) -> Chain:
    """Each call has its own pages, as each layer of a model does. `heads` counts query heads and KV heads."""
    columns = np.array([pages_for(length + width) for length in lengths])
    page = 1 if value_dim else 2, heads[1], PAGE_SIZE, dim
    unseen = sum(max(length + 1 - window, 0) // PAGE_SIZE for length in lengths) if window else 0
    bytes_per_call = int(2 * (columns.sum() - unseen) * np.prod(page))
    calls = 2 if setup.is_rehearsal else min(max(SWEPT_BYTES // bytes_per_call, 16), MOST_CALLS)
    # The tables have the width of a long-context engine's, since the kernels choose their splits by that width.
    tables = np.zeros((calls, len(lengths), pages_for(setup.model["max_position_embeddings"])), np.int32)
    page_ids = np.random.default_rng(0).permutation(calls * columns.sum())
    tables[:, np.arange(tables.shape[2]) < columns[:, None]] = page_ids.reshape(calls, -1)

    def run(attend: Callable[..., jax.Array], queries: jax.Array, pages: jax.Array, tables: list) -> jax.Array:
        sinks = jnp.ones(heads[0]) if has_sinks else None
        options = {"scale": dim**-0.5, "window": window, "sinks": sinks, "value_dim": value_dim}
        for table in tables:
            output = attend(queries, pages, table, jnp.array(lengths), jnp.full(len(lengths), width), **options)
            # A latent's output is narrower than its queries, so one small launch passes a number of it on.
            queries = queries.at[0, 0, 0, 0].set(output[0, 0, 0, 0]) if value_dim else output
        return queries

    arrays = (
        normal(0, (len(lengths), width, heads[0], dim)),
        normal(1, (len(page_ids), *page)),
        [*map(jnp.array, tables)],
    )
    return Chain(run, arrays, calls, bytes_per_call)


def _cache_write(setup: Setup, tokens: int) -> Chain:
    """The data is small and stays in the L2 cache, as it does in a step. The time is mostly that of the launches."""
    heads, kv_heads, dim = (setup.model[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    layout, calls = HeadLayout.of(heads, kv_heads), 2 if setup.is_rehearsal else 32

    def run(write: Callable[..., Any], layers: list, pages: jax.Array, *shared: Any) -> Any:
        queries = [None] * calls
        for index, terms in enumerate(layers):
            queries[index], pages = write(terms, pages, *shared, layout=layout, dtype=pages.dtype, epsilon=1e-6)
        return queries, pages

    layers = [normal(call, (1, 1, tokens, layout.values.stop, dim)).astype(jnp.float32) for call in range(calls)]
    pages = normal(0, (pages_for(tokens), 2, kv_heads, PAGE_SIZE, dim))
    places, angles = jnp.divmod(jnp.arange(tokens)[None], PAGE_SIZE), jnp.ones((1, tokens, 1, dim // 2))
    return Chain(run, (layers, pages, places, (angles, angles), (jnp.ones(dim),) * 2), calls, layers[0].nbytes)


def _norm(setup: Setup, tokens: int) -> Chain:
    """The barriers keep XLA from fusing the calls, as the matmuls between a model's norms do."""
    size, calls = max(setup.model["hidden_size"], 128), 2 if setup.is_rehearsal else 32

    def run(normalise: Callable[..., jax.Array], x: jax.Array, gain: jax.Array) -> jax.Array:
        for _ in range(calls):
            x = jax.lax.optimization_barrier(normalise(x, 1e-6, gain))
        return x

    return Chain(run, (normal(0, (1, tokens, size)), jnp.ones(size)), calls, 2 * tokens * size)


def _argmax(setup: Setup, rows: int, is_int8: bool) -> Chain:
    hidden, vocab_size, calls = setup.model["hidden_size"], setup.model["vocab_size"], 2 if setup.is_rehearsal else 8

    def run(choose: Callable[..., Any], x: jax.Array, weight: Any, *sampling: jax.Array) -> jax.Array:
        for _ in range(calls):
            ids, scores = choose(x, weight, *sampling, vocab_size=vocab_size)
            x += (1e-9 * (scores + ids)[:, None]).astype(x.dtype)
        return x

    values = normal(1, (vocab_size, hidden)).astype(jnp.int8 if is_int8 else jnp.bfloat16)
    weight = Int8(values, jnp.ones(vocab_size)) if is_int8 else values
    arrays = normal(0, (rows, hidden)), weight, jnp.ones(rows), jnp.zeros((rows, 2), jnp.uint32)
    return Chain(run, arrays, calls, values.nbytes)


def _experts(setup: Setup, tokens: int) -> Chain:
    """On a GPU, the sizes are those of Qwen3-30B-A3B's gate and up projections. Each call has its own routing."""
    count, per_token, outputs, inputs, calls = (4, 2, 64, 64, 2) if setup.is_rehearsal else (128, 8, 1536, 2048, 8)
    routing = np.random.default_rng(0).random((calls, tokens, count)).argsort()[..., :per_token].reshape(calls, -1)

    def run(multiply: Callable[..., jax.Array], x: jax.Array, stacks: list, routing: list) -> jax.Array:
        for stack, experts in zip(stacks, routing, strict=True):
            x += (1e-9 * multiply(x, stack, experts, outputs).sum(axis=1, keepdims=True)).astype(x.dtype)
        return x

    stacks = [normal(1 + call, (count, outputs, inputs)) for call in range(calls)]
    arrays = normal(0, (tokens * per_token, inputs)), stacks, [*map(jnp.array, routing)]
    return Chain(run, arrays, calls, int(np.mean([len(set(one)) for one in routing]) * 2 * outputs * inputs))


def _time(setup: Setup, backend: str, operation: str, change: dict[str, int], make: Callable[[], Chain]) -> Figures:
    kernel, chain = setup.kernel(backend, operation), make()
    jax.clear_caches()
    try:
        with _changed_tiling(backend, operation, change) if change else contextlib.nullcontext():
            run = jax.jit(functools.partial(chain.run, kernel)).lower(*chain.arrays).compile()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Triton raises the first, and Mosaic the second.
        if not change or not any(text in str(error) for text in ("RESOURCE_EXHAUSTED", "exceeds available shared")):
            raise
        raise Skipped("the tile needs too much shared memory") from None
    (rounds, runs), times = (1, 1) if setup.is_rehearsal else (8, 4), []
    for _ in range(rounds):
        began = time.perf_counter()
        jax.block_until_ready([run(*chain.arrays) for _ in range(runs)])
        times.append((time.perf_counter() - began) / (runs * chain.calls))
    return {"microseconds": 1e6 * min(times), "gigabytes_per_second": chain.bytes_per_call / min(times) / 1e9}


def _changed_tiling(backend: str, operation: str, change: dict[str, int]) -> Any:
    module = importlib.import_module(f"jaxspec.pallas_kernels.{backend}.{operation}")
    default = module.choose_tiling
    return mock.patch.object(module, "choose_tiling", lambda *args: default(*args)._replace(**change))
