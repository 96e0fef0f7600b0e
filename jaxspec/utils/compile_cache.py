"""Keeps compiled programs between processes, in JAX's persistent cache."""

import contextlib
import os
from pathlib import Path

import filelock
import jax
from jax._src.compilation_cache import decompress_executable

MAX_CACHE_BYTES = 2**30
# JAX caches only programs that take at least this long to compile. Its default would leave out the small ones.
JAX_MIN_COMPILE_SECONDS, MIN_COMPILE_SECONDS = 1.0, 0.1


def enable() -> None:
    """Sets the cache's folder, unless the user has already set one or has disabled the cache."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if folder := user_cache_folder("compiled"):
        with contextlib.suppress(OSError):  # Another process may hold the lock, or the disk may be full.
            remove_damaged_entries(folder)
        if settings["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        if settings["jax_persistent_cache_min_compile_time_secs"] == JAX_MIN_COMPILE_SECONDS:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
        jax.config.update("jax_compilation_cache_dir", str(folder))


def remove_damaged_entries(folder: Path) -> None:
    """Removes the entries that a crash or a full disk has left incomplete.

    JAX never replaces a truncated entry, and some versions store nothing more once an entry has lost its time stamp.
    Only the entries that have changed since the last call are read.
    """
    with filelock.FileLock(folder / ".lockfile", timeout=1):  # JAX holds this lock while it reads or writes.
        marker = folder / ".checked"
        checked_at = marker.stat().st_mtime_ns if marker.exists() else 0
        for entry in folder.glob("*-cache"):
            time_stamp = entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")
            if not time_stamp.exists() or (entry.stat().st_ctime_ns >= checked_at and not _is_whole(entry)):
                entry.unlink()
                time_stamp.unlink(missing_ok=True)
        marker.touch()


def _is_whole(entry: Path) -> bool:
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # The type depends on which compression library JAX has found.
        return False


def user_cache_folder(name: str) -> Path | None:
    """Returns a folder under the user's cache directory, or None if that cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxspec", name)
        # The folder is private, because anyone who can write compiled programs to it can run code as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    return None
