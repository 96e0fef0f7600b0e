"""GPU kernels in Pallas: pure functions of arrays. `jaxspec.ops` has the reference for each one."""
