"""The configs and weight mappings of drafters that are stored apart from their target."""
