"""Refuses to run in a forked process, where JAX would hang because its threads are not copied."""

import functools
import os

from jaxspec.errors import JaxspecError

_first_process_id = functools.cache(os.getpid)  # A forked child inherits the cached value.


def check_not_forked() -> None:
    """Raises if this function was first called in a process from which this one was forked."""
    if _first_process_id() != os.getpid():
        raise JaxspecError(
            "This process was forked after jaxspec had started JAX, which cannot run after a fork. Start it with "
            'multiprocessing.get_context("spawn") and build an engine in it, or share one engine between threads.'
        )
