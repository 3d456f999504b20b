"""Find the known deviation, or the pair, under which a failing backend agrees.

Deviations are tried from the most specific to the most general. A cheap screen compares each with
the backend on a few failing cases. Those that come near then face the judge on fresh cases, and get
their name only if they agree with all and explain new failures.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from refnn.conformance.calling.observation import Observation
from refnn.conformance.cases.formats import PRODUCTS
from refnn.conformance.explaining.agreement import agrees, explains, injected
from refnn.conformance.explaining.conditions import separating
from refnn.conformance.explaining.screen import (
    LARGE,
    Budget,
    Candidate,
    Yardstick,
    plausible,
    size_of,
)
from refnn.conformance.judging.rounding import Arithmetic
from refnn.conformance.targets.shared.deviation import CATALOGUE, Deviation, variants

Fresh = Callable[[bool], Iterable[Observation]]  # gradients or outputs on unseen cases

WITNESSES = 6  # failing cases for the screen
TO_EXPLAIN = 2  # fresh failures
MOST_CANDIDATES = 12  # of one rank
BUDGET = 4e8  # values
FEWEST_ALONE = 16  # elements of a result that is the only evidence


@dataclass
class Diagnosis:
    """`matches` has one candidate if the cause is known, and more if they cannot be told apart."""

    matches: list[Candidate] = field(default_factory=list)
    partial: list[Candidate] = field(default_factory=list)  # fit the failures, but not the rest
    gradients_only: bool = False
    gradients_unexplained: bool = False


def diagnose(failures: Sequence[Observation], fresh: Fresh | None = None) -> Diagnosis:
    """`failures` are observations of one target that the judge rejected."""
    is_plain = any("y" in seen.verdict.ratios for seen in failures)

    def essential(seen: Observation) -> Observation:
        """Where the output is wrong, an extra such as lse may be wrong in any way."""
        return (
            dataclasses.replace(seen, results={"y": seen.output})
            if is_plain and seen.extras
            else seen
        )

    failures = [seen for seen in map(essential, failures) if not seen.verdict.passed] or failures
    outputs = [seen for seen in failures if not seen.gradients]
    gradients = [seen for seen in failures if seen.gradients]
    budget = Budget(BUDGET if fresh else 8 * BUDGET)
    # An iterator from `tee` can be copied, which replays it without calling the backend again.
    streams = (
        {kind: itertools.tee(map(essential, fresh(kind)), 1)[0] for kind in (False, True)}
        if fresh
        else {}
    )
    search = Search(outputs or gradients, streams.get(not outputs), budget)
    found = Diagnosis(search.matches(), search.partial[:1], gradients_only=not outputs)
    if not fresh or not found.matches:
        return found
    if not outputs:  # the right outputs speak against those that change them
        if len(found.matches) > 1:
            right = list(itertools.islice(copy.copy(streams[False]), 24))
            found.matches = [
                c
                for c in found.matches
                if all(agrees(c, seen) for seen in right) and (right or c[0].shows_in != "output")
            ] or found.matches
        return found
    # A port's backward pass need not be the derivative of its wrong forward pass.
    others = [*gradients, *itertools.islice(copy.copy(streams[True]), 40)]
    standing = [c for c in found.matches if all(agrees(c, seen) for seen in others)]
    if not standing and len(found.matches) == 1 and gradients:
        (base,) = found.matches
        second = Search(
            [seen for seen in others if not agrees(base, seen)], streams[True], budget, base
        )
        standing = second.singles(most_rank=0)[:1]
        found.gradients_unexplained = not standing
    found.matches = standing or found.matches
    return found


class Search:
    """For extensions of `base` that explain `failures`: all outputs, or all gradients."""

    def __init__(
        self,
        failures: Sequence[Observation],
        fresh: Iterator[Observation] | None,
        budget: Budget,
        base: Candidate = (),
    ) -> None:
        self.failures = sorted(failures, key=lambda seen: (not seen.is_finite, size_of(seen)))
        self.fresh, self.budget, self.base = fresh, budget, base
        wrong = {name for seen in failures for name in seen.verdict.ratios}
        present = list(dict.fromkeys(name for seen in failures for name in seen.results))
        self.wrong = [name for name in present if name in wrong] if not base else present
        self.is_partly_right = len(self.wrong) < len(present) and "y" not in self.wrong
        names = ["y"] if "y" in self.wrong else self.wrong
        smallest = size_of(self.failures[0])
        chosen = [seen for seen in self.failures if size_of(seen) <= max(8 * smallest, LARGE)][
            :WITNESSES
        ]
        self.witnesses = [Yardstick(seen, base, names, budget) for seen in chosen]
        self.witnesses = [w for w in self.witnesses if w.start.largest > 1] or self.witnesses
        # A case of a few elements fits too much.
        self.witnesses.sort(
            key=lambda w: w.seen.results[w.names[0]].size < FEWEST_ALONE if w.names else True
        )
        self.partial: list[Candidate] = []
        self.promising: dict[Candidate, float] = {}

    def matches(self) -> list[Candidate]:
        first = self.failures[0]
        if self.fresh is None and sum(x.size for x in first.results.values()) < FEWEST_ALONE:
            return []
        found = self.singles() or self._products() or self._conditional()
        return found or (self._pairs() if self.witnesses[0].size <= LARGE else [])

    def singles(self, most_rank: int = 9) -> list[Candidate]:
        for group in self._groups(most_rank):
            near = (c for deviation in group for c in self._screened(deviation))
            found: list[Candidate] = []
            for candidate in itertools.islice(near, MOST_CANDIDATES):
                if any(known[len(self.base)].name == candidate[0].name for known in found):
                    continue  # at other sites, or with more digits
                if confirmed := next(
                    (c for c in self._completed(candidate) if self._is_confirmed(c)), None
                ):
                    found.append(confirmed)
                    if candidate[0].rank or self.witnesses[0].size > LARGE:
                        break
            if (
                found
            ):  # the simplest, and of fragile ones the one that breaks least where nothing is wrong
                merits = {c: (len(c), len(found) > 1 and self._false_alarms(c)) for c in found}
                return [c for c in found if merits[c] == min(merits.values())]
        return []

    def _false_alarms(self, candidate: Candidate) -> int:
        """How often a fragile deviation gives NaN where the backend is right."""
        right = (seen for seen in self._fresh() if candidate[-1].fragile and seen.verdict.passed)
        sure = (seen for seen in right if seen.verdict.quality == "conclusive")
        return sum(not injected(candidate, seen).is_finite for seen in sure)

    def _groups(self, most_rank: int) -> Iterator[list[Deviation]]:
        """The deviations of each rank, with their sites and any listed numbers."""
        known: dict[str, Deviation] = {}
        for seen in (witness.seen for witness in self.witnesses):
            longest = max(max(x.shape, default=1) for x in seen.case.arrays.values())
            longest = max(longest, seen.case.first.size)
            for d in variants(
                seen.case,
                seen.gradients,
                lambda d: d.rank <= most_rank,
                seen.training and bool(seen.given),
            ):
                known |= {
                    f"{d.name}{d.site}{n}": d if n is None else d.with_number(n)
                    for n in d.numbers or [None]
                    if not (d.rank > 2 and type(n) is int and n > longest)
                }
        pool = sorted(known.values(), key=lambda d: (d.rank, d.fragile, not d.subtle))
        passing = (
            seen
            for seen in itertools.islice(self._fresh(), 60)
            if size_of(seen) < LARGE / 4 and seen.verdict.passed
        )
        if self.witnesses[0].size > LARGE and (right := list(itertools.islice(passing, 2))):
            # Only large cases fail, and they are costly. So what shows on small ones comes last.
            sticks = [
                Yardstick(seen, self.base, list(seen.results), Budget(np.inf)) for seen in right
            ]
            pool.sort(key=lambda d: any(stick.distance((d,)).largest > 2 for stick in sticks))
        for _, group in itertools.groupby(pool, lambda d: d.rank):
            yield list(group)

    def _screened(self, deviation: Deviation) -> Iterator[Candidate]:
        first = self.witnesses[0]
        modifiers = [
            m
            for m in CATALOGUE.values()
            if m.shows_in == "modifier" and m.step in first.seen.case.target.steps(first.seen.case)
        ]
        is_recomputed = (
            first.seen.gradients
            and not self.base
            and (
                deviation.shows_in == "dropout gradients"
                or (
                    deviation.shows_in == "output"
                    and deviation.step in ("scores", "softcap", "mask")
                )
            )
        )
        for others in [(), *((m,) for m in modifiers if is_recomputed)]:
            tried = [deviation]
            if deviation.fitted:
                # One case may not reach a threshold, of which there are many to start from.
                fits = (
                    w.fitted(deviation, others)
                    for w in self.witnesses[: 1 + 2 * (len(deviation.fitted) > 3)]
                )
                found = [fit for fit in fits if fit is not None]
                numbers = [
                    n
                    for fit in found
                    for n in (*plausible(fit, first.seen.case), *deviation.fitted)
                ]
                tried = list(map(deviation.with_number, dict.fromkeys(numbers)))
            for candidate in ((each, *others) for each in tried):
                # The yardstick is the reference's, not the candidate's, so one miss may be
                # forgiven.
                forgiven = len(self.witnesses) > 2 and deviation.rank == 0
                misses = (witness for witness in self.witnesses if not witness.is_near(candidate))
                if next(itertools.islice(misses, forgiven, None), None) is None:
                    yield candidate
                if deviation.rank < 2 and not deviation.fragile and not others:
                    self._note_promise(candidate, 1 + forgiven)

    def _note_promise(self, candidate: Candidate, looks: int) -> None:
        """How much of the error it explains, if that is much on one of the first witnesses."""
        shares = (w.distance(candidate).rms / (w.start.rms or 1) for w in self.witnesses)
        if min(first := list(itertools.islice(shares, looks))) < 0.8:
            self.promising[candidate] = float(np.minimum([*first, *shares], 2).mean())

    def _completed(self, candidate: Candidate) -> Iterator[Candidate]:
        """As it is, and then confined to the results that are wrong."""
        yield (*self.base, *candidate)
        if self.is_partly_right:
            names = self.wrong
            text = f"that in {', '.join(names)} alone"
            yield (
                *self.base,
                *candidate,
                Deviation("", text, lambda setup: setattr(setup, "only", names)),
            )

    def _fresh(self) -> Iterator[Observation]:
        return copy.copy(self.fresh) if self.fresh else iter(())

    def _is_confirmed(self, candidate: Candidate) -> bool:
        """Agreeing where nothing is wrong, or nothing is judged, is not enough."""
        self.budget.left -= 16 * self.witnesses[0].size
        if not all(agrees(candidate, seen) for seen in self.failures):
            return False
        if (
            candidate[-1].fragile
            and np.mean([explains(candidate, seen) for seen in self.failures]) < 0.6
        ):
            return False
        if self.fresh is None:
            return explains(candidate, self.failures[0])
        explained = 0
        for seen in self._fresh():
            if not agrees(candidate, seen):
                if len(self.partial) < 6 and any(
                    explains(candidate, seen) for seen in self.failures[:3]
                ):
                    self.partial.append(candidate)
                return False
            explained += explained < TO_EXPLAIN and explains(candidate, seen)
        return explained >= TO_EXPLAIN and self._false_alarms(candidate) < 5

    def _products(self) -> list[Candidate]:
        """Matrix products whose operands are rounded, which the backend has not declared."""
        largest = sorted(
            self.failures, key=lambda seen: -seen.results[next(iter(seen.results))].size
        )[:3]
        for products, habit in (("tf32", ""), ("tf32", "chopping"), ("bfloat16", "")):
            case = largest[0].case
            if case.products or PRODUCTS[products].bits >= case.format.bits:
                continue
            arithmetic = Arithmetic(case.format, products, habit)
            if any(
                seen.expectation.follows(arithmetic, seen.results, seen.expectation.rows, -2)
                for seen in largest
            ):
                declared = (
                    dataclasses.replace(seen, case=seen.case.but(products=products))
                    for seen in self.failures
                )
                if all(seen.verdict.passed for seen in declared):
                    return [(CATALOGUE[f"{products}_products"],)]
        return []

    def _conditional(self) -> list[Candidate]:
        """A deviation that the backend has in some cases, as on a path of its own for them."""
        for candidate in self.partial:
            wrong, right = [seen.case for seen in self.failures], []
            for seen in self._fresh():
                if not agrees(candidate, seen):
                    right.append(seen.case if seen.verdict.passed else None)
                elif not seen.verdict.passed:
                    wrong.append(seen.case)
            cases = [case for case in right if case]
            if (
                len(cases) == len(right) >= 3
                and len(wrong) >= len(self.failures) + TO_EXPLAIN
                and (law := separating(wrong, cases))
            ):
                return [tuple(dataclasses.replace(d, when=law) for d in candidate)]
        return []

    def _pairs(self) -> list[Candidate]:
        """Start from each of the few deviations that explain most."""
        best = sorted(self.promising, key=self.promising.__getitem__)[:3]
        for first in dict.fromkeys([*self.partial[:2], *best]):
            evidence = itertools.chain(self.failures, itertools.islice(self._fresh(), 40))
            left = list(
                itertools.islice((seen for seen in evidence if not agrees(first, seen)), WITNESSES)
            )
            if left and (
                found := Search(left, self.fresh, self.budget, first).singles(most_rank=1)
            ):
                alone = found[0][len(first) :]  # the first may have been a poor fit of the second
                return [c for c in (alone, found[0]) if self._is_confirmed(c)][:1]
        return []


def in_words(candidate: Candidate) -> str:
    when = candidate[0].when
    parts = [str(dataclasses.replace(deviation, when=None)) for deviation in candidate]
    text = "".join(
        (", and " if part.startswith("that ") else ", and with ") + part for part in parts[1:]
    )
    return parts[0] + text + (f", where {when.text}" if when else "")
