"""Stores a run's progress and arrays in one Orbax checkpoint, which each save replaces as a whole."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.convert.files.store import import_orbax
from jaxspec.errors import TrainingError
from jaxspec.train.progress import Point, TrainProgress

VERSION = 1  # The item names "ledger" and "arrays" are part of this format.


class Checkpoints:
    def __init__(self, folder: Path):
        self._ocp, self._folder = import_orbax(), folder
        options = self._ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = self._ocp.CheckpointManager(folder, options=options)

    def save(self, progress: TrainProgress, arrays: list[Any]) -> None:
        """Writes a checkpoint. The arrays are a flat list, so the format does not depend on any library's classes."""
        args = self._ocp.args
        items = {"ledger": args.JsonSave({"format_version": VERSION, **dataclasses.asdict(progress)})}
        if arrays:
            items["arrays"] = args.PyTreeSave([np.asarray(array) for array in arrays])
        try:
            self._manager.save((self._manager.latest_step() or 0) + 1, args=args.Composite(**items))
        except ValueError as error:  # TensorStore raises this when the disk is full.
            raise OSError(str(error).partition(" [")[0]) from error

    def load_progress(self) -> TrainProgress | None:
        """Returns the saved progress, or None if there is no checkpoint."""
        if self._manager.latest_step() is None:
            return None
        fields = self._restore("ledger", self._ocp.args.JsonRestore())
        if (version := fields.pop("format_version", None)) != VERSION:
            raise TrainingError(
                f"{self._folder} is in format version {version}, and this jaxspec reads {VERSION}. Upgrade jaxspec."
            )
        return TrainProgress(**fields | {"curve": [Point(*point) for point in fields["curve"]]})

    def load_arrays(self) -> list[np.ndarray]:
        return self._restore("arrays", self._ocp.args.PyTreeRestore())

    def _restore(self, item: str, restore_args: Any) -> Any:
        args = self._ocp.args.Composite(**{item: restore_args})
        try:
            return self._manager.restore(self._manager.latest_step(), args=args)[item]
        except (OSError, ValueError, KeyError) as error:
            raise TrainingError(
                f"The checkpoint in {self._folder} is damaged ({error!s:.200}). Start a new run, with --init to "
                "keep the head."
            ) from error
