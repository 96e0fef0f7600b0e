"""GPU kernels in Pallas: pure functions of arrays. `jaxspec.ops` defines what each one computes."""
