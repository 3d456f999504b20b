"""Modules as immutable values, and the bridge that lets autograd differentiate them."""
