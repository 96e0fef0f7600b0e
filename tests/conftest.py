import functools
import importlib.util
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxspec

if importlib.util.find_spec("torch"):  # `make test-newest` runs tests that need neither.
    from tests import pairs, tiny

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # For child processes.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


QUICK_CODEGEN = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_CODEGEN["xla_cpu_use_fusion_emitters"] = False


def cases(names, sample):
    """Parameters, of which only the sample runs in CI."""
    assert set(sample) <= set(names)
    return [pytest.param(name, marks=() if name in sample else pytest.mark.exhaustive) for name in names]


@pytest.fixture(scope="session", autouse=True)
def _share_compilations(tmp_path_factory):
    """Between the modules and the workers of one run."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", 2**32)  # With a limit, JAX locks the folder as it writes.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="module", autouse=True)
def _quick_codegen(request):
    """Tiny models spend their time in LLVM. The marked modules run the same programs as unoptimised machine code."""
    compile_ = jax.stages.Lowered.compile
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("quick_codegen"):
            patch.setattr(jax.stages.Lowered, "compile", lambda lowered: compile_(lowered, QUICK_CODEGEN))
        yield


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The pairs of `tests.pairs` by name, shared between tests. Clone a folder before editing it."""
    return functools.cache(lambda name: pairs.PAIRS[name](tmp_path_factory.mktemp("pair")))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """The target, disturbed: it is right about half of the time."""
    return tiny.save(tiny.disturbed(tiny.model()), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def engine(target, draft):
    """Engines on the tiny target, shared between tests. The drafter "model" is the tiny draft."""

    @functools.cache
    def build(drafter=None, **options):
        return jaxspec.Engine(target, draft if drafter == "model" else drafter, **tiny.USUAL | options)

    return build


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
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
