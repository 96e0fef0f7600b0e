"""Implements `jaxspec check`, which verifies that speculation leaves the output unchanged and diagnoses a drafter."""
