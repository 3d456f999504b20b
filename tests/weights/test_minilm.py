import runpy
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/minilm.py"))


def test_minilm_equals_transformers_in_float64():
    name, sentences = EXAMPLE["MODEL"], EXAMPLE["SENTENCES"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    bert = transformers.AutoModel.from_pretrained(name).double().eval()
    with torch.no_grad():
        expected = bert(**tokenizer(sentences, padding=True, return_tensors="pt"))[0].numpy()
    tokens, padding = EXAMPLE["tokenize"](sentences)
    assert padding.any()
    got = EXAMPLE["load_minilm"](np.float64)(tokens, src_key_padding_mask=padding)
    print(f"largest error: {np.abs(got - expected).max():.1e}")
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-10)


def test_the_example_pairs_sentences_by_meaning(capsys):
    EXAMPLE["main"]()
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()[1:]]
    assert (np.array(rows, float) - np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]
