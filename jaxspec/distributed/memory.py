"""Measures how much memory a device has free. All sizes are for one device."""

import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from jaxspec.distributed.devices import Devices
from jaxspec.errors import OptionError

JAX_FRACTION, LARGEST_FRACTION = 0.75, 0.97  # JAX takes the first of a GPU by default. CUDA itself needs the last 3%.
CONTAINER = Path("/sys/fs/cgroup")

_reservations: weakref.WeakSet["Reservation"] = weakref.WeakSet()


class Reservation:
    """Counts an engine's pool as used for as long as this object lives, although a pool is allocated on first use."""

    def __init__(self, devices: Devices, size: int):
        self.devices, self.size, self.is_allocated = devices.local, size, False
        _reservations.add(self)


class Memory(NamedTuple):
    """The bytes of the fullest device."""

    total: int
    free: int  # Anything larger is refused.
    unreserved: int  # A CPU commits a pool's pages only as they are written, so there this is less than `free`.
    reserved: int = 0  # The pools of this process's engines take this much.
    is_gpu: bool = False

    @classmethod
    def of(cls, devices: Devices) -> "Memory":
        each = [cls._of_one(device, len(devices.local)) for device in devices.local]
        fullest = min(each, key=lambda memory: memory.unreserved)
        total, free, unreserved = map(devices.least, fullest[:3])
        return cls(total, free, unreserved, fullest.reserved, fullest.is_gpu)

    @classmethod
    def _of_one(cls, device: Any, count: int) -> "Memory":
        pools = [reservation for reservation in _reservations if device in reservation.devices]
        reserved, stats = sum(pool.size for pool in pools), device.memory_stats() or {}
        if "bytes_limit" not in stats:
            total, free = (size // count for size in _host_memory())
            return cls(total, free, max(free - reserved, 0), reserved)
        planned = sum(pool.size for pool in pools if not pool.is_allocated)
        free = max(stats["bytes_limit"] - stats["bytes_in_use"] - planned, 0)
        return cls(stats["bytes_limit"], free, free, reserved, is_gpu=True)

    def require(self, needed: int, problem: str, advice: str) -> None:
        """Raises unless `needed` bytes are free. The message names each way to make room."""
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
    host, limit_file = psutil.virtual_memory(), CONTAINER / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdecimal():
        return min(host.total, int(limit)), min(host.available, int(limit) - psutil.Process().memory_info().rss)
    return host.total, host.available
