"""Writes a folder under a temporary name and then moves it into place, so that it is never seen half written."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxspec.convert.files import manifest
from jaxspec.errors import OutputError


def output_path(out: str | os.PathLike) -> Path:
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise OutputError(f"The output must be a folder's path, not {out!r}.")
    path = Path(os.path.realpath(os.path.expanduser(out)))
    if os.path.exists(path) and not os.path.isdir(path):
        raise OutputError(f"{out} is a file. Name a folder to write.")
    if path == path.parent:
        raise OutputError(f"{out} is the root folder. Name a folder to write.")
    return path


@contextlib.contextmanager
def writing(out: Path) -> Iterator[None]:
    """Locks `out` against other writers, and turns OS errors into `OutputError`."""
    lock_file = out.with_name(f".{out.name}.lock")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock_file, timeout=0):
            try:
                yield
            finally:
                lock_file.unlink(missing_ok=True)
    except filelock.Timeout:
        raise OutputError(f"Another process is writing {out}. Wait for it, or name another folder.") from None
    except OSError as error:
        raise OutputError(f"{out} could not be written ({error}). Check the free space and permissions.") from error


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a temporary folder that replaces `out` if the block succeeds. It first cleans up after a killed run."""
    stage, replaced = (out.with_name(f".{out.name}.{ending}") for ending in ("partial", "replaced"))
    if replaced.exists() and not out.exists():
        replaced.rename(out)
    try:
        discard(stage)
        discard(replaced)
        stage.mkdir()
        yield stage
        sync(stage)
        if not out.exists() or not any(out.iterdir()):
            stage.replace(out)
        elif not _exchange(stage, out):
            out.rename(replaced)
            try:
                stage.rename(out)
            except BaseException:
                replaced.rename(out)
                raise
            discard(replaced)
    finally:
        discard(stage)


def discard(folder: Path) -> None:
    """Deletes a folder, starting with its manifest, so that a partly deleted folder never looks complete."""
    (folder / manifest.FILENAME).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def sync(folder: Path) -> None:
    """Flushes the folder's files to disk. Some file systems report a full disk only at this point."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically if the system supports that, and returns whether it did."""
    cwd, exchange = -100, 2  # These are Linux's AT_FDCWD and RENAME_EXCHANGE.
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return rename is not None and rename(cwd, os.fsencode(first), cwd, os.fsencode(second), exchange) == 0
