"""What a small model needs beside the layers: an embedding, a loss and two optimisers."""

from refnn.training.embedding import Embedding
from refnn.training.loss import cross_entropy
from refnn.training.optimizers import adamw, sgd

__all__ = ["Embedding", "adamw", "cross_entropy", "sgd"]
