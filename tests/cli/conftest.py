import pytest

from jaxspec import cli
from jaxspec.engine.input_processor import InputProcessor
from tests.support import fake_runner


@pytest.fixture
def command(capsys, engine, monkeypatch):
    """Runs a command on the tiny target, which is loaded only once, with a fake runner."""
    loaded = engine("ngram").loaded
    monkeypatch.setattr("jaxspec.engine.engine.load_models", lambda model, config: loaded)

    def call(*args):
        capsys.readouterr()
        with fake_runner.fake_runners():
            return cli.main([*map(str, args)]), *capsys.readouterr()

    return call


@pytest.fixture
def asked(monkeypatch):
    """Lists the prompt, params and keywords of each request. The engine gets the prompt and `max_tokens` alone."""
    calls, make_requests = [], InputProcessor.make_requests

    def record(self, prompt, params, audio=None, **options):
        calls.append((prompt, params, options))
        return make_requests(self, prompt, type(params)(max_tokens=params.max_tokens))

    monkeypatch.setattr(InputProcessor, "make_requests", record)
    return calls
