"""Properties of the irrep Dense."""

import math

import numpy as np

from refnn import irreps
from refnn.conformance.case import Case
from refnn.conformance.judge import Bound, Expectation, Verdict, compare
from refnn.conformance.properties.base import holds, some
from refnn.conformance.subject import Subject


@holds("dense", "rotating the input rotates the output", some(16, lambda r: r["max_degree"]))
def rotation(subject: Subject, case: Case) -> Verdict:
    turn = irreps.wigner_d(irreps.random_rotation(case.seed), irreps.layout_of(case.x.shape)[1])
    turned = case.but(x=case.format.rounded(irreps.rotate(case.x.astype(float), turn)))
    first, second = subject.forward(case), subject.forward(turned)
    straight, rotated = Expectation(case), Expectation(turned)

    def bounds(runs: int) -> dict[str, Bound]:
        # Rotating the first output mixes its errors across the components of a degree.
        mixed = np.abs(turn).T @ straight.bounds(runs)["y"].tolerance
        own = rotated.bounds(runs)["y"]
        return {"y": Bound(own.tolerance + mixed, own.coarse)}

    return compare({"y": second}, {"y": turn.T @ first}, bounds)


@holds(
    "dense",
    "reflecting the input reflects the output",
    some(16, lambda r: r["max_degree"] or r["parities"] > 1),
)
def reflection(subject: Subject, case: Case) -> Verdict:
    first, second = subject.forward(case), subject.forward(case.but(x=irreps.reflect(case.x)))
    return Expectation(case).judge_pair(first, irreps.reflect(second))


@holds(
    "dense",
    "a zero input gives the bias on 0+, and zeros elsewhere",
    some(12, lambda r: r["use_bias"]),
)
def bias_on_scalars(subject: Subject, case: Case) -> Verdict:
    zero = case.but(x=np.zeros_like(case.x))
    return Expectation(zero).judge({"y": subject.forward(zero)})


@holds(
    "dense",
    "nothing mixes across degree, parity or m",
    some(16, lambda r: r["max_degree"] or r["parities"] > 1),
)
def no_mixing(subject: Subject, case: Case) -> Verdict:
    rng = np.random.default_rng(case.seed)
    components = case.x.shape[-3:-1]
    alone = (np.arange(math.prod(components)) == rng.integers(math.prod(components))).reshape(
        components
    )
    lit, dark = case.but(x=case.x * alone[..., None]), case.but(x=np.zeros_like(case.x))
    others = np.broadcast_to(~alone, case.x.shape[:-1])
    return Expectation(lit).judge_pair(subject.forward(dark), subject.forward(lit), others)


@holds("dense", "any leading axes act as one", some(12, lambda r: r["leading_axes"] != 1))
def leading_axes(subject: Subject, case: Case) -> Verdict:
    flat = case.but(x=case.x.reshape(-1, *case.x.shape[-3:]), dy=None)
    first, second = subject.forward(case), subject.forward(flat)
    return Expectation(case).judge_pair(first, second.reshape(first.shape))
