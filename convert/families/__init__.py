"""Holds the weight mapping of each model family and its MTP head."""
