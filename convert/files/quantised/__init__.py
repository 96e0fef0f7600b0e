"""Reads matrices that are stored in fewer than 16 bits."""
