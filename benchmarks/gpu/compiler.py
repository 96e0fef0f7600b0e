"""Compiles for NVIDIA cards with XLA's own compiler, on a machine that has none."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from flax import nnx
from jax.experimental import topologies

from jaxspec.layers.weights import Matrix, split_of


class Card(NamedTuple):
    major: int  # This is the major compute capability.
    cores: int
    shared_memory: int  # A block may use this many bytes.
    memory: int


CARDS = {
    "NVIDIA A100": Card(8, 108, 166912, 80 * 10**9),
    "NVIDIA H100": Card(9, 132, 232448, 80 * 10**9),
    "NVIDIA H200": Card(9, 132, 232448, 141 * 10**9),
}
TRITON_KERNELS = "paged_attention|merge_splits|local_argmax|expert_matmul"


class Build(NamedTuple):
    compiled: jax.stages.Compiled
    spilled_bytes: dict[str, int]  # The keys are the names of the Pallas kernels, of both backends.
    registers: dict[str, int]  # Each thread uses this many.


def abstract(plan):
    """Returns the plan's module, with the shapes of one device's bfloat16 weights in place of arrays."""
    for _, variable in nnx.iter_graph(plan.module):
        if isinstance(variable, nnx.Variable):
            shape = split.shard_shape(variable.shape) if (split := split_of(variable)) else variable.shape
            dtype = jax.numpy.bfloat16 if isinstance(variable, Matrix) else variable.dtype
            dtype = variable.get_metadata().get("held_as", dtype)
            variable.set_value(jax.ShapeDtypeStruct(shape, dtype))
    return plan.module


def find_ptxas():
    spec = importlib.util.find_spec("nvidia")
    from_wheel = [
        path
        for folder in (spec.submodule_search_locations if spec else ())
        for path in Path(folder).glob("*/bin/ptxas")
    ]
    return from_wheel[0] if from_wheel else shutil.which("ptxas")


def abstract_devices(card, count=1):
    """Returns compile-only devices that describe this card, which need not be installed."""
    major, cores, shared, memory = CARDS[card]
    properties = {
        "core_count": cores,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "l2_cache_size": 40 * 10**6,
        "memory_bandwidth": 2 * 10**12,
        "device_memory_size": memory,
    }
    info = " ".join(f"{name}: {value}" for name, value in properties.items())
    info += ' driver_version: "13.0.0" runtime_version: "13.0.0"'  # Below 12.3, XLA keeps cuBLAS out of CUDA graphs.
    info += f" cuda_compute_capability {{ major: {major} }}"
    config = f'platform_name: "CUDA" device_description_str: "{card}" gpu_device_info {{ {info} }}'
    jax.devices()  # This loads the CUDA plugin.
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=f"1x1x{count}").devices


def build(card, jitted, args, dump, mesh=None):
    """Compiles for the card, and counts Pallas kernels' registers and spills. Unsharded arguments are replicated."""
    replicated = jax.NamedSharding(mesh or jax.sharding.Mesh(abstract_devices(card), ("x",)), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or replicated), args)
    device = jax.sharding.AbstractDevice(device_kind=card, num_cores=None, platform="cuda")
    abstract_mesh = mesh.abstract_mesh if mesh else jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(abstract_mesh), _new_kernel_hashes():
        lowered = jitted.trace(*args).lower(lowering_platforms=("cuda",))
    mosaic_dump = dump / "mosaic"
    mosaic_dump.mkdir(exist_ok=True)
    with (
        mock.patch("jax._src.compilation_cache.is_cache_used", return_value=False),  # A cache hit would dump no PTX.
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=str(mosaic_dump), MOSAIC_GPU_DUMP_PTXAS="1"),
    ):
        compiled = lowered.compile({"xla_dump_to": str(dump), "xla_dump_emitter_re": "ptx"})

    # Mosaic GPU runs ptxas itself.
    logs = {path.stem: path.read_text() for path in mosaic_dump.glob("*.ptxas")} | _triton_logs(card, dump)
    spilled = {name: int(re.search(r"(\d+) bytes spill stores", log)[1]) for name, log in logs.items()}
    registers = {name: int(re.search(r"Used (\d+) registers", log)[1]) for name, log in logs.items()}
    return Build(compiled, spilled, registers)


def _new_kernel_hashes():
    """Mosaic GPU compiles a kernel once in a process, by its hash, so a second build would get no report from ptxas."""
    sha256, salt = hashlib.sha256, os.urandom(16)
    return mock.patch("hashlib.sha256", lambda data=b"", **options: sha256(salt + data, **options))


def _triton_logs(card, dump):
    """Runs ptxas on the PTX that XLA dumped, and returns its report on each Triton kernel."""
    logs = {}
    for path in dump.glob("*.ptx"):
        if re.search(rf"\.entry ({TRITON_KERNELS})", code := path.read_text()):
            architecture = re.search(r"\.target (\w+)", code)[1]
            assert architecture.startswith(f"sm_{CARDS[card].major}0")
            command = [find_ptxas(), "-v", "-arch", architecture, path, "-o", path.with_suffix(".cubin")]
            log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            logs |= dict(re.findall(rf"properties for ((?:{TRITON_KERNELS})\w*)\n(.*\n.*)", log))
    return logs
