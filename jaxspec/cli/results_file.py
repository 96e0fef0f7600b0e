"""The output of `generate --input`: a line of JSON for each row, from which a killed job goes on."""

import json
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxspec.errors import OutputError


class Job(NamedTuple):
    """Every line starts with these, so that even a torn line shows which job wrote it."""

    input: str  # This and `options` are hashes.
    options: str
    seed: int  # The rows' seeds are derived from this.


class ResultsFile:
    """Appends records to a file that no other process may write meanwhile.

    Attributes:
        job: The given job, with the seed of the earlier records if there are any.
        is_done: For each row, whether it has a record.
        errors: How many of the records, old or new, report an error.
    """

    def __init__(self, path: Path, job: Job, rows: int):
        self.job, self.is_done, self.errors, self._path = job, bytearray(rows), 0, path
        self._file = _open_locked(path)
        try:
            self._read_earlier_records()
        except BaseException:
            self._file.close()
            raise

    def write(self, index: int, fields: dict[str, Any]) -> None:
        record = {"job": self.job._asdict(), "index": index, **fields}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self._count(record)

    def close(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def _read_earlier_records(self) -> None:
        """Drops a torn last line, but only after all of the file has proved to be this job's."""
        causes = {
            b'{"job": {"input": "': "is not a record of jaxspec generate",
            f'{{"job": {{"input": "{self.job.input}"'.encode(): "answers another input",
            f'{{"job": {{"input": "{self.job.input}", "options": "{self.job.options}"'.encode(): (
                "was made with another model or other options"
            ),
        }
        self._file.seek(0)
        number = end = 0
        # The start of a line is checked before the rest is read, since another kind of file may be one huge line.
        while start := self._file.readline(max(map(len, causes))):
            number += 1
            for expected, cause in causes.items():
                if start[: len(expected)] != expected[: len(start)]:
                    raise self._refusal(number, cause)
            if not (line := start + self._file.readline()).endswith(b"\n"):
                self._file.truncate(end)
                break
            try:
                record = json.loads(line)
                if record["index"] not in range(len(self.is_done)) or self.is_done[record["index"]]:
                    raise self._refusal(number, "repeats a row, or answers one that the input lacks")
                self.job = Job(**record["job"])
                self._count(record)
            except (ValueError, KeyError, TypeError):
                raise self._refusal(number, "is damaged") from None
            end += len(line)

    def _count(self, record: dict[str, Any]) -> None:
        self.is_done[record["index"]] = True
        self.errors += any(one["finish_reason"] == "error" for one in record.get("completions", [record]))

    def _refusal(self, number: int, cause: str) -> OutputError:
        return OutputError(f"Line {number} of {self._path} {cause}, so the file is left alone. Give another --output.")


def _open_locked(path: Path) -> BinaryIO:
    """The system drops the lock when its process ends, so a killed job leaves none behind."""
    import fcntl  # Only POSIX has it, and the other commands do not need it.

    try:
        if path.exists() and not stat.S_ISREG(path.stat().st_mode):
            raise OutputError(f"--output must be a regular file, which {path} is not.")
        file = path.open("a+b")
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {error}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        cause = "Another process is writing it" if isinstance(error, BlockingIOError) else error.strerror
        raise OutputError(f"{path} cannot be locked. {cause}. Give another --output.") from None
    return file
