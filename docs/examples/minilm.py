"""Embed sentences with all-MiniLM-L6-v2, whose six BERT layers are refnn's encoder layer.

    pip install huggingface_hub tokenizers
    python docs/examples/minilm.py

The first run downloads 90 MB. It needs no PyTorch.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import refnn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is having a long nap on the couch this afternoon.",
    "Interest rates rose again.",
    "Borrowing money has become more expensive.",
]
BERT_NAMES = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


class Embeddings(refnn.Module):
    """BERT's input stage. Its fields have the names that the file uses."""

    word_embeddings: refnn.Embedding
    position_embeddings: refnn.Embedding
    token_type_embeddings: refnn.Embedding
    LayerNorm: refnn.LayerNorm

    def __call__(self, tokens):  # (batch, sequence) -> (batch, sequence, feature)
        x = self.word_embeddings(tokens) + self.token_type_embeddings(np.zeros_like(tokens))
        return self.LayerNorm(x + self.position_embeddings(np.arange(tokens.shape[1])))


def renamed(weights, prefix):
    """One BERT layer's weights under refnn's names, with query, key and value stacked."""
    layer = {}
    for kind in ("weight", "bias"):
        qkv = [weights[f"{prefix}attention.self.{n}.{kind}"] for n in ("query", "key", "value")]
        layer[f"self_attn.in_proj_{kind}"] = np.concatenate(qkv)
        for ours, theirs in BERT_NAMES.items():
            layer[f"{ours}.{kind}"] = weights[f"{prefix}{theirs}.{kind}"]
    return layer


def load_minilm(dtype=np.float32):
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {n: w.astype(dtype) for n, w in weights.items() if not n.endswith("position_ids")}
    sizes = config["vocab_size"], config["max_position_embeddings"], config["type_vocab_size"]
    embeddings = Embeddings(
        *(refnn.Embedding(size, config["hidden_size"]) for size in sizes),
        refnn.LayerNorm(config["layer_norm_eps"]),
    )
    layer = refnn.TransformerEncoderLayer(
        nhead=config["num_attention_heads"],
        dim_feedforward=config["intermediate_size"],
        activation=config["hidden_act"],
        layer_norm_eps=config["layer_norm_eps"],
        norm_first=False,
    )
    layers = [
        refnn.load(renamed(weights, f"encoder.layer.{n}."), layer)
        for n in range(config["num_hidden_layers"])
    ]
    return refnn.Sequential(refnn.load(weights, embeddings, prefix="embeddings."), *layers)


def tokenize(sentences):
    """Tokens padded to the longest sentence, and a mask that is True at the padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded]) == 0


def main():
    tokens, padding = tokenize(SENTENCES)
    hidden = load_minilm()(tokens, src_key_padding_mask=padding)  # (batch, sequence, 384)
    vectors = refnn.masked_mean(hidden, padding)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print("Cosine similarities:")
    for sentence, row in zip(SENTENCES, vectors @ vectors.T, strict=True):
        print(*(f"{value:5.2f}" for value in row), "", sentence)


if __name__ == "__main__":
    main()
