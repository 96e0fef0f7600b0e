"""The engine: the public API, and the core that runs requests on the device."""

from jaxspec.engine.engine import Engine, generate

__all__ = ["Engine", "generate"]
