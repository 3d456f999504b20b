"""Faulty backends, each with one bug, written by a model that had not seen the kit."""

import re

from . import attention, dense, encoder, small_kernels

FAULTY = {
    re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): value
    for module in (encoder, dense, attention, small_kernels)
    for name, value in vars(module).items()
    if isinstance(value, type) and value.__module__ == module.__name__
}
