"""The devices that an engine runs on, and how arrays get there."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxspec.distributed.sharding import AXIS, Shards
from jaxspec.errors import OptionError


class Devices:
    """An array is either whole on every device, or is the devices' own pieces joined along axis 0."""

    def __init__(self, count: int = 1):
        self.shards = Shards(count)
        self.all: list[Any] = _choose(count)
        self.local = [device for device in self.all if device.process_index == jax.process_index()]
        self.mesh = jax.sharding.Mesh(np.array(self.all), (AXIS,)) if count > 1 else None

    def replicate(self, value: Any) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(value, self.local[0])
        if isinstance(value, jax.Array) and value.sharding.device_set == set(self.all):
            return value
        return self._assemble([value] * len(self.local), jax.P())

    def shard(self, make: Callable[[int], Any]) -> Any:
        """`make` gives one shard's arrays. It runs only for this process's devices, one after another."""
        made = []
        for device in self.local:
            with jax.default_device(device):
                made.append(jax.device_put(make(self.all.index(device)), device))
        if self.mesh is None:
            return made[0]
        return jax.tree.map(lambda *own: self._assemble(own, shard_spec(own[0])), *made)

    def least(self, number: int) -> int:
        """Over the processes, which must all plan alike."""
        if len(self.local) == len(self.all):
            return number
        as_bytes = np.frombuffer(max(number, 0).to_bytes(8), np.uint8)  # JAX would cut an integer to 32 bits.
        return min(int.from_bytes(row.tobytes()) for row in multihost_utils.process_allgather(as_bytes))

    def entropy(self) -> int:
        """A fresh random number, the same in every process."""
        return self.least(secrets.randbits(64))

    def _assemble(self, own: Sequence[Any], spec: jax.P) -> jax.Array:
        arrays = [jax.device_put(one, device) for one, device in zip(own, self.local, strict=True)]
        shape = (len(self.all) * len(arrays[0]), *arrays[0].shape[1:]) if spec else arrays[0].shape
        assert self.mesh is not None
        return jax.make_array_from_single_device_arrays(shape, jax.NamedSharding(self.mesh, spec), arrays)


def shard_spec(array: Any) -> jax.P:
    """A scalar has no axis to be joined along."""
    return jax.P(AXIS) if array.ndim else jax.P()


def _choose(count: int) -> list[Any]:
    """This process's own devices if they suffice, and else an equal number from every process."""
    if count == 1 and isinstance(default := jax.default_device.value, jax.Device):
        return [default]
    if count <= jax.local_device_count():
        return jax.local_devices()[:count]
    if count > jax.device_count():
        raise OptionError(
            f"tensor_parallel is {count}, but JAX sees {jax.device_count()} {jax.default_backend()} device(s). "
            "For several hosts, call jax.distributed.initialize() first."
        )
    each, odd = divmod(count, jax.process_count())
    chosen = [device for index in range(jax.process_count()) for device in jax.local_devices(index)[:each]]
    if odd or len(chosen) < count:
        raise OptionError(f"tensor_parallel is {count}, which {jax.process_count()} processes cannot share equally.")
    return chosen
