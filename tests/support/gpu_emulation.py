"""Makes an engine on a CPU behave as it would on a GPU."""

import contextlib
from unittest import mock

import jax.numpy as jnp

from jaxspec.layers.kv_cache import PagedKVCache
from jaxspec.loader import Loader


@contextlib.contextmanager
def pools_full_of_nan():
    """A GPU's new pool holds whatever was in that memory before, where a CPU's holds zeros."""
    create = PagedKVCache.create

    def create_with_nan(layout, allocate, window, overhang):
        return create(layout, lambda pages: jnp.full_like(allocate(pages), jnp.nan), window, overhang)

    with mock.patch.object(PagedKVCache, "create", create_with_nan):
        yield


def bfloat16_activations():
    """A GPU keeps activations and the cache in the weights' type, where a CPU keeps them in float32."""
    return mock.patch("jaxspec.loaded_models.Loader", lambda *args: Loader(*args[:-1], "gpu"))
