"""Embed sentences with all-MiniLM-L6-v2, whose six BERT layers are refnn's encoder layer.

    pip install huggingface_hub tokenizers
    python docs/examples/minilm.py

The first run downloads 90 MB. It needs no PyTorch.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import refnn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is having a long nap on the couch this afternoon.",
    "Interest rates rose again.",
    "Borrowing money has become more expensive.",
]


def tokenize(sentences):
    """Tokens padded to the longest sentence, and a mask that is True at the padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded]) == 0


def main():
    tokens, padding = tokenize(SENTENCES)
    hidden = refnn.pretrained(MODEL)(tokens, src_key_padding_mask=padding)  # (batch, sequence, 384)
    vectors = refnn.masked_mean(hidden, padding)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print("Cosine similarities:")
    for sentence, row in zip(SENTENCES, vectors @ vectors.T, strict=True):
        print(*(f"{value:5.2f}" for value in row), "", sentence)


if __name__ == "__main__":
    main()
