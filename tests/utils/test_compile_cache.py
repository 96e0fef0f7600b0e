"""Tests that compiled programs are kept between processes."""

import os
import subprocess
import sys
from argparse import Namespace

import jax
import pytest
from jax._src.compilation_cache import compress_executable
from jax._src.lru_cache import LRUCache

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


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """These stand in for JAX's settings in a process that has chosen no cache folder."""
    values = jax.config.values | {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    monkeypatch.setattr(compile_cache, "jax", Namespace(config=Namespace(values=values, update=values.__setitem__)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return values


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "damaged-cache", 20),
    "empty": lambda folder: os.truncate(folder / "damaged-cache", 0),
    "no time stamp": lambda folder: (folder / "damaged-atime").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_stored_again_and_stops_no_other(settings, damage):
    folder, program = compile_cache.user_cache_folder("compiled"), compress_executable(bytes(range(256)))
    cache = LRUCache(str(folder), max_size=compile_cache.MAX_CACHE_BYTES)
    for key in "whole", "damaged":
        cache.put(key, program)
    compile_cache.remove_damaged_entries(folder)  # The damage comes after an earlier process has checked the entry.
    DAMAGE[damage](folder)
    compile_cache.enable()
    for key in "new", "damaged":
        cache.put(key, program)
    assert [cache.get(key) for key in ("whole", "damaged", "new")] == [program] * 3


@pytest.mark.parametrize(("chosen", "kept"), [(1.0, 0.1), (5.0, 5.0)], ids=["JAX default", "set by the user"])
def test_small_programs_are_cached_unless_the_user_set_a_threshold(tmp_path, settings, chosen, kept):
    threshold = "jax_persistent_cache_min_compile_time_secs"
    settings[threshold] = chosen
    compile_cache.enable()
    assert settings["jax_compilation_cache_dir"] == str(tmp_path / "jaxspec" / "compiled")
    assert settings[threshold] == kept
