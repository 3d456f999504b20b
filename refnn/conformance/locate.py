"""When no known deviation fits, say where the fault lies and when it shows."""

from collections.abc import Callable, Sequence

import numpy as np

from refnn import irreps
from refnn.conformance.build import build
from refnn.conformance.case import Case
from refnn.conformance.judge import Expectation, describe
from refnn.conformance.recipe import SIMPLEST, SIZES, Recipe
from refnn.conformance.subject import Observation, OutsideLimits, Subject, Violation

_ATTENTION, _FEED_FORWARD = "self_attn.out_proj", "linear2"


def wrong_parts(failures: Sequence[Observation]) -> list[str]:
    """The gradients or irrep blocks that are wrong, if only some are."""
    outputs = [seen for seen in failures if not seen.gradients]
    wrong: dict[str, None] = {}
    present: set[str] = set()
    for seen in outputs or failures:
        ratios = Expectation(seen.case, seen.gradients).judge(seen.results).ratios
        if seen.gradients:
            wrong |= dict.fromkeys(map(describe, ratios))
            present |= set(map(describe, seen.results))
        elif seen.case.layer == "dense" and ratios:
            for name, parity, components in irreps.blocks(*irreps.layout_of(seen.case.x.shape)):
                present.add(name)
                if (ratios["y"][..., parity, components, :] > 1).any():
                    wrong[name] = None
    return sorted(wrong) if len(wrong) < len(present) else []


def lower_precision(failures: Sequence[Observation]) -> str | None:
    """The next coarser dtype, if every failure would pass in it."""
    lower = {"float64": "float32", "float32": "float16"}.get(failures[0].case.dtype)
    verdicts = (
        Expectation(seen.case.but(dtype=lower), seen.gradients).judge(seen.results)
        for seen in failures
    )
    return lower if lower and all(verdict.passed for verdict in verdicts) else None


def faulty_step(
    subject: Subject, failures: Sequence[Observation], recipes: Sequence[Recipe]
) -> str:
    """Switch the encoder's blocks off in failing cases, and see what the fault needs."""
    gradients = all(seen.gradients for seen in failures)
    cases = [seen.case for seen in failures if seen.gradients == gradients][:6]

    def fails(case: Case) -> bool:
        try:
            results = subject.backward(case) if gradients else {"y": subject.forward(case)}
        except (Violation, OutsideLimits):
            return False
        verdict = Expectation(case, gradients).judge(results)
        if np.isinf(verdict.margin):  # zero weights do not switch NaN off
            return False
        # A block that is switched off still gives gradients to its own last layer.
        off = tuple(
            name for name in (_ATTENTION, _FEED_FORWARD) if not case.params[f"{name}.weight"].any()
        )
        return any(not name.startswith(off) for name in verdict.ratios)

    def shows_in(family: str, *off: str, edit: Callable[[Case], Case] = lambda case: case) -> bool:
        isolated = [build(recipe.but(family=family)) for recipe in recipes[:4]]
        return any(fails(edit(_switched_off(case, off))) for case in cases + isolated)

    # Under pre-norm, the norms show only through a block.
    post_norm = subject.limits.allows("norm_first", False)
    if shows_in("norms", _ATTENTION, _FEED_FORWARD, edit=lambda c: c.but(norm_first=not post_norm)):
        return "a layer norm or a residual: it fails with attention and the feed-forward block off"
    in_attention = shows_in("attention", _FEED_FORWARD)
    in_feed_forward = shows_in("feed_forward", _ATTENTION)
    if in_attention and in_feed_forward:
        return "what both blocks share, such as the linear maps or pre-norm: each fails alone"
    if in_attention:
        return "attention: it fails with the feed-forward block off, and not with attention off"
    if in_feed_forward:
        return "the feed-forward block: it fails with attention off, and not with that block off"
    return ""


def _switched_off(case: Case, prefixes: tuple[str, ...]) -> Case:
    zeroed = {n: np.zeros_like(p) for n, p in case.params.items() if n.startswith(prefixes)}
    return case.but(params=case.params | zeroed)


def shared_conditions(failing: Sequence[Recipe], planned: Sequence[Recipe]) -> list[str]:
    """What every failing recipe has, where that would be unlikely by chance."""
    count = len({str(recipe.but(seed=0, family="")) for recipe in failing})
    layer = failing[0].layer
    found = []
    for axis in [*SIMPLEST[layer], *["d_model"] * (layer == "encoder"), "family"]:
        values = sorted({recipe[axis] for recipe in failing})
        is_size = axis in SIZES or axis == "d_model"
        if is_size and values[0] > 4:
            text, alike = f"{axis} ≥ {values[0]}", [r[axis] >= values[0] for r in planned]
        elif len(values) <= 2 - is_size:
            text = f"{axis} = {' or '.join(map(str, values))}"
            alike = [recipe[axis] in values for recipe in planned]
        else:
            continue
        if np.mean(alike) ** count < 0.003:
            found.append(text)
    return found
