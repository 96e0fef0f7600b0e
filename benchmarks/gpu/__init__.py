"""The parts of gpu_check.py. Each has a function that takes a `Report` and a `Setup`."""
