"""Measures how much memory a device has free. All sizes are for one device."""

import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from jaxspec.distributed.devices import Devices
from jaxspec.errors import OptionError

# By default JAX takes 75% of a GPU's memory. It can take at most 97%, because CUDA itself needs the rest.
JAX_FRACTION, LARGEST_FRACTION = 0.75, 0.97
CGROUP_ROOT = Path("/sys/fs/cgroup")

_reservations: weakref.WeakSet["Reservation"] = weakref.WeakSet()


class Reservation:
    """Counts an engine's KV cache as used memory while this object lives, even before the cache is allocated."""

    def __init__(self, devices: Devices, size: int):
        self.devices, self.size, self.is_allocated = devices.local, size, False
        self.is_released = False  # A sleeping engine's cache does not count.
        _reservations.add(self)


class Memory(NamedTuple):
    """Describes the memory of the fullest device, in bytes."""

    total: int
    free: int  # `require` refuses anything larger than this.
    # On a GPU this equals `free`. On a CPU it is `free` less `reserved`, since unwritten cache pages still look free.
    unreserved: int
    reserved: int = 0  # The KV caches of this process's engines take this much.
    is_gpu: bool = False

    @classmethod
    def of(cls, devices: Devices) -> "Memory":
        by_device = [cls._of_device(device, len(devices.local)) for device in devices.local]
        fullest = min(by_device, key=lambda memory: memory.unreserved)
        total, free, unreserved = map(devices.min_over_processes, fullest[:3])
        return cls(total, free, unreserved, fullest.reserved, fullest.is_gpu)

    @classmethod
    def _of_device(cls, device: Any, count: int) -> "Memory":
        caches = [one for one in _reservations if device in one.devices and not one.is_released]
        reserved, stats = sum(cache.size for cache in caches), device.memory_stats() or {}
        if "bytes_limit" not in stats:
            total, free = (size // count for size in _host_memory())
            return cls(total, free, max(free - reserved, 0), reserved)
        planned = sum(cache.size for cache in caches if not cache.is_allocated)
        free = max(stats["bytes_limit"] - stats["bytes_in_use"] - planned, 0)
        return cls(stats["bytes_limit"], free, free, reserved, is_gpu=True)

    def require(self, needed: int, problem: str, advice: str) -> None:
        """Raises unless `needed` bytes are free. The message lists the ways to make room."""
        if needed <= self.free:
            return
        message = f"{problem}, but {self.free / 1e9:.2f} GB is free."
        if self.is_gpu:
            # JAX refuses to start if both of these variables are set, so the advice names the one in use.
            variable = "XLA_CLIENT_MEM_FRACTION"
            variable = variable if os.environ.get(variable) else "XLA_PYTHON_CLIENT_MEM_FRACTION"
            fraction = float(os.environ.get(variable) or JAX_FRACTION)
            if needed <= self.free + self.total * (LARGEST_FRACTION / fraction - 1):
                message += (
                    f" It would fit on the card, of which JAX takes only {fraction:.0%}: set "
                    f"{variable}={LARGEST_FRACTION} in the environment before JAX starts."
                )
            if self.reserved:
                message += f" Other engines hold {self.reserved / 1e9:.2f} GB for their caches until they are deleted."
        raise OptionError(f"{message} {advice}")


def _host_memory() -> tuple[int, int]:
    """Returns the total and the free bytes, within a container's limit."""
    host, limit_file = psutil.virtual_memory(), CGROUP_ROOT / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdecimal():
        return min(host.total, int(limit)), min(host.available, int(limit) - psutil.Process().memory_info().rss)
    return host.total, host.available
