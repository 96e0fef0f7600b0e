"""Reads the configs of drafters that are stored apart from their target, and maps their tensor names."""
