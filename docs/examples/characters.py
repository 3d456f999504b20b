"""Train a tiny causal model on the characters of a text, and sample from it.

    python characters.py [TEXT_FILE]

Without a file it learns sums in words, such as "three plus four is seven." Those can be marked.
"""

import math
import sys
from collections.abc import Iterable
from pathlib import Path

import autograd
import numpy as np

import refnn

CONTEXT, WIDTH, BATCH, STEPS = 32, 48, 16, 1200
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight"]
SUMS = [f"{NUMBERS[a]} plus {NUMBERS[b]} is {NUMBERS[a + b]}." for a in range(5) for b in range(5)]


class CharacterModel(refnn.Module):
    characters: refnn.Embedding
    positions: refnn.Embedding
    encoder: refnn.TransformerEncoder

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        """(batch, length) -> the logits of each next character, (batch, length, alphabet)."""
        x = self.characters(codes) + self.positions(np.arange(codes.shape[1]))
        return self.encoder(x) @ self.characters.weight.T  # tied: one table reads and writes


def blank_model(alphabet: int) -> CharacterModel:
    small = refnn.initializers.normal(0.1)  # the tied table also sets the size of the first logits
    layer = refnn.TransformerEncoderLayer(
        4, 2 * WIDTH, 0.0, "gelu", norm_first=True, is_causal=True
    )
    return CharacterModel(
        refnn.Embedding(alphabet, WIDTH, weight_init=small),
        refnn.Embedding(CONTEXT, WIDTH, weight_init=small),
        refnn.TransformerEncoder([layer] * 2, refnn.LayerNorm()),
    )


def loss(model: CharacterModel, windows: np.ndarray) -> np.ndarray:
    return refnn.cross_entropy(model(windows[:, :-1]), windows[:, 1:])


def windows_of(codes: np.ndarray, starts: Iterable[int]) -> np.ndarray:
    return np.stack([codes[start : start + CONTEXT + 1] for start in starts])


def learning_rate(step: int) -> float:
    """A linear warm-up, then half a cosine."""
    return 0.01 * min((step + 1) / 50, (1 + math.cos(math.pi * step / STEPS)) / 2)


def decay(name: str) -> float:
    return 0.0 if "norm" in name or "bias" in name else 0.05


def trained(model: CharacterModel, codes: np.ndarray, rng: np.random.Generator) -> CharacterModel:
    state: dict[str, np.ndarray] = {}
    for step in range(STEPS):
        batch = windows_of(codes, rng.integers(len(codes) - CONTEXT, size=BATCH))
        value, grads = autograd.value_and_grad(loss)(model, batch)
        grads = refnn.clip_by_global_norm(grads, 1.0)
        model, state = refnn.adamw(model, grads, state, lr=learning_rate(step), weight_decay=decay)
        if step % 200 == 0:
            print(f"step {step:4} of {STEPS}: loss {value:.3f}")
    return model


def sampled(
    model: CharacterModel, start: np.ndarray, count: int, rng: np.random.Generator
) -> list[int]:
    codes = list(start)
    for _ in range(count):
        logits = model(np.array([codes[-CONTEXT:]]))[0, -1]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        codes.append((logits / 0.7 + rng.gumbel(size=len(logits))).argmax())
    return codes[len(start) :]


def main() -> None:
    rng, paths = np.random.default_rng(0), sys.argv[1:]
    text = Path(paths[0]).read_text("utf-8-sig") if paths else "".join(rng.choice(SUMS, 2000))
    if len(text) < 20 * CONTEXT:
        sys.exit(f"the text has {len(text)} characters; expected at least {20 * CONTEXT}")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    seen, held_out = np.split(codes, [len(codes) * 9 // 10])

    model = trained(blank_model(len(alphabet)).init(seen[None, :CONTEXT], rng), seen, rng)
    test = windows_of(held_out, range(0, len(held_out) - CONTEXT, CONTEXT)[:500])
    print(f"held-out loss {loss(model, test):.3f}, against {math.log(len(alphabet)):.3f} by chance")
    sample = "".join(alphabet[sampled(model, held_out[:CONTEXT], 1000, rng)])
    print(repr(sample[:200]))
    if not paths:
        marks = [f"{sentence}." in SUMS for sentence in sample.split(".")[1:-1]]
        print(f"{sum(marks)} of {len(marks)} sampled sums are right")


if __name__ == "__main__":
    main()
