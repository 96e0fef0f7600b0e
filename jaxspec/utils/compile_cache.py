"""Keeps compiled programs between processes, in JAX's persistent cache."""

import contextlib
import os
from pathlib import Path

import jax

MOST_BYTES = 2**30
JAX_LEAST_SECONDS, LEAST_SECONDS = 1.0, 0.1  # Of compiling. By default JAX would not keep the small programs.


def enable() -> None:
    """Gives the cache a folder, unless the user has chosen one or switched it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if folder := own_folder("compiled"):
        if settings["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
        if settings["jax_persistent_cache_min_compile_time_secs"] == JAX_LEAST_SECONDS:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", LEAST_SECONDS)
        jax.config.update("jax_compilation_cache_dir", str(folder))


def own_folder(name: str) -> Path | None:
    """Returns a folder in the user's cache, or None if there is no home to write to."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxspec", name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Whoever can write compiled programs can run code.
        return folder if os.access(folder, os.W_OK) else None
    return None
