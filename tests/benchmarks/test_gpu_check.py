"""The GPU check's rehearsal, and how it treats a part or a case that fails."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from benchmarks import gpu_check
from benchmarks.gpu import engines, setup
from benchmarks.gpu.report import Report
from jaxspec.ops import pallas_backends
from tests.support import pairs

OTHER_KINDS = [kind for kind in engines.KINDS if kind != "a trained head"]


def run(folder, *args, xla_flags=""):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The script sets the optimisation level itself, because the audit needs the usual one.
    env["XLA_FLAGS"] = " ".join(flag for flag in env["XLA_FLAGS"].split() if flag.startswith("--xla_cpu"))
    env["XLA_FLAGS"] += f" {xla_flags}"
    command = [sys.executable, Path(gpu_check.__file__), "--rehearse", "--output", folder / "results.jsonl", *args]
    status = subprocess.run(command, cwd=folder, env=env | {"XDG_CACHE_HOME": str(folder)}).returncode
    return status, read(folder / "results.jsonl")


def cases_of(part, results):
    return [one for one in results if one["part"] == part and one["case"] not in ("versions", "whole part")]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.gpu_compile
@pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin exists only for Linux")
def test_the_rehearsal_runs_every_part(tmp_path):
    """Imports take much of a part's time, so only the parts with several workers or their own flags start as usual."""
    as_usual = ["engines", "audit"]
    together = [part for part in gpu_check.PARTS if part not in as_usual]
    first_status, _ = run(tmp_path, *as_usual, *(f"--skip={kind}" for kind in OTHER_KINDS))
    status, results = run(tmp_path, *together, "--worker", "0", "1", xla_flags=gpu_check.QUICK_CODEGEN)
    missing = tuple(set(pallas_backends.OPERATIONS_OF) - set(pallas_backends.installed()))
    expected = ["skipped" if result["case"].startswith(missing) else "ok" for result in results]
    assert [result for result, one in zip(results, expected, strict=True) if result["status"] != one] == []
    assert (first_status, status) == (0, 0)
    cases = {part: cases_of(part, results) for part in gpu_check.PARTS}
    assert all(cases.values())
    assert sorted("draft_logit_error" in case for case in cases["engines"]) == [False, True]
    timed_backends = [case["case"].split()[0] for case in cases["backends"]]
    assert timed_backends == ["mosaic", "triton", "xla"] * 3 + ["mosaic", "xla"] * 2
    assert [case["outputs"] for case in cases["agreement"]] == [2] * 4
    timed = [sum(case.get("step_ms", 0) > 0 for case in cases[part]) for part in ("greedy", "sampling", "transformers")]
    assert timed == [5, 4, 5]
    assert cases["transformers"][0]["new_compiled_graphs"] > 0


@pytest.mark.exhaustive
def test_the_rehearsal_of_the_other_drafters(tmp_path):
    status, results = run(tmp_path, "engines", *(f"--only={kind}" for kind in OTHER_KINDS))
    assert [one["status"] for one in cases_of("engines", results)] == ["ok"] * (2 * len(OTHER_KINDS) - 1)
    assert status == 0


def test_a_part_that_overruns_is_stopped_and_the_next_one_starts(tmp_path):
    status, results = run(tmp_path, "sweep", "kernels", "--time-limit", "0.01")
    assert status == 1
    assert [(one["part"], one["reason"]) for one in results] == [
        (part, "it was stopped after 0.01 s") for part in ("sweep", "kernels")
    ]


def test_a_part_that_needs_a_gpu_does_not_fall_back_to_the_cpu(tmp_path):
    args = Namespace(output=tmp_path / "results.jsonl", only=[], skip=[], without=[], worker=(0, 1), rehearse=False)
    with pytest.raises(SystemExit, match="no GPU"):
        gpu_check.run_here("greedy", args)


def test_a_missing_oracle_is_skipped_by_name_and_a_failure_stops_no_other_case(tmp_path, monkeypatch):
    def needs_newer_transformers(folder):
        import transformers.models.of_the_future  # noqa: F401

    monkeypatch.setattr(engines, "KINDS", {"broken": "broken", "new": "new"})
    monkeypatch.setattr(pairs, "PAIRS", {"broken": lambda folder: 1 / 0, "new": needs_newer_transformers})
    report = Report("engines", tmp_path / "results.jsonl", skip=["draft logits"])
    engines.compare(report, setup.choose(is_rehearsal=True))
    broken, new = read(tmp_path / "results.jsonl")
    assert (report.has_failed, broken["status"], new["status"]) == (True, "failed", "skipped")
    assert "transformers.models.of_the_future" in new["reason"]
