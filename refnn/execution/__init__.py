"""How the kernels run: in blocks, on threads, past padding and overflow, and under autograd.

Nothing here restates a formula. The kernels use only `tracing`; the other files wrap the kernels.
"""
