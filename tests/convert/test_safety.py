"""Checks that a failed or killed conversion leaves no partial output, and does not damage an earlier one."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import filelock
import peft
import pytest

from jaxspec import JaxspecError, convert_checkpoint
from jaxspec.convert.files import staging, store
from tests.support import tiny


def contents(folder):
    """Returns the folder's files, except Orbax's metadata, which holds timestamps and paths."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "weights")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def old(draft, tmp_path):
    convert_checkpoint(draft, tmp_path / "place" / "out")
    return tmp_path / "place" / "out"


def test_only_a_converted_folder_is_replaced_and_only_with_overwrite(target, old, tmp_path):
    before = contents(old)
    with pytest.raises(JaxspecError, match=r"exists.*--overwrite"):
        convert_checkpoint(target, old)
    assert contents(old) == before
    source = tiny.clone(target, tmp_path)
    for out, message in [
        (source, "not a converted folder"),
        (tmp_path, "not a converted"),
        (source / "config.json", "a file"),
    ]:
        with pytest.raises(JaxspecError, match=message):
            convert_checkpoint(source, out, overwrite=True)
    assert contents(source) == contents(target)
    (tmp_path / "empty").mkdir()
    convert_checkpoint(target, tmp_path / "empty")
    convert_checkpoint(target, old, overwrite=True)
    assert contents(old) == contents(tmp_path / "empty") != before
    assert os.listdir(old.parent) == ["out"]


def test_a_source_inside_the_output_is_never_deleted(target, old):
    source = tiny.clone(target, old)
    with pytest.raises(JaxspecError, match="inside"):
        convert_checkpoint(source, old, overwrite=True)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_point_leaves_the_old_or_the_new_folder(target, draft, old, tmp_path, monkeypatch, can_exchange):
    """Records what is on disk before each file operation, which is what a kill at that point would leave."""
    convert_checkpoint(target, tmp_path / "new", draft)
    before, after, seen, watching = contents(old), contents(tmp_path / "new"), [], [True]
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *folders: False)

    def record_state(event="", args=()):
        if watching and (
            event in ("os.rename", "os.remove", "os.mkdir", "") or (event == "open" and "w" in str(args[1]))
        ):
            watching.clear()
            with_manifest = {path.parent.name: contents(path.parent) for path in old.parent.glob("*/jaxspec.json")}
            seen.append(
                {
                    name: "old" if one == before else "new" if one == after else "torn"
                    for name, one in with_manifest.items()
                }
            )
            watching.append(True)

    write = store.write
    monkeypatch.setattr(
        store, "write", lambda folder, headers, written: write(folder, headers, lambda size: record_state())
    )
    sys.addaudithook(record_state)
    try:
        convert_checkpoint(target, old, draft, overwrite=True)
    finally:
        watching.clear()
    assert len(seen) > 100
    assert not any("torn" in state.values() for state in seen)
    assert {state.get("out") or state[".out.replaced"] for state in seen} == {"old", "new"}
    assert all("out" in state for state in seen) == can_exchange


def test_the_next_run_cleans_up_after_a_kill(target, old):
    before = contents(old)
    old.rename(old.with_name(".out.replaced"))
    (old.with_name(".out.partial") / "weights").mkdir(parents=True)
    with pytest.raises(JaxspecError, match="--overwrite"):
        convert_checkpoint(target, old)
    assert (os.listdir(old.parent), contents(old)) == (["out"], before)


@contextlib.contextmanager
def file_size_limit(size):
    """Makes writes beyond `size` bytes fail, as they do on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("when", ["beforehand", "in Orbax's files", "in a tensor", "in the manifest", "on syncing"])
def test_a_full_disk_is_reported_and_leaves_the_old_folder_intact(tmp_path, old, monkeypatch, when):
    def fail(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, before = tiny.save(tiny.model(), tmp_path / "source", with_tokenizer=False), contents(old)
    usage, limit = shutil.disk_usage(old)._replace(free=9), {"in Orbax's files": 500, "in a tensor": 30_000}.get(when)
    faults = {
        "beforehand": (shutil, "disk_usage", lambda path: usage),
        "in the manifest": (Path, "replace", fail),
        "on syncing": (os, "fsync", fail),
    }
    if not limit:
        monkeypatch.setattr(*faults[when])
    with file_size_limit(limit or resource.RLIM_INFINITY), pytest.raises(JaxspecError, match=r"free (space|there)"):
        convert_checkpoint(source, old, overwrite=True)
    assert (os.listdir(old.parent), contents(old)) == (["out"], before)


def test_two_conversions_cannot_write_the_same_folder_at_once(target, tmp_path):
    with filelock.FileLock(tmp_path / ".out.lock"), pytest.raises(JaxspecError, match="Another process"):
        convert_checkpoint(target, tmp_path / "out")


def test_overwrite_never_deletes_a_base_model_a_training_run_or_the_cwd(target, old, tmp_path, monkeypatch):
    base = tiny.clone(target, old)
    peft.get_peft_model(tiny.model(), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(JaxspecError, match="inside"):
        convert_checkpoint(tmp_path / "adapter", old, base=base, overwrite=True)
    run = tiny.clone(Path(__file__).parents[1] / "fixtures" / "head-v1", tmp_path)
    with pytest.raises(JaxspecError, match="training run"):
        convert_checkpoint(target, run, overwrite=True)
    monkeypatch.chdir(old)
    with pytest.raises(JaxspecError, match="working folder"):
        convert_checkpoint(target, ".", overwrite=True)
