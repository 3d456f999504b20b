"""Modules as immutable values. Read module.py: the other files serve it."""
