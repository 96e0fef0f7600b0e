"""The configs and weight mappings of audio encoders."""
