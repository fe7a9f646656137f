"""What depends on the hardware: the cost model, kernels, and the rules for each backend."""
