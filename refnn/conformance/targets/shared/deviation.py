"""A deviation is the reference with one known fault. This file registers them and builds their
steps.

Diagnosis searches the catalogue, `refnn check numpy --inject NAME` runs an entry, and the kit's own
tests use it as their mutations.
"""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from autograd import make_vjp

from refnn.conformance.cases.case import Case, gradient_name
from refnn.conformance.judging.reference import Setup
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import constant
from refnn.kernels.steps import Step

TILES = (32, 64, 16, 128, 8, 4, 256, 512, 1024, 2048, 4096)
_KINDS = {
    "norm": r"norm\d?",
    "linear": r"linear\d?|in_proj|out_proj",
    "dropout": r"\w*dropout\d?",
    "residual": r"residual\d",
}


class Law(NamedTuple):
    """A number, or a condition, that depends on the case."""

    text: str
    of: Callable[[Case], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Deviation:
    """`text` completes "matches the reference with ...", and may hold {site} and {number}.

    With a `step`, it applies to every step of that kind in any target, and `edit` is called for
    each. Else it applies to the target that `group` names, or to all. `edit` takes the setup, then
    the site if there is one, then the number if there is one.
    """

    name: str
    text: str
    edit: Callable[..., None] = dataclasses.field(repr=False)
    group: str = "any"
    step: str = ""
    shows_in: str = "output"  # or "gradients", "dropout", "edge"; or "contract", needing no search
    sites: Callable[[Case], Sequence[Any]] | None = None
    numbers: Sequence[Any] = ()  # to try one by one; the first is for --inject
    fitted: Sequence[float] | None = None  # where the search for its number starts
    rank: int = 0  # of two that fit, the lower is the more telling name
    fragile: bool = False  # it is the right formula, in a form that rounding breaks
    subtle: bool = False  # it may be below rounding; it then treats every position alike
    lacks: bool = False  # it is an option that the backend does not have
    is_given: bool = False  # it is known or declared, and no fault
    site: Any = None
    number: Any = None
    when: Law | None = None

    @property
    def is_local(self) -> bool:
        return self.subtle

    def at(self, site: Any, rank: int = 0) -> "Deviation":
        return dataclasses.replace(self, site=site, rank=self.rank + rank)

    def with_number(self, number: Any) -> "Deviation":
        return dataclasses.replace(self, number=number)

    def apply(self, setup: Setup) -> None:
        case = setup.case
        if self.when and not self.when.of(case):
            return
        number = [*self.numbers, *(self.fitted or ())][:1] if self.number is None else [self.number]
        number = [n.of(case) if isinstance(n, Law) else n for n in number]
        if self.step:
            for name in steps_of_kind(setup.steps, self.step):
                if self.site is None or name in self.site:
                    self.edit(setup, name, *number)
        elif self.group in ("any", case.target.name):
            sites = self.sites(case) if self.sites else ()
            if self.sites is None:
                self.edit(setup, *number)
            elif sites and (self.site is None or self.site in sites):
                self.edit(setup, sites[0] if self.site is None else self.site, *number)

    def __str__(self) -> str:
        number = self.number.text if isinstance(self.number, Law) else self.number
        number = "N" if number is None else f"{number:.9g}" if isinstance(number, float) else number
        site = _listed(self.site) if self.step and self.site else self.site
        unknown = (
            "one" if "{site[" in self.text else "one step" if self.step else "one of its parts"
        )
        text = self.text.format(
            site=(["one array", "one axis", unknown] if "{site[" in self.text else unknown)
            if site is None
            else site,
            number=number,
        )
        if self.step and site and "{site}" not in self.text:
            text += f", in {site} only"
        return f"{text}, where {self.when.text}" if self.when else text


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:-1]) + " and " + names[-1] if len(names) > 1 else names[0]


CATALOGUE: dict[str, Deviation] = {}
Edit = Callable[..., None]


def deviation(group: str, text: str, name: str = "", **traits: Any) -> Callable[[Edit], Edit]:
    """Enter a function in the catalogue, under its own name."""

    def register(edit: Edit) -> Edit:
        has_number = traits.get("numbers") or traits.get("fitted")
        ranked: dict[str, Any] = {"rank": int(bool(has_number)), **traits}
        known = Deviation(name or edit.__name__, text, edit, group, **ranked)
        assert known.name not in CATALOGUE, known.name
        CATALOGUE[known.name] = known
        return edit

    return register


def specimen(name: str, text: str, family: str, number: Any, **traits: Any) -> None:
    """A member of a family that is common enough to have a name of its own."""
    changes: dict[str, Any] = {"number": number, "numbers": (), "fitted": None, "rank": 0} | traits
    CATALOGUE[name] = dataclasses.replace(CATALOGUE[family], name=name, text=text, **changes)


def recognized(name: str, text: str, edit: Edit, shows_in: str = "contract") -> None:
    """A deviation that a property names by itself."""
    deviation("any", text, name, shows_in=shows_in)(edit)


def given(edit: Edit, **traits: Any) -> Deviation:
    return Deviation("", "", edit, is_given=True, **traits)


def deviation_named(name: str) -> Deviation:
    if name not in CATALOGUE:
        close = ", ".join(difflib.get_close_matches(name, CATALOGUE, 3, 0.4))
        raise ValueError(
            f"there is no deviation {name!r}; `refnn list deviations` shows them all"
            + (f", such as {close}" if close else "")
        )
    return CATALOGUE[name]


def steps_of_kind(steps: Any, kind: str) -> list[str]:
    """A step in a model has its layer's name before its own, as in "layers.3.norm1"."""
    return [name for name in steps if re.fullmatch(_KINDS.get(kind, kind), name.rpartition(".")[2])]


def sibling(site: str, name: str) -> str:
    return site[: site.rfind(".") + 1] + name


def variants(
    case: Case, gradients: bool, where: Callable[[Deviation], bool], training: bool = False
) -> Iterator[Deviation]:
    """Each deviation that applies to a case, at each of its sites."""
    shown = {"output", "gradients"} if gradients else {"output"}
    shown |= {"dropout", "dropout gradients" if gradients else ""} if training else set()
    steps = case.target.steps(case)
    for known in CATALOGUE.values():
        if known.shows_in not in shown or not where(known):
            continue
        if known.step:
            yield from _at_steps(known, tuple(steps_of_kind(steps, known.step)))
        elif known.group in ("any", case.target.name):
            yield from (
                map(known.at, known.sites(case)) if known.sites and known.site is None else [known]
            )


def _at_steps(known: Deviation, names: tuple[str, ...]) -> Iterator[Deviation]:
    """At all of them; at those of one layer, or of one name; and at each alone."""
    if not names:
        return
    groups: list[tuple[str, ...]] = [(name,) for name in names]
    if "{site}" in known.text:  # steps of any kind, which err together only if they are alike
        groups = [tuple(steps_of_kind(names, kind)) for kind in _KINDS] + groups
    else:
        yield known
    for part in (0, 2):
        keys = [name.rpartition(".")[part] for name in names]
        groups += [
            tuple(n for n, k in zip(names, keys, strict=True) if k == key)
            for key in keys
            if "." in names[0] and (part or "{site}" not in known.text)
        ]
    for group in dict.fromkeys(groups):
        if group and (group != names or "{site}" in known.text):
            yield known.at(group, 0 if "{site}" in known.text else int(known.rank == 0))


def plain(x: Any) -> Array:
    """The values of `x`, with neither a gradient nor noise."""
    return np.asarray(constant(x))


def change(setup: Setup, **fields: Any) -> None:
    """Run with other options, masks or parameters than the case has."""
    if any(getattr(setup.case.config, name, ()) is not value for name, value in fields.items()):
        setup.case = setup.case.but(**fields)


def through(setup: Setup, name: str, formula: Callable[[Array], Array]) -> None:
    """Apply `formula` to an array of the case. Its gradient goes back through that."""
    array, key = setup.case.arrays[name], gradient_name(name)
    if array.dtype.kind == "f" and array.itemsize < 8:
        array = array.astype(np.float64)
    change(setup, **{name: formula(array)})

    def pull_back(results: Arrays) -> None:
        if key in results:
            results[key] = make_vjp(formula)(array)[0](results[key].astype(np.float64))

    setup.afterwards.append(pull_back)


def tie(setup: Setup, sources: dict[str, str]) -> None:
    """Read each array of the case from its source, which then gets its gradient."""
    arrays = setup.case.arrays
    sources = {
        n: s
        for n, s in sources.items()
        if n != s and n in arrays and s in arrays and arrays[n].shape == arrays[s].shape
    }
    if not sources:
        return
    change(setup, **{name: arrays[source] for name, source in sources.items()})

    def redirect(results: Arrays) -> None:
        moved = {name: results[key] for name in sources if (key := gradient_name(name)) in results}
        results.update({gradient_name(name): 0 * gradient for name, gradient in moved.items()})
        for name, gradient in moved.items():
            results[gradient_name(sources[name])] = results[gradient_name(sources[name])] + gradient

    setup.afterwards.append(redirect)


def derived(formula: Callable[..., Array]) -> Step:
    """A step whose backward pass autograd derives from `formula`."""

    def backward(inputs: tuple[Any, ...], dy: Array) -> Any:
        arrays = tuple(n for n, value in enumerate(inputs) if isinstance(value, np.ndarray))
        grads = dict(zip(arrays, make_vjp(formula, arrays)(*inputs)[0](dy), strict=True))
        # As the kernels do: None for an absent parameter, and nothing for an option.
        found = tuple(grads.get(n) for n, value in enumerate(inputs) if n in grads or value is None)
        return found[0] if len(found) == 1 else found

    return Step(lambda *inputs: (formula(*inputs), inputs), backward)


def after(setup: Setup, name: str, formula: Callable[[Array], Array]) -> None:
    """Apply `formula` to a step's output."""
    step, extra = setup.steps[name], derived(formula)

    def forward(*inputs: Any) -> tuple[Array, Any]:
        y, saved = step.forward(*inputs)
        return formula(y), (saved, (y,))

    setup.steps[name] = Step(forward, lambda s, dy: step.backward(s[0], extra.backward(s[1], dy)))


def before(setup: Setup, name: str, formula: Callable[[Array], Array], position: int = 0) -> None:
    """Apply `formula` to one input of a step."""
    step, extra = setup.steps[name], derived(formula)

    def forward(*inputs: Any) -> tuple[Array, Any]:
        given = inputs[position]
        changed = None if given is None else formula(given)
        y, saved = step.forward(*inputs[:position], changed, *inputs[position + 1 :])
        return y, (saved, given)

    def backward(saved: Any, dy: Array) -> Any:
        grads = step.backward(saved[0], dy)
        if not isinstance(grads, tuple):
            return extra.backward((saved[1],), grads)
        if saved[1] is None or position >= len(grads):
            return grads
        return (
            *grads[:position],
            extra.backward((saved[1],), grads[position]),
            *grads[position + 1 :],
        )

    setup.steps[name] = Step(forward, backward)


def wrong_backward(setup: Setup, name: str, edit: Callable[..., Any]) -> None:
    """Keep a step's forward pass, and pass its gradients through `edit`."""
    step = setup.steps[name]

    def backward(saved: Any, dy: Array) -> Any:
        grads = step.backward(saved, dy)
        return edit(*grads) if isinstance(grads, tuple) else edit(grads)

    setup.steps[name] = Step(step.forward, backward)


def backward_from(setup: Setup, name: str, backward: Callable[..., Any]) -> None:
    """Keep a step's forward pass, and take `backward(right, dy, y, *inputs)` for its gradients."""
    step = setup.steps[name]

    def forward(*inputs: Any) -> tuple[Array, Any]:
        y, saved = step.forward(*inputs)
        return y, (saved, y, inputs)

    setup.steps[name] = Step(
        forward, lambda s, dy: backward(step.backward(s[0], dy), dy, s[1], *s[2])
    )


def whole_tiles(size: int, tile: int) -> int:
    """Where a loop over size // tile tiles stops. A first tile is taken to run in any case."""
    return max(size // tile * tile, tile)
