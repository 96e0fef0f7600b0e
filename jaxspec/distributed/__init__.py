"""Devices, their memory, and tensor parallelism."""
