import functools
import gc
import importlib.util
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax._src import compiler

import jaxspec

# On tiny tensors, PyTorch's second thread only spins, which takes the core from the other worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if importlib.util.find_spec("torch"):  # `make test-newest` runs tests that need neither.
    from tests.support import fake_runner, pairs, tiny

# Tiny models spend most of their time in LLVM, so tests run the same programs as unoptimised machine code.
# Each of these XLA options has its value for tests and its usual value.
CODEGEN = {"xla_backend_optimization_level": (0, 3), "xla_cpu_parallel_codegen_split_count": (1, 32)}
if jax.__version_info__ < (0, 11):
    CODEGEN["xla_cpu_use_fusion_emitters"] = (False, True)
USUAL_CODEGEN = {name: usual for name, (_, usual) in CODEGEN.items()}
# Workers, child processes, notebooks and later runs share compiled programs through this folder.
COMPILATION_CACHE = {
    "jax_compilation_cache_dir": str(Path(__file__).parent.parent / "build/test-programs"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
for name, value in COMPILATION_CACHE.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
if jax.config.jax_platforms == "cpu":
    flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in CODEGEN.items()]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.freeze()  # Tracing triggers many collections, and each full one would scan all that was imported.
gc.set_threshold(50_000)


def cases(names, sample):
    """Returns these parameters, with all but the sample marked `exhaustive`, so that CI runs only the sample."""
    assert set(sample) <= set(names)
    return [pytest.param(name, marks=() if name in sample else pytest.mark.exhaustive) for name in names]


@pytest.fixture(scope="module", autouse=True)
def _optimised_code(request):
    """Compiles the programs of a module marked `optimised_code` as users compile them."""
    get_options = compiler.get_compile_options

    def get_usual_options(*args, env_options_overrides=None, **options):
        return get_options(*args, env_options_overrides=USUAL_CODEGEN | (env_options_overrides or {}), **options)

    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("optimised_code"):
            patch.setattr(compiler, "get_compile_options", get_usual_options)
        yield


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Builds the pairs of `tests.support.pairs` by name. Tests share them, so clone a folder to edit it."""
    return functools.cache(lambda name: pairs.PAIRS[name](tmp_path_factory.mktemp("pair")))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """This is the target with noise on its weights, so it is right about half of the time."""
    return tiny.save(tiny.disturbed(tiny.model()), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def engine(target, draft):
    """Builds engines on the tiny target, and shares them between tests. The drafter "model" is the tiny draft."""

    @functools.cache
    def build(drafter=None, **options):
        return jaxspec.Engine(target, draft if drafter == "model" else drafter, **tiny.USUAL | options)

    return build


@pytest.fixture(scope="session")
def fake(engine):
    """Builds a new engine for the tiny target with n-grams, whose runner is a `FakeRunner`."""
    return functools.partial(fake_runner.fake_engine, engine("ngram").loaded)


@pytest.fixture
def compilations():
    """This list gets a name whenever XLA compiles a program or loads one from its cache."""
    events = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def assert_refused(compilations):
    def check(model, message, **options):
        with pytest.raises(jaxspec.JaxspecError, match=message):
            jaxspec.Engine(model, **options)
        assert not compilations

    return check


@pytest.fixture(scope="module", autouse=True)
def _release_executables():
    """Each compiled program holds memory mappings, of which a process gets a limited number."""
    yield
    jax.clear_caches()
