"""Switch the encoder's two blocks off in failing cases, and see which one a fault needs."""

from collections.abc import Callable, Sequence

import numpy as np

from refnn.conformance.calling.observation import Caller, NotApplicable, Observation, Violation
from refnn.conformance.cases.case import Case

ATTENTION, FEED_FORWARD = "self_attn.out_proj", "linear2"


def faulty_block(subject: Caller, failures: Sequence[Observation]) -> list[str]:
    gradients = all(seen.gradients for seen in failures)
    cases = [seen.case for seen in failures if seen.gradients == gradients and not seen.given][:6]
    if gradients and len({name for seen in failures for name in seen.verdict.ratios}) == 1:
        return []  # that gradient says more

    def fails(case: Case, off: tuple[str, ...]) -> bool:
        zeroed = {n: np.zeros_like(p) for n, p in case.params.items() if n.startswith(off)}
        try:
            seen = subject.observe(
                case.but(params=case.params | zeroed), "backward" if gradients else "forward"
            )
        except (Violation, NotApplicable):
            return False
        # Zero weights do not switch NaN off, and a block that is off still has gradients of its
        # own.
        own = tuple(f"grads.{name}" for name in off)
        return seen.is_finite and any(not name.startswith(own) for name in seen.verdict.ratios)

    def shows(*off: str, edit: Callable[[Case], Case] = lambda case: case) -> bool:
        return any(fails(edit(case), off) for case in cases)

    # Under pre-norm, the norms show only through a block.
    post_norm = subject.limits.allows("norm_first", False)
    if shows(ATTENTION, FEED_FORWARD, edit=lambda case: case.but(norm_first=not post_norm)):
        return [
            "The fault is in a layer norm or a residual: it fails with attention and the "
            "feed-forward block off."
        ]
    in_attention, in_feed_forward = shows(FEED_FORWARD), shows(ATTENTION)
    has_pre_norm = any(case.config.norm_first for case in cases)
    if in_attention and in_feed_forward:
        shared = "the linear maps or pre-norm" if has_pre_norm else "the linear maps"
        return [f"The fault is in what both blocks share, such as {shared}: each fails alone."]
    if in_attention:
        return [
            "The fault is in attention: it fails with the feed-forward block off, and not "
            "with attention off."
        ]
    if in_feed_forward:
        return [
            "The fault is in the feed-forward block: it fails with attention off, and not "
            "with that block off."
        ]
    return []
