"""Pretrained BERT, RoBERTa and DistilBERT encoders, from Hugging Face's files."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, Arrays, Seed, own_parameter, real_array
from refnn.core.module import Module
from refnn.layers.encoder import TransformerEncoderLayer
from refnn.layers.parts import Dropout, LayerNorm
from refnn.layers.stack import TransformerEncoder
from refnn.training.embedding import Embedding
from refnn.weights.files import FilePath, read_tensors
from refnn.weights.shards import tensor_files

# The file's names for q, k and v, and then for these parts of a layer.
_PARTS = ("self_attn.out_proj", "norm1", "linear1", "linear2", "norm2")
_BERT = (
    "encoder.layer.{}.",
    (
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    ),
)
_DISTILBERT = (
    "transformer.layer.{}.",
    (
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    ),
)
_NAMES = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "distilbert": _DISTILBERT}
_DISTILBERT_OPTIONS = {
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
}
_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "silu")},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
_IMPLEMENTED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # the model has code of its own
}


class BertEmbeddings(Module):
    """Words, positions and token types, summed and normalised. RoBERTa has a `padding_id`."""

    word_embeddings: Embedding
    position_embeddings: Embedding
    token_type_embeddings: Embedding | None
    LayerNorm: LayerNorm
    padding_id: int | None = None

    def __call__(self, input_ids: ArrayLike, token_type_ids: ArrayLike | None = None) -> Array:
        ids = real_array(input_ids, "input_ids")
        skipped = 0 if self.padding_id is None else self.padding_id + 1
        longest = self.position_embeddings.num_embeddings - skipped
        if ids.ndim != 2 or ids.shape[1] > longest:
            raise ValueError(
                f"input_ids has shape {ids.shape}; expected (batch, sequence), with at most "
                f"{longest} tokens"
            )
        positions = np.arange(ids.shape[1])
        if self.padding_id is not None:  # real tokens count from it, and padding stays at it
            is_real = ids != self.padding_id
            positions = np.cumsum(is_real, 1) * is_real + self.padding_id
        x = self.word_embeddings(ids)
        if self.token_type_embeddings is not None:
            types = np.zeros(ids.shape, int) if token_type_ids is None else token_type_ids
            x = x + self.token_type_embeddings(types)
        elif token_type_ids is not None:
            raise ValueError("token_type_ids was given, but this model has no token types")
        return self.LayerNorm(x + self.position_embeddings(positions))


class Bert(Module):
    """From token ids to the last hidden state. The padding mask is `attention_mask == 0`."""

    embeddings: BertEmbeddings
    encoder: TransformerEncoder
    dropout: Dropout

    def __call__(
        self,
        input_ids: ArrayLike,
        src_key_padding_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        training: bool = False,
        rng: Seed = None,
    ) -> Array:
        x = self.dropout(self.embeddings(input_ids, token_type_ids), training, rng)
        return self.encoder(x, None, src_key_padding_mask, training, rng)


def pretrained(name_or_folder: FilePath) -> Bert:
    """The encoder in a folder with a config.json and safetensors, or of that name on
    huggingface.co.

    Heads, such as a pooler or a classifier, are left out. Weights keep their dtype.
    """
    folder = _folder(name_or_folder, "config.json")
    config = _config(folder / "config.json")
    try:
        template = _template(config)
    except KeyError as error:
        raise ValueError(f"{folder / 'config.json'} has no {error}") from None
    files = tensor_files(_folder(name_or_folder, "model*.safetensors*"))
    word = "embeddings.word_embeddings.weight"
    prefix = next((name.removesuffix(word) for name in files if name.endswith(word)), "")

    def read(name: str) -> Array:
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )
        if not (found := [prefix + n for n in (name, old) if prefix + n in files]):
            raise ValueError(f"{name_or_folder} has no tensor {prefix + name!r}")
        return own_parameter(read_tensors(files[found[0]], names=found[:1])[0][found[0]], name)

    tables = [
        f"{name}.weight" for name, x in vars(template.embeddings).items() if isinstance(x, Module)
    ]
    arrays: Arrays = {
        f"embeddings.{n}": read(f"embeddings.{n}") for n in (*tables, "LayerNorm.bias")
    }
    start, theirs = _NAMES[config["model_type"]]
    for n in range(len(template.encoder)):
        for kind in ("weight", "bias"):
            q, k, v, *others = (read(f"{start.format(n)}{name}.{kind}") for name in theirs)
            arrays[f"encoder.layers.{n}.self_attn.in_proj_{kind}"] = own_parameter(
                np.concatenate([q, k, v]), kind
            )
            arrays |= {
                f"encoder.layers.{n}.{p}.{kind}": x for p, x in zip(_PARTS, others, strict=True)
            }
    return template._filled(arrays)


def _folder(name: FilePath, pattern: str) -> Path:
    if os.path.isdir(name):
        return Path(name)
    if not isinstance(name, str) or name.startswith((".", os.sep)) or name.count("/") > 1:
        raise FileNotFoundError(
            f"there is no folder {name}; expected one, or a name on huggingface.co"
        )
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError:
        raise ValueError(
            f"there is no folder {name}, and a download needs huggingface_hub; in refnn's folder, "
            'run: pip install ".[hub]"'
        ) from None
    return Path(snapshot_download(name, allow_patterns=[pattern]))


def _config(path: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
    if config.get("model_type") == "distilbert":
        config |= {ours: config[n] for n, ours in _DISTILBERT_OPTIONS.items() if n in config}
        config |= {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
    config = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2} | config
    supported = {"model_type": list(_NAMES), "hidden_act": list(_ACTIVATIONS)}
    supported |= {name: [value, None] for name, value in _IMPLEMENTED.items()}  # type: ignore[list-item]
    for name, values in supported.items():
        if config.get(name) not in values:
            expected = " or ".join(dict.fromkeys(map(repr, values)))
            raise ValueError(
                f"{path} has {name} = {config.get(name)!r}; refnn implements {expected}"
            )
    return config


def _template(config: dict[str, Any]) -> Bert:
    width, eps, rate = (
        config["hidden_size"],
        config["layer_norm_eps"],
        config.get("hidden_dropout_prob", 0.1),
    )
    embeddings = BertEmbeddings(
        Embedding(config["vocab_size"], width),
        Embedding(config["max_position_embeddings"], width),
        Embedding(config["type_vocab_size"], width) if config["type_vocab_size"] else None,
        LayerNorm(eps),
        config.get("pad_token_id", 1) if "roberta" in config["model_type"] else None,
    )
    activation = _ACTIVATIONS[config["hidden_act"]]
    layer = TransformerEncoderLayer(
        config["num_attention_heads"], config["intermediate_size"], rate, activation, eps
    )
    return Bert(
        embeddings, TransformerEncoder([layer] * config["num_hidden_layers"]), Dropout(rate)
    )
