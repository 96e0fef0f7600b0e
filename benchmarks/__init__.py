"""Scripts that measure jaxspec. docs/performance.md gives the command for each figure."""
