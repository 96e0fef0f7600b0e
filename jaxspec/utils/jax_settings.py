"""Shields jaxspec's array code from the JAX settings that a user's own code has switched on."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_jax_settings() -> Iterator[None]:
    """Restores JAX's defaults in this thread, and leaves the user's mesh. It also works as a decorator."""
    with default_array_rules(), jax.set_mesh(None):
        yield


@contextlib.contextmanager
def default_array_rules() -> Iterator[None]:
    """Restores the defaults that may change inside the user's `jax.jit`.

    The kernels take 32-bit arrays, and our code relies on implicit promotion, broadcasting and transfers.
    """
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
    ):
        yield
