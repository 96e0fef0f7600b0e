"""Heads and training runs that release 0.1.0 stored still open, draft and resume as they did.

Each archive in `fixtures/heads-v1` holds a head in `head/`, its training data, and its tiny random target in `target/`.
The JSON file beside it records what the release drafted with that head, and how the run ended when nothing stopped it.

- `qwen3_5`, `qwen3_5_moe`, `mimo` and `nemotron_h` are `--init` runs that were interrupted after step 3 of 5. They
  store the attribute names of their family's MTP block. The first has two MTP layers and its own embedding, and the
  last has latent experts.
- `gemma4` is a finished new head. Its target has experts and per-layer inputs, which the head's fingerprint covers.
- `llama` is a new head for `converted-v1`, interrupted between two checkpoints with data still to read, after its
  feature file had wrapped round. `unstarted/` is the same run, interrupted before its first optimiser step.

The only edit to what the release wrote is that Orbax's `commit_success.txt` files no longer name the folder.
"""

import hashlib
import shutil
import warnings
import zipfile

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxspec
from jaxspec.errors import JaxspecWarning
from tests.released.common import ENGINE_OPTIONS, FIXTURES, MODEL, read_json

INIT_HEADS = ["qwen3_5", "qwen3_5_moe", "mimo", "nemotron_h"]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def unpack(name, folder):
    """Extracts an archive into the folder, and returns the head's target and the recorded values."""
    with zipfile.ZipFile(FIXTURES / "heads-v1" / f"{name}.zip") as archive:
        archive.extractall(folder)
    return MODEL if name == "llama" else folder / "target", read_json(FIXTURES / "heads-v1" / f"{name}.json")


def open_without_warning(target, head):
    with warnings.catch_warnings():
        warnings.simplefilter("error", JaxspecWarning)
        return jaxspec.Engine(target, head, max_batch=1, **ENGINE_OPTIONS)


def stored_tensors(head):
    """Returns each tensor's shape and dtype from the manifest, and the bytes of its chunks."""
    return {
        name: (
            header,
            [path.read_bytes() for path in sorted((head / "weights" / name).glob("c/**/*")) if path.is_file()],
        )
        for name, header in read_json(head / "jaxspec.json")["tensors"].items()
    }


def stored_state(head):
    """Reads the training state without jaxspec. Returns the ledger, the flat arrays and a digest of the text."""
    (checkpoint,) = (head / "training" / "checkpoints").iterdir()
    arrays = ocp.PyTreeCheckpointer().restore(checkpoint / "arrays")
    hidden_size = read_json(head / "config.json")["target"]["hidden_size"]
    entry = np.dtype([("token", "<i4"), ("begins", "?"), ("state", "<f2", hidden_size)])
    entries = np.fromfile(head / "training" / "features.bin", entry)
    digest = hashlib.sha256(entries["token"].tobytes() + entries["begins"].tobytes()).hexdigest()
    return read_json(checkpoint / "ledger" / "metadata"), arrays, digest


@pytest.mark.parametrize("name", [*INIT_HEADS, exhaustive("gemma4"), exhaustive("llama")])
def test_a_stored_head_drafts_as_it_did(tmp_path, name):
    """A broken head still gives the right text, so this compares how many drafts each step accepted."""
    target, recorded = unpack(name, tmp_path)
    engine = open_without_warning(target, tmp_path / "head")
    for sample in recorded["samples"]:
        out = engine.generate(sample["prompt"], **sample["options"])
        assert out.token_ids == sample["token_ids"]
        assert out.stats.tokens_by_step == sample["tokens_by_step"]


def test_a_stored_head_recognises_its_gemma_4_target(tmp_path):
    """The fingerprint hashes the target's matrices in the order of their attribute paths, so a rename can change it."""
    target, _ = unpack("gemma4", tmp_path)
    open_without_warning(target, tmp_path / "head")


@pytest.mark.parametrize("name", INIT_HEADS)
def test_a_stored_checkpoint_restores_each_array_to_its_tensor(tmp_path, name):
    """A run whose budget is already spent takes no step, and only exports the head from its checkpoint again."""
    target, recorded = unpack(name, tmp_path)
    head = tmp_path / "head"
    expected = stored_tensors(head)
    shutil.rmtree(head / "weights")
    jaxspec.train_head(target, head, tmp_path / "data.jsonl", resume=True, **recorded["options"] | {"steps": 3})
    assert stored_tensors(head) == expected


@pytest.mark.parametrize(
    ("name", "folder"),
    [("llama", "head"), exhaustive("llama", "unstarted"), *(exhaustive(name, "head") for name in INIT_HEADS)],
)
def test_an_interrupted_run_ends_like_the_released_run_that_nothing_stopped(tmp_path, name, folder):
    target, recorded = unpack(name, tmp_path)
    options, head, expected = recorded["options"], tmp_path / folder, recorded["finished"]
    del options["steps"]  # The budget must come from the stored ledger.
    run = jaxspec.train_head(target, head, tmp_path / "data.jsonl", resume=True, **options)

    last = run.curve[-1]
    assert (run.out, run.acceptance) == (head, last.acceptance)
    assert [[point.step, point.tokens] for point in run.curve] == expected["steps_and_tokens"]
    np.testing.assert_allclose([point.loss for point in run.curve], expected["losses"], atol=1e-4)
    np.testing.assert_allclose(run.acceptance, expected["acceptance"], atol=0.02)  # A near tie may move one guess.

    ledger, arrays, digest = stored_state(head)
    assert {field: ledger[field] for field in expected["ledger"]} == expected["ledger"]
    assert ledger.keys() >= {"seconds", "gathering_seconds", "training_seconds"}
    assert ledger["curve"][-1][:5] == [last.step, last.minutes, last.tokens, last.loss, last.acceptance]
    assert digest == expected["text_digest"]
    assert [list(array.shape) for array in arrays] == expected["array_shapes"]
    np.testing.assert_allclose([np.linalg.norm(array) for array in arrays], expected["array_norms"], rtol=1e-3)
