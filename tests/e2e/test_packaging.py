"""Installed outside the checkout, with no PyTorch, the package generates."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive  # CI installs the wheel in `make test-newest`.
ROOT = Path(__file__).parents[2]
REPORT = """
import importlib.util, json, sys, jaxspec
engine = jaxspec.Engine(*sys.argv[1:])
out = engine.generate([{"role": "user", "content": "hi"}], max_tokens=9)
print(json.dumps([out.token_ids, engine.kernels["matmul"], jaxspec.__file__, bool(importlib.util.find_spec("torch"))]))
"""


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a commit of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout.split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", "-A", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A user's folder, with a fresh environment and a convert.py of their own."""
    folder = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    (folder / "convert.py").write_text("raise SystemExit('the wrong convert')")
    return folder


@pytest.fixture
def install_and_generate(home, engine, target, draft):
    def check(requirement, **variables):
        run(home / "env/bin/pip", "uninstall", "-y", "jaxspec", cwd=home)
        run(home / "env/bin/pip", "install", "--no-cache-dir", "--no-compile", requirement, cwd=home, **variables)
        result = run(home / "env/bin/python", "-c", REPORT, target, draft, cwd=home)
        tokens, kernel, location, has_torch = json.loads(result.stdout)
        assert tokens == engine().generate([{"role": "user", "content": "hi"}], max_tokens=9).token_ids
        assert Path(location).is_relative_to(home)
        assert not has_torch
        return kernel, result.stderr

    return check


def test_the_package_installs_from_a_wheel(repository, home, target, install_and_generate):
    run(sys.executable, "-m", "build", "--outdir", home / "dist", cwd=repository)  # By way of the source archive.
    (wheel,) = (home / "dist").glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"jaxspec"}
    kernel, complaints = install_and_generate(wheel)
    assert (kernel[:4], complaints) == ("cpu-", "")
    assert "[3 tokens" in run(home / "env/bin/jaxspec", "generate", target, "hi", "--max-tokens", "3", cwd=home).stderr


def test_the_package_installs_from_a_git_url(repository, install_and_generate):
    kernel, complaints = install_and_generate(f"git+{repository.as_uri()}")
    assert (kernel[:4], complaints) == ("cpu-", "")


def test_the_package_installs_without_a_compiler_and_runs_on_xla(repository, install_and_generate):
    kernel, complaints = install_and_generate(f"git+{repository.as_uri()}", CC="false", CXX="false")
    assert kernel == "xla"
    assert complaints.count("The CPU kernels were not built") == 1
