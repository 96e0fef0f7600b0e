"""Each hot operation as its plain XLA definition, and the choice of kernels that stand in for it."""
