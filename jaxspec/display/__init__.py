"""Results as people see them: in terminals, in notebooks and as plots."""
