"""Reads the configs of audio encoders, and maps their tensor names."""
