"""The devices that an engine runs on, and how arrays get there."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxspec.distributed.sharding import AXIS, Shards
from jaxspec.errors import OptionError
from jaxspec.utils.fork import check_not_forked


class Devices:
    """Places arrays on the devices. An array is either replicated, or is its shards concatenated along axis 0."""

    def __init__(self, count: int = 1):
        check_not_forked()
        self.shards = Shards(count)
        self.all: list[Any] = _choose_devices(count)
        self.local = [device for device in self.all if device.process_index == jax.process_index()]
        self.mesh = jax.sharding.Mesh(np.array(self.all), (AXIS,)) if count > 1 else None

    def replicate(self, value: Any) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(value, self.local[0])
        if isinstance(value, jax.Array) and value.sharding.device_set == set(self.all):
            return value
        return self._assemble([value] * len(self.local), jax.P())

    def shard(self, make: Callable[[int], Any]) -> Any:
        """Builds sharded arrays from `make(shard_index)`, which is called for each local device in turn."""
        local_shards = []
        for device in self.local:
            with jax.default_device(device):
                local_shards.append(jax.device_put(make(self.all.index(device)), device))
        if self.mesh is None:
            return local_shards[0]
        return jax.tree.map(lambda *shards: self._assemble(shards, shard_spec(shards[0])), *local_shards)

    def min_over_processes(self, number: int) -> int:
        """Returns the minimum of `number` over all processes, so that they all make the same decisions."""
        if len(self.local) == len(self.all):
            return number
        as_bytes = np.frombuffer(max(number, 0).to_bytes(8), np.uint8)  # JAX would truncate an integer to 32 bits.
        return min(int.from_bytes(row.tobytes()) for row in multihost_utils.process_allgather(as_bytes))

    def entropy(self) -> int:
        """Returns a new random number that is the same in every process."""
        return self.min_over_processes(secrets.randbits(64))

    def _assemble(self, arrays_by_device: Sequence[Any], spec: jax.P) -> jax.Array:
        arrays = [jax.device_put(one, device) for one, device in zip(arrays_by_device, self.local, strict=True)]
        shape = (len(self.all) * len(arrays[0]), *arrays[0].shape[1:]) if spec else arrays[0].shape
        assert self.mesh is not None
        return jax.make_array_from_single_device_arrays(shape, jax.NamedSharding(self.mesh, spec), arrays)


def to_host(array: Any) -> np.ndarray:
    """Returns a whole array, however it is sharded. If it spans several processes, all of them must call this."""
    is_local = getattr(array, "is_fully_addressable", True)
    return np.asarray(array) if is_local else multihost_utils.process_allgather(array, tiled=True)


def has_deleted_arrays(tree: Any) -> bool:
    return any(isinstance(array, jax.Array) and array.is_deleted() for array in jax.tree.leaves(tree))


def check_not_donated(weights: Any) -> None:
    """An engine shares loaded weights with the user, whose training step may donate them."""
    if has_deleted_arrays(weights):
        raise OptionError("The engine's weights have been donated. Pass the updated models to update_weights.")


def shard_spec(array: Any) -> jax.P:
    """Returns the partition spec of a sharded array. A scalar has no axis to shard, so it is replicated."""
    return jax.P(AXIS) if array.ndim else jax.P()


def _choose_devices(count: int) -> list[Any]:
    """Returns local devices if there are enough of them, and otherwise an equal number from every process."""
    if count == 1 and isinstance(default := jax.default_device.value, jax.Device):
        return [default]
    if count <= jax.local_device_count():
        return jax.local_devices()[:count]
    if count > jax.device_count():
        raise OptionError(
            f"tensor_parallel is {count}, but JAX sees {jax.device_count()} {jax.default_backend()} device(s). "
            "For several hosts, call jax.distributed.initialize() first."
        )
    per_process, remainder = divmod(count, jax.process_count())
    chosen = [device for index in range(jax.process_count()) for device in jax.local_devices(index)[:per_process]]
    if remainder or len(chosen) < count:
        raise OptionError(f"tensor_parallel is {count}, which {jax.process_count()} processes cannot share equally.")
    return chosen
