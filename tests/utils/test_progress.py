"""When a progress bar appears."""

import sys

from jaxspec.utils import progress


def test_a_bar_appears_for_a_long_batch_that_is_watched_or_on_request(fake, capsys, monkeypatch):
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
