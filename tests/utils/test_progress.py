"""Tests when a progress bar appears."""

import sys

from jaxspec.utils import progress


def test_a_bar_appears_on_request_or_for_a_slow_batch_in_a_terminal(fake, capsys, monkeypatch):
    def printed(prompts, **options):
        fake().generate(prompts, max_tokens=2, **options)
        return capsys.readouterr().err

    batch = [[1], [2], [3]]
    assert "3/3" in printed(batch, progress=True)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert not printed(batch)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "3/3" in printed(batch)
    assert not printed(batch, progress=False) + printed([1])
