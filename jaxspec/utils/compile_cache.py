"""Keeps compiled programs between processes, in JAX's persistent cache."""

import contextlib
import os
from pathlib import Path

import jax

MAX_CACHE_BYTES = 2**30
# JAX caches only programs that take at least this long to compile. Its default would leave out the small ones.
JAX_MIN_COMPILE_SECONDS, MIN_COMPILE_SECONDS = 1.0, 0.1


def enable() -> None:
    """Sets the cache's folder, unless the user has already set one or has disabled the cache."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if folder := user_cache_folder("compiled"):
        if settings["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        if settings["jax_persistent_cache_min_compile_time_secs"] == JAX_MIN_COMPILE_SECONDS:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
        jax.config.update("jax_compilation_cache_dir", str(folder))


def user_cache_folder(name: str) -> Path | None:
    """Returns a folder under the user's cache directory, or None if that cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxspec", name)
        # The folder is private, because anyone who can write compiled programs to it can run code as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    return None
