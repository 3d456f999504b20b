"""`refnn.pretrained` against transformers, and the search for a fault in a real model."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import refnn
from refnn.cli import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/minilm.py"))
SIZES = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 30,
    "initializer_range": 0.3,
}


def assert_equal_in_float64(ours, theirs, tokens, padding):
    with torch.no_grad():
        expected = theirs.double().eval()(
            torch.tensor(tokens), attention_mask=torch.tensor(~padding)
        )[0]
    got = ours.map(lambda w: w.astype(np.float64))(tokens, src_key_padding_mask=padding)
    np.testing.assert_allclose(got[~padding], expected.numpy()[~padding], rtol=0, atol=1e-10)


@pytest.mark.parametrize("head", ["Model", "ForMaskedLM"])
@pytest.mark.parametrize("kind", ["Bert", "Roberta", "DistilBert"])
def test_a_folder_loads(kind, head, tmp_path):
    torch.manual_seed(0)
    model = getattr(transformers, kind + head)(getattr(transformers, kind + "Config")(**SIZES))
    model.save_pretrained(tmp_path)
    padding = np.arange(7) >= np.array([[7], [4]])
    tokens = np.where(padding, 1, np.random.default_rng(0).integers(2, 30, (2, 7)))
    assert_equal_in_float64(refnn.pretrained(tmp_path), model.base_model, tokens, padding)


@pytest.mark.parametrize(
    "change",
    [
        {"is_decoder": True},
        {"hidden_act": "mish"},
        {"model_type": "gpt2"},
        {"position_embedding_type": "relative_key"},
    ],
)
def test_what_is_not_implemented_is_refused(change, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(transformers.BertConfig(**SIZES).to_dict() | change)
    )
    with pytest.raises(ValueError, match=str(next(iter(change.values())))):
        refnn.pretrained(tmp_path)


def test_minilm_equals_transformers():
    name, inputs = EXAMPLE["MODEL"], EXAMPLE["tokenize"](EXAMPLE["SENTENCES"])
    assert_equal_in_float64(
        refnn.pretrained(name), transformers.AutoModel.from_pretrained(name), *inputs
    )


def test_the_example_pairs_sentences_by_meaning(capsys):
    EXAMPLE["main"]()
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()[1:]]
    assert (np.array(rows, float) - np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dump_of_minilm_passes_until_a_fault_is_planted(dtype, tmp_path, capsys):
    theirs = (
        transformers.AutoModel.from_pretrained(EXAMPLE["MODEL"]).to(getattr(torch, dtype)).eval()
    )
    tokens, padding = EXAMPLE["tokenize"](EXAMPLE["SENTENCES"])
    for status in (0, 1):
        with torch.no_grad():
            states = theirs(
                torch.tensor(tokens),
                attention_mask=torch.tensor(~padding),
                output_hidden_states=True,
            ).hidden_states
        names = ["embeddings", *(f"encoder.layers.{n}" for n in range(6))]
        dump = {
            name: state.float().numpy().astype(dtype)
            for name, state in zip(names, states, strict=True)
        }
        save_file(
            dump | {"inputs.input_ids": tokens, "inputs.attention_mask": 1 - padding},
            tmp_path / "dump",
        )
        assert main(["locate", EXAMPLE["MODEL"], str(tmp_path / "dump")]) == status
        theirs.encoder.layer[3].intermediate.intermediate_act_fn = torch.nn.ReLU()
    assert (
        "is encoder.layers.3: matches the reference with activation ignored"
        in capsys.readouterr().out
    )
