"""A run's result does not depend on where it was stopped, or on how many devices share it."""

import dataclasses
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import JaxspecError, train_head
from jaxspec.train import checkpoints, features, optimiser, run, trainer
from tests.conftest import cases
from tests.oracles.trained_head import read_weights
from tests.support import tiny

# The feature file is so small that it wraps around.
OPTIONS = {"steps": 24, "batch_size": 2, "depth": 2, "feature_gb": 2.5e-4}


@pytest.fixture(scope="module")
def uninterrupted(target, tmp_path_factory):
    return train_head(target, tmp_path_factory.mktemp("uninterrupted") / "head", **OPTIONS)


def assert_resumes_to(uninterrupted, target, out):
    resumed = train_head(target, out, resume=True, **OPTIONS)
    np.testing.assert_equal(read_weights(out), read_weights(uninterrupted.out))
    assert [point._replace(minutes=0) for point in resumed.curve] == [
        p._replace(minutes=0) for p in uninterrupted.curve
    ]


class Killed(BaseException):
    pass


def kill_after(patch, owner, name, calls):
    original, calls_made = getattr(owner, name), []

    def call_then_kill(*args, **options):
        result = original(*args, **options)
        calls_made.append(name)
        if len(calls_made) == calls:
            raise Killed
        return result

    patch.setattr(owner, name, call_then_kill)


KILLS = {
    "before the first checkpoint": (features.Features, "write", 2),
    "between two checkpoints": (trainer.HeadTrainer, "update", 8),
    "after overwriting features, before the next checkpoint": (features.Features, "write", 7),
    "between a checkpoint and its export": (checkpoints.Checkpoints, "save", 6),
    "in the middle of an export": (run, "export", 2),
}


@pytest.mark.parametrize("when", cases(KILLS, ["after overwriting features, before the next checkpoint"]))
def test_a_stopped_run_resumes_to_the_same_weights(target, tmp_path, monkeypatch, uninterrupted, when):
    with monkeypatch.context() as patch:
        kill_after(patch, *KILLS[when])
        with pytest.raises(Killed):
            train_head(target, tmp_path / "head", **OPTIONS)
    if when == "in the middle of an export":
        (tmp_path / "head" / "jaxspec.json").unlink()
    assert_resumes_to(uninterrupted, target, tmp_path / "head")


@pytest.mark.exhaustive
def test_a_killed_process_resumes_to_the_same_weights(target, tmp_path):
    def command(out, *more):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
        return [sys.executable, "-m", "jaxspec", "train", target, "--out", tmp_path / out, *flags, *more]

    subprocess.run(command("whole"), check=True, capture_output=True)
    with subprocess.Popen(command("broken"), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Step 6," in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run(command("broken", "--resume"), check=True, capture_output=True)
    np.testing.assert_equal(read_weights(tmp_path / "broken"), read_weights(tmp_path / "whole"))


@pytest.mark.exhaustive
def test_training_on_two_devices_gives_the_same_weights_as_on_one(target, tmp_path, monkeypatch, uninterrupted):
    """The uninterrupted run has four devices, and shards its batch of two rows over two of them."""
    devices, init, meshes = jax.local_devices(), trainer.HeadTrainer.__init__, []

    def on_one_device(self, head, depth, batch_size, given):
        init(self, head, depth, batch_size, given)
        meshes.append(self._sharded.mesh.size)
        init(self, head, depth, batch_size, devices[:1])

    monkeypatch.setattr(trainer.HeadTrainer, "__init__", on_one_device)
    alone = read_weights(train_head(target, tmp_path / "head", **OPTIONS).out)
    assert meshes == [2]
    for name, weight in read_weights(uninterrupted.out).items():
        np.testing.assert_allclose(alone[name], weight, atol=1e-4, err_msg=name)


@pytest.mark.exhaustive
def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(target, tmp_path, monkeypatch, uninterrupted):
    scale = optimiser.learning_rate_scale
    with monkeypatch.context() as patch:
        patch.setattr(optimiser, "learning_rate_scale", lambda step, done: np.nan if step == 4 else scale(step, done))
        with pytest.raises(JaxspecError, match=r"NaN at step 5.*checkpoint of step 4"):
            train_head(target, tmp_path / "head", **OPTIONS)
    assert all(np.isfinite(weight).all() for weight in read_weights(tmp_path / "head").values())
    assert jaxspec.generate(target, [1], draft=tmp_path / "head", seed=1, temperature=3, **tiny.USUAL).stats.accepted[0]
    assert_resumes_to(uninterrupted, target, tmp_path / "head")


def test_a_folder_is_never_overwritten_or_resumed_with_other_settings(target, draft, tmp_path, uninterrupted):
    out = tiny.clone(uninterrupted.out, tmp_path)
    for model, folder, changes, message in [
        (target, out, {}, "holds a run.*--resume"),
        (target, target, {"resume": True}, "holds no run"),
        (target, out, {"resume": True, "depth": 3}, "depth of 2, not 3"),
        (target, out, {"resume": True, "data": ["Hello"]}, "data of None"),
        (draft, out, {"resume": True}, "model with other weights"),
    ]:
        with pytest.raises(JaxspecError, match=message):
            train_head(model, folder, **OPTIONS | changes)
    (progress_file,) = out.glob("training/checkpoints/*/ledger/metadata")
    tiny.edit_json(progress_file, format_version=2)
    with pytest.raises(JaxspecError, match=r"format version 2.*Upgrade"):
        train_head(target, out, resume=True, **OPTIONS)
    np.testing.assert_equal(read_weights(out), read_weights(uninterrupted.out))


@pytest.fixture
def start_and_kill(target, tmp_path, monkeypatch):
    """Starts or resumes a run, and stops it at its first checkpoint. `edit` changes the settings that it stores."""

    def start(data, edit=dict):
        def finish(self, tasks, saved, show):
            saved.save(dataclasses.replace(self.progress, settings=edit(self.progress.settings)), [])
            raise Killed

        monkeypatch.setattr(run.Run, "finish", finish)
        with pytest.raises(Killed):
            train_head(target, tmp_path / "head", data, resume=True, **OPTIONS)

    return start


def test_a_run_is_not_resumed_with_other_data_of_the_same_name_and_size(tmp_path, start_and_kill):
    (data := tmp_path / "data.txt").write_text("One. Two.")
    for _ in range(2):
        start_and_kill(data)
    data.write_text("Two. One.")
    with pytest.raises(JaxspecError, match="data has changed"):
        start_and_kill(data)


def test_a_run_is_not_resumed_with_other_template_keywords(start_and_kill):
    for _ in range(2):
        start_and_kill([{"prompt": "Hi", "chat_template_kwargs": {"think": True}}])
    with pytest.raises(JaxspecError, match="data has changed"):
        start_and_kill([{"prompt": "Hi", "chat_template_kwargs": {"think": False}}])


def test_a_run_that_stored_no_hash_of_its_template_keywords_resumes(start_and_kill):
    def as_stored_before(settings):
        kept = {name: value for name, value in settings.items() if name != "keywords_digest"}
        return kept | {"data_digest": "a1182a907022ce25cf17fac879cbdc1f1a75ce5d8cf972c7fe97f31b536a3a59"}

    data = [{"prompt": "Hi", "chat_template_kwargs": {"think": True}}]
    start_and_kill(data, as_stored_before)
    start_and_kill(data)
    with pytest.raises(JaxspecError, match="data has changed"):
        start_and_kill([{"prompt": "Ho"}])


@pytest.mark.parametrize(("lost", "message"), [("features.bin", "cut short"), ("checkpoints/*", "holds no run")])
def test_a_run_that_lost_part_of_its_state_keeps_its_head(target, tmp_path, uninterrupted, lost, message):
    out = tiny.clone(uninterrupted.out, tmp_path)
    for path in out.glob(f"training/{lost}"):
        path.rename(tmp_path / path.name)
    with pytest.raises(JaxspecError, match=message):
        train_head(target, out, resume=True, **OPTIONS | {"steps": 30})
    np.testing.assert_equal(read_weights(out), read_weights(uninterrupted.out))
