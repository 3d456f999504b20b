"""Weights in and out: refnn's own files, and those of PyTorch, mlr3torch and e3x."""

from refnn.weights.bert import pretrained
from refnn.weights.foreign import to_flax
from refnn.weights.saving import load, load_state, save

__all__ = ["load", "load_state", "pretrained", "save", "to_flax"]
