"""These tests pin what users of release 0.1.0 rely on: names, flags, the tokens of a seed, and stored folders.

They use only the public API, so a refactor must pass them unchanged. Release 0.1.0 wrote the fixtures whose names end
in `-v1`, and the expected values beside them. Never regenerate those.
"""
