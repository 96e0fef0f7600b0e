"""Trains an MTP head against a frozen target."""
