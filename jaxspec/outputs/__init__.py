"""The results of generation, and their display in terminals, notebooks and plots."""
