"""A run's result does not depend on where it was stopped, or on how many devices share it."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import JaxspecError, train_head
from jaxspec.train import checkpoints, features, learner, optimiser, run
from tests.conftest import cases
from tests.oracles.trained_head import read_weights
from tests.support import tiny

OPTIONS = {"steps": 24, "batch_size": 2, "depth": 2, "feature_gb": 2.5e-4}  # The features wrap round.


@pytest.fixture(scope="module")
def unbroken(target, tmp_path_factory):
    return train_head(target, tmp_path_factory.mktemp("unbroken") / "head", **OPTIONS)


def assert_resumes_to(unbroken, target, out):
    resumed = train_head(target, out, resume=True, **OPTIONS)
    np.testing.assert_equal(read_weights(out), read_weights(unbroken.out))
    assert [point._replace(minutes=0) for point in resumed.curve] == [p._replace(minutes=0) for p in unbroken.curve]


class Killed(BaseException):
    pass


def kill_after(patch, owner, name, calls):
    original, made = getattr(owner, name), []

    def dying(*args, **options):
        result = original(*args, **options)
        made.append(name)
        if len(made) == calls:
            raise Killed
        return result

    patch.setattr(owner, name, dying)


KILLS = {
    "before the first checkpoint": (features.Features, "write", 2),
    "between two checkpoints": (learner.Learner, "update", 8),
    "after replacing features that no checkpoint counts": (features.Features, "write", 7),
    "between a checkpoint and its export": (checkpoints.Checkpoints, "save", 6),
    "in the middle of an export": (run, "export", 2),
}


@pytest.mark.parametrize("when", cases(KILLS, ["after replacing features that no checkpoint counts"]))
def test_a_stopped_run_resumes_to_the_same_weights(target, tmp_path, monkeypatch, unbroken, when):
    with monkeypatch.context() as patch:
        kill_after(patch, *KILLS[when])
        with pytest.raises(Killed):
            train_head(target, tmp_path / "head", **OPTIONS)
    if when == "in the middle of an export":
        (tmp_path / "head" / "jaxspec.json").unlink()
    assert_resumes_to(unbroken, target, tmp_path / "head")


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
def test_two_devices_match_one(target, tmp_path, monkeypatch, unbroken):
    """The unbroken run has four devices, of which its two rows use two."""
    devices, init, meshes = jax.local_devices(), learner.Learner.__init__, []

    def on_one_device(self, head, depth, batch_size, given):
        init(self, head, depth, batch_size, given)
        meshes.append(self._split.mesh.size)
        init(self, head, depth, batch_size, devices[:1])

    monkeypatch.setattr(learner.Learner, "__init__", on_one_device)
    alone = read_weights(train_head(target, tmp_path / "head", **OPTIONS).out)
    assert meshes == [2]
    for name, weight in read_weights(unbroken.out).items():
        np.testing.assert_allclose(alone[name], weight, atol=1e-4, err_msg=name)


@pytest.mark.exhaustive
def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(target, tmp_path, monkeypatch, unbroken):
    rate = optimiser.rate
    with monkeypatch.context() as patch:
        patch.setattr(optimiser, "rate", lambda step, progress: np.nan if step == 4 else rate(step, progress))
        with pytest.raises(JaxspecError, match=r"NaN at step 5.*checkpoint of step 4"):
            train_head(target, tmp_path / "head", **OPTIONS)
    assert all(np.isfinite(weight).all() for weight in read_weights(tmp_path / "head").values())
    assert jaxspec.generate(target, [1], draft=tmp_path / "head", seed=1, temperature=3, **tiny.USUAL).stats.accepted[0]
    assert_resumes_to(unbroken, target, tmp_path / "head")


def test_a_folder_is_never_overwritten_or_resumed_with_other_settings(target, draft, tmp_path, unbroken):
    out = tiny.clone(unbroken.out, tmp_path)
    for model, folder, changes, message in [
        (target, out, {}, "holds a run.*--resume"),
        (target, target, {"resume": True}, "holds no run"),
        (target, out, {"resume": True, "depth": 3}, "depth of 2, not 3"),
        (target, out, {"resume": True, "data": ["Hello"]}, "data of None"),
        (draft, out, {"resume": True}, "model with other weights"),
    ]:
        with pytest.raises(JaxspecError, match=message):
            train_head(model, folder, **OPTIONS | changes)
    (ledger,) = out.glob("training/checkpoints/*/ledger/metadata")
    tiny.edit_json(ledger, format_version=2)
    with pytest.raises(JaxspecError, match=r"format version 2.*Upgrade"):
        train_head(target, out, resume=True, **OPTIONS)
    np.testing.assert_equal(read_weights(out), read_weights(unbroken.out))


@pytest.mark.parametrize(("lost", "message"), [("features.bin", "cut short"), ("checkpoints/*", "holds no run")])
def test_a_run_that_lost_part_of_its_state_keeps_its_head(target, tmp_path, unbroken, lost, message):
    out = tiny.clone(unbroken.out, tmp_path)
    for path in out.glob(f"training/{lost}"):
        path.rename(tmp_path / path.name)
    with pytest.raises(JaxspecError, match=message):
        train_head(target, out, resume=True, **OPTIONS | {"steps": 30})
    np.testing.assert_equal(read_weights(out), read_weights(unbroken.out))
