"""Find the known deviation, or the pair, under which a failing backend agrees.

A cheap screen compares the backend with each deviation's exact result on a few failing cases. The
survivors then face the judge on fresh cases. A name is given only if one alone survives, and it
has explained fresh failures.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from refnn.conformance.deviations import CATALOGUE
from refnn.conformance.judge import STAGES, Expectation, compare_once
from refnn.conformance.reference import Deviation, Reference, ReferenceBackend
from refnn.conformance.subject import Observation
from refnn.core.arrays import Arrays

Candidate = tuple[Deviation, ...]
Fresh = Callable[[bool], Iterable[Observation]]  # gradients or outputs on unseen cases

WITNESSES = 6
FRESH_FAILURES_TO_EXPLAIN = 2
MOST_CANDIDATES = 48


@dataclass
class Diagnosis:
    """`matches` has one candidate if the cause is known, and more if they cannot be told apart."""

    matches: list[Candidate] = field(default_factory=list)
    partial: list[Candidate] = field(default_factory=list)  # fit the failures, but not the rest
    gradients_only: bool = False
    gradients_unexplained: bool = False


def diagnose(failures: Sequence[Observation], fresh: Fresh) -> Diagnosis:
    """`failures` are observations of one layer that the judge rejected."""
    outputs = [seen for seen in failures if not seen.gradients]
    gradients = [seen for seen in failures if seen.gradients]
    if not outputs:
        found = Diagnosis(*_search(gradients, fresh, ()), gradients_only=True)
        if len(found.matches) > 1:  # the right outputs speak against those that change them
            found.matches = _survivors(found.matches, fresh(False))[0] or found.matches
        return found
    found = Diagnosis(*_search(outputs, fresh, ()))
    if not found.matches:
        return found
    # A port's backward pass need not be the derivative of its wrong forward pass.
    standing, counterexamples = _survivors(found.matches, itertools.chain(gradients, fresh(True)))
    if not standing and len(found.matches) == 1:
        standing, _ = _search(counterexamples, fresh, found.matches[0])
        standing = standing * (len(standing) == 1)
        found.gradients_unexplained = not standing and bool(gradients)
    found.matches = standing or found.matches
    return found


def _search(
    failures: Sequence[Observation], fresh: Fresh, base: Candidate
) -> tuple[list[Candidate], list[Candidate]]:
    """The extensions of `base` that fit everything, and those that fit only the failures."""
    gradients, layer = failures[0].gradients, failures[0].case.layer
    shown = ("output", "gradients") if gradients else ("output",)
    pool = [
        d for d in CATALOGUE.values() if d.layer == layer and d.shows_in in shown and d not in base
    ]
    by_size = sorted(failures, key=lambda seen: seen.case.x.size)
    witnesses = [_Witness(seen, base) for seen in by_size[:WITNESSES]]

    def screened(candidates: Iterable[Candidate]) -> list[Candidate]:
        close = ((*base, *c) for c in candidates if _passes_screen(c, witnesses))
        return list(itertools.islice(close, MOST_CANDIDATES))

    fitting, counterexamples = _survivors(screened((d,) for d in pool), by_size)
    matches, unrefuted, more = _confirmed(fitting, fresh(gradients), base)
    if not matches and not base:
        # One that agrees everywhere and explains nothing would do the same with any partner.
        pool = [d for d in pool if (d,) not in unrefuted]
        # What refuted the singles shows the second fault, if there is one.
        extra = sorted([*more, *counterexamples], key=lambda seen: seen.case.x.size)
        witnesses = [
            w for w in (_Witness(seen, base) for seen in extra[:2]) if w.margin > 1
        ] + witnesses
        pairs, _ = _survivors(screened(itertools.combinations(pool, 2)), [*more, *by_size])
        matches, *_ = _confirmed(pairs, fresh(gradients), base)
    if matches or not fitting:
        return matches, []
    known = [(seen, Expectation(seen.case, gradients, base)) for seen in by_size[:8]]
    return [], [c for c in fitting if sum(_explains(c, *failure) for failure in known) >= 4]


class _Witness:
    """A failing observation, with the reference's tolerance as a yardstick."""

    def __init__(self, seen: Observation, base: Candidate) -> None:
        self.seen, self.base = seen, base
        expectation = Expectation(seen.case, seen.gradients, base)
        self.unchanged, self.bounds = expectation.exact, expectation.bounds(STAGES[1])
        self.core = seen.case.core_rows()
        self.rows = None if seen.gradients else self.core
        self.margin = compare_once(seen.results, self.unchanged, self.bounds, self.rows).margin
        self._known: dict[Candidate, tuple[bool, bool]] = {}

    def is_near(self, candidate: Candidate) -> bool:
        if any(d.fragile and self._look((d,))[1] for d in candidate):
            return True
        # Most deviations do nothing on a given case, which makes most pairs free.
        active = tuple(d for d in candidate if not d.fragile and self._look((d,))[0])
        return bool(active) and self._look(active)[1]

    def _look(self, candidate: Candidate) -> tuple[bool, bool]:
        """Whether the candidate changes the result, and whether it comes near the backend's."""
        if candidate not in self._known:
            self._known[candidate] = self._evaluate((*self.base, *candidate))
        return self._known[candidate]

    def _evaluate(self, deviations: Candidate) -> tuple[bool, bool]:
        seen = self.seen
        if deviations[-1].fragile:
            return True, _agrees(deviations, seen)
        reference = Reference(seen.case, deviations)
        exact = reference.results(seen.gradients)
        # Where the deviation gives NaN or leaves a query no key, the backend may give anything.
        # That holds with attention's weights at zero too, where no exact number changes.
        usable = seen.case.layer == "dense" or ~reference.case.keyless()
        same = all(np.array_equal(exact[name], self.unchanged[name]) for name in exact)
        if same and np.all(usable | ~self.core):
            return False, False
        if seen.gradients and not (np.all(usable) and _is_finite(exact)):
            return True, True
        rows = None if self.rows is None else self.rows & usable & np.isfinite(exact["y"]).all(-1)
        margin = compare_once(seen.results, exact, self.bounds, rows).margin
        return True, margin < min(max(4, self.margin / 10), 0.8 * self.margin)


def _passes_screen(candidate: Candidate, witnesses: list[_Witness]) -> bool:
    """The yardstick is the reference's, not the candidate's, so one miss is forgiven."""
    misses = (witness for witness in witnesses if not witness.is_near(candidate))
    forgiven = len(witnesses) > 2
    return next(itertools.islice(misses, forgiven, None), None) is None


def _agrees(candidate: Candidate, seen: Observation) -> bool:
    return Expectation(seen.case, seen.gradients, candidate).judge(seen.results).passed


def _survivors(
    candidates: list[Candidate], observations: Iterable[Observation]
) -> tuple[list[Candidate], list[Observation]]:
    """The candidates that agree with every observation, and the observations that refuted some."""
    counterexamples = []
    for seen in observations if candidates else ():
        agreeing = [candidate for candidate in candidates if _agrees(candidate, seen)]
        if len(agreeing) < len(candidates):
            counterexamples.append(seen)
        if not (candidates := agreeing):
            break
    return candidates, counterexamples


def _confirmed(
    candidates: list[Candidate], fresh: Iterable[Observation], base: Candidate
) -> tuple[list[Candidate], list[Candidate], list[Observation]]:
    """The survivors that explain failures, followed by what `_survivors` gives.

    Agreeing where nothing is wrong, or nothing is judged, is not enough.
    """
    explained = dict.fromkeys(candidates, 0)
    counterexamples = []
    for seen in fresh if candidates else ():
        candidates, refuting = _survivors(candidates, [seen])
        counterexamples += refuting
        if not candidates:
            break
        without = Expectation(seen.case, seen.gradients, base)
        for candidate in candidates:
            if explained[candidate] < FRESH_FAILURES_TO_EXPLAIN:
                explained[candidate] += _explains(candidate, seen, without)
    confirmed = [c for c in candidates if explained[c] >= FRESH_FAILURES_TO_EXPLAIN]
    return confirmed, candidates, counterexamples


def _explains(candidate: Candidate, seen: Observation, without: Expectation) -> bool:
    """Whether an observation that the candidate agrees with is a failure that it predicts."""
    if without.judge(seen.results).passed:
        return False
    if any(deviation.fragile for deviation in candidate):
        # Such a formula has wide tolerances, so it must itself fail here, and in the same way.
        injected = ReferenceBackend(candidate).results(seen.case, seen.gradients)
        same_way = _is_finite(injected) == _is_finite(seen.results)
        return same_way and not without.judge(injected).passed
    verdict = Expectation(seen.case, seen.gradients, candidate).judge(seen.results)
    return verdict.quality == "conclusive"


def _is_finite(results: Arrays) -> bool:
    return all(np.isfinite(result).all() for result in results.values())
