"""Reads and writes the Orbax checkpoint in a converted folder: a flat dict of unsharded, unpacked arrays.

Orbax saves and restores a whole tree at once. To keep few tensors in memory, only the tree's metadata goes through
Orbax here. The arrays go directly through TensorStore, which is Orbax's own storage layer.
"""

import collections
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxspec.convert.files.manifest import Listing
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import TYPES, Header
from jaxspec.errors import CheckpointError

FOLDER = "weights"
CHUNK_BYTES = 2**24  # With chunks this small, reading one shard of rows reads little data from other shards.


def write(folder: Path, headers: Mapping[str, Header], on_written: Callable[[int], Any] = lambda size: None) -> Listing:
    """Writes the tensors and returns their shapes and dtypes. `on_written` is called with each tensor's byte count."""
    _write_orbax_metadata(folder / FOLDER, headers)
    for name, array in zip(headers, _read_ahead(headers.values()), strict=True):
        metadata = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
        # The caller syncs all files together, which is much faster than one by one.
        spec = _spec(folder, name, file_io_sync=False) | {"metadata": metadata, "store_data_equal_to_fill_value": True}
        try:
            stored = tensorstore.open(spec, create=True, shape=array.shape, dtype=array.dtype).result()
            stored.write(array, can_reference_source_data_indefinitely=True).result()
        except ValueError as error:  # TensorStore reports every failure as a ValueError.
            raise OSError(_reason(error)) from error
        on_written(array.nbytes)
    return {name: (header.shape, header.dtype) for name, header in headers.items()}


def _read_ahead(headers: Iterable[Header]) -> Iterator[np.ndarray]:
    """Yields the tensors in order, and reads the next one in a thread while the caller writes the current one."""
    with ThreadPoolExecutor(1) as pool:
        reads: collections.deque[Future[np.ndarray]] = collections.deque()
        for header in headers:
            reads.append(pool.submit(lambda one: one.read().astype(TYPES[one.dtype], copy=False), header))
            if len(reads) > 1:
                yield reads.popleft().result()
        yield from (last.result() for last in reads)


def read_headers(source: Source, listing: Listing) -> dict[str, Header]:
    if not source.headers_only:
        source.fetch([f"{FOLDER}/*"])
    return {
        name: Header(functools.partial(_read, source, name, *shape_and_dtype), *shape_and_dtype)
        for name, shape_and_dtype in listing.items()
    }


def _read(source: Source, name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    # By default, a chunk that is missing would read as zeros.
    spec = _spec(source.folder, name, file_io_mode={"mode": "memmap"}) | {"fill_missing_data_reads": False}
    try:
        stored = tensorstore.open(spec, read=True, shape=shape, dtype=TYPES[dtype]).result()
        array = np.empty(shape, TYPES[dtype])  # NumPy allocates with huge pages, which avoids most page faults.
        tensorstore.array(array, copy=False, write=True).write(stored).result()
    except ValueError as error:
        raise CheckpointError(
            f"{FOLDER}/{name} of {source.name} is damaged ({_reason(error)}). Copy or convert it again."
        ) from error
    return array


def _spec(folder: Path, name: str, **context: Any) -> dict[str, Any]:
    path = f"{(folder / FOLDER / name).resolve()}/"
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}, "context": context}


def _reason(error: ValueError) -> str:
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]


def _chunk_shape(array: np.ndarray) -> list[int]:
    """Returns a chunk shape that splits the rows evenly, because a short last chunk is stored at full size."""
    if not array.ndim:
        return []
    return [math.ceil(len(array) / math.ceil(array.nbytes / CHUNK_BYTES)), *array.shape[1:]]


def import_orbax() -> Any:
    """Imports Orbax on first use. Loading a model does not need it, and starts a second sooner without it."""
    import orbax.checkpoint

    return orbax.checkpoint


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hides two log messages that Orbax prints for every checkpoint in this format."""
    harmless = "ArrayMetadata persistence is disabled", "Skipping merge of OCDBT"

    def is_shown(record: logging.LogRecord) -> bool:
        return not any(text in record.getMessage() for text in harmless)

    import_orbax()  # This import creates absl's logger, which must have absl's own class.
    logging.getLogger("absl").addFilter(is_shown)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_shown)


@quiet_orbax()
def _write_orbax_metadata(path: Path, headers: Mapping[str, Header]) -> None:
    ocp = import_orbax()

    class NoData(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
        async def serialize(self, *args: Any, **options: Any) -> list:
            return []

    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, NoData()))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry)
    ocp.Checkpointer(handler).save(path.resolve(), {name: np.zeros(1) for name in headers})
    # Orbax checks only that this file exists. Overwrite it, because it holds a local path that may be private.
    for marker in path.glob("commit_success.txt"):
        marker.write_text("Checkpoint commit was successful.\n")
