"""Options, shape checks and initialisers around the kernels."""
