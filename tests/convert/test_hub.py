"""Checks conversion from the hub and from its cache, and the errors when neither has the model."""

import os
import shutil

import huggingface_hub
import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

import jaxspec
from jaxspec import JaxspecError, convert_checkpoint
from tests.support.checkpoints import assert_same_engine, fake_hub


def as_hub_cache(folder):
    snapshot = folder / "snapshots" / ("a" * 40)
    files = list(folder.iterdir())
    for part in (snapshot, folder / "blobs", folder / "refs"):
        part.mkdir(parents=True)
    (folder / "refs" / "main").write_text(snapshot.name)
    for number, path in enumerate(files):
        path.rename(folder / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")


class Gated(huggingface_hub.errors.GatedRepoError):
    def __init__(self):
        OSError.__init__(self, "403")


@pytest.mark.parametrize(
    ("error", "message"),
    [(Gated(), "is gated. Accept its terms"), (ConnectionError("no route"), r"\(no route\).*network")],
)
def test_a_gated_or_unreachable_hub_model_is_reported(tmp_path, monkeypatch, error, message):
    def fail(*args, **options):
        raise error

    fake_hub(monkeypatch, fail)
    with pytest.raises(JaxspecError, match=message):
        convert_checkpoint("some/model", tmp_path / "out")


@pytest.mark.parametrize("revision", [None, "a" * 40])
def test_offline_a_cached_model_needs_only_the_files_that_change_the_result(target, tmp_path, monkeypatch, revision):
    cache = shutil.copytree(target, tmp_path / "cache" / "models--some--model")
    listed = [*os.listdir(cache), "trainer_state.json", "onnx/config.json", "vocab.json", "merges.txt"]
    as_hub_cache(cache)
    write_tree_cache(str(cache), "a" * 40, dict.fromkeys(listed, TreeCacheEntry(1, "b" * 40)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    convert_checkpoint("some/model", tmp_path / "out", revision=revision)
    assert_same_engine(target, tmp_path / "out")
    (cache / "snapshots" / ("a" * 40) / "generation_config.json").unlink()
    with pytest.raises(JaxspecError, match="could not be fetched" if revision else "missing .generation_config.json"):
        jaxspec.Engine("some/model", revision=revision)
    assert convert_checkpoint(target, tmp_path / "as a draft", "some/model").written


@pytest.mark.real_weights
def test_a_dry_run_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    report = convert_checkpoint("HuggingFaceTB/SmolLM2-1.7B-Instruct", tmp_path / "out", dry_run=True)
    assert report.parameters == 1_711_376_384
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 2e7


def test_a_hub_cache_folder_without_its_snapshot_is_refused(tmp_path):
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("0" * 40)
    with pytest.raises(JaxspecError, match="snapshot that is missing"):
        jaxspec.Engine(tmp_path)
