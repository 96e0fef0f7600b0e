"""Launches a Mosaic GPU kernel, or runs it in the interpreter, which JAX has from version 0.11.2."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
WARPGROUP = "warpgroup"  # This names the axis of a program's warpgroups, if it has several.
WGMMA_ROWS = 64  # The left operand of Hopper's matmul instruction has a multiple of this many rows.
WGMMA_DTYPES = (jnp.dtype("bfloat16"), jnp.dtype("float16"))  # It has no exact product for float32.


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    grid: Mapping[str, int],
    results: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
    interpret: bool,
) -> Callable[..., Any]:
    """Returns a function that runs `warpgroups` warpgroups of 128 threads for each point of the grid.

    The kernel gets its arguments and its results in global memory, and then its scratch buffers. It reads its place in
    the grid with `lax.axis_index`. In the interpreter, a data race raises an error.
    """
    call = plgpu.kernel(
        kernel,
        out_type=tuple(results),
        scratch_types=tuple(scratch),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name=WARPGROUP if warpgroups > 1 else None,
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,  # type: ignore[attr-defined]
    )

    def call_and_check(*args: Any) -> Any:
        outputs = call(*args)
        io_callback(lambda: _raise_after_race(name), None, ordered=True)
        return outputs

    # From JAX 0.12 the interpreter raises the error itself. Before that, it only prints the race.
    return call_and_check if interpret and jax.__version_info__ < (0, 12) else call


def _raise_after_race(name: str) -> None:
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    if gpu_callbacks.get_races().races_found:
        raise RuntimeError(f"RACE DETECTED in the kernel {name}. The interpreter has printed the two accesses.")
