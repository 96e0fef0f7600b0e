"""The engine: the public API, and the core that runs requests on the device."""
