"""What a small model needs beside the layers: an embedding, pooling, a loss and optimisers."""

from refnn.training.embedding import Embedding
from refnn.training.loss import cross_entropy
from refnn.training.optimizers import adamw, clip_by_global_norm, sgd
from refnn.training.pooling import masked_mean, segment_sum
from refnn.training.vectors import flatten

__all__ = [
    "Embedding",
    "adamw",
    "clip_by_global_norm",
    "cross_entropy",
    "flatten",
    "masked_mean",
    "segment_sum",
    "sgd",
]
