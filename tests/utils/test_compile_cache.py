"""Tests that compiled programs are kept between processes."""

import os
import subprocess
import sys
from argparse import Namespace

import jax
import pytest

from jaxspec.utils import compile_cache


@pytest.mark.exhaustive
def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path, target):
    script = f"""
import jax, jaxspec
events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event.rpartition("/")[2]))
print(jaxspec.generate({str(target)!r}, [1], max_tokens=5).token_ids, "cache_hits" in events, "cache_misses" in events)
"""
    settings = {"JAX_ENABLE_COMPILATION_CACHE": "true", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    env = os.environ | settings | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    cold, warm = (subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True) for _ in "12")
    assert cold.stdout.endswith("False True\n"), cold.stderr
    assert (warm.stdout, warm.stderr) == (cold.stdout.replace("False True", "True False"), "")


@pytest.mark.parametrize(("chosen", "kept"), [(1.0, 0.1), (5.0, 5.0)], ids=["JAX default", "set by the user"])
def test_small_programs_are_cached_unless_the_user_set_a_threshold(tmp_path, monkeypatch, chosen, kept):
    threshold = "jax_persistent_cache_min_compile_time_secs"
    settings = jax.config.values | {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    settings[threshold] = chosen
    monkeypatch.setattr(compile_cache, "jax", Namespace(config=Namespace(values=settings, update=settings.__setitem__)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_cache.enable()
    assert settings["jax_compilation_cache_dir"] == str(tmp_path / "jaxspec" / "compiled")
    assert settings[threshold] == kept
