"""The record of one target: its axes, values, plan, reference and properties."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from refnn.conformance.cases.axes import LARGE, Axis, Size
from refnn.conformance.cases.case import Case, gradient_name
from refnn.conformance.cases.formats import format_of
from refnn.conformance.cases.limits import Limits, check_limits
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.reference import Request
from refnn.conformance.targets.shared.functions import results_of
from refnn.conformance.targets.shared.properties import common_properties
from refnn.conformance.targets.shared.values import FAMILIES, Family, Values
from refnn.core.arrays import Array, Arrays
from refnn.core.names import require_match
from refnn.kernels.steps import Steps

TARGETS: dict[str, "Target"] = {}
LEADING = "..."


class Target:
    """Something to check a backend for, from its reference and a description of its axes.

    name: starts the backend's functions, as in NAME_forward(case) and NAME_backward(case, dy).
    reference: a NumPy function of the inputs, and of the parameters and options as keywords.
    inputs, params, output: the sizes of each array, as in "... features", where "..." stands for
        any leading axes. The output has the first input's by default. A parameter that has a
        `Choice` of its name is left out where that is False.
    axes: a `Choice` or `Number` for each option, and a `Size` for any size that needs more than
        the default values.

    The built-in targets are made in the same way, and override what is particular to them.
    """

    is_users = True  # its reference is a function that refnn has not seen
    rows = "rows"  # the size of the first leading axis
    telling: Sequence[str] = ("plain",)  # the families that other properties pick from
    families: Mapping[str, Family] = FAMILIES
    special_families: ClassVar[dict[str, Family]] = {}  # which one property asks for by name
    optional: ClassVar[dict[str, tuple[str, ...]]] = {}  # inputs that may be None
    extras: Sequence[str] = ()  # outputs that a backend may add
    multiples: ClassVar[dict[str, tuple[str, str]]] = {}  # sizes that are products of two axes
    restrictions: Sequence[dict[str, Any]] = ()  # on sizes, that simple kernels have
    has_params = False  # beyond those that `params` describes
    small_operand: tuple[str, ...] = ()  # ends the names of arrays that scale a product's result
    config: Any = None

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any] | None = None,
        *,
        inputs: Mapping[str, str],
        params: Mapping[str, str] | None = None,
        output: str | None = None,
        axes: Sequence[Axis] = (),
    ) -> None:
        if not name.isidentifier() or (name in TARGETS and not TARGETS[name].is_users):
            raise ValueError(
                f"name is {name!r}; expected an identifier that no built-in target has"
            )
        if not inputs or (self.is_users and not callable(reference)):
            raise ValueError(f"the target {name} needs a reference function and at least one input")
        self.name, self.reference = name, reference
        self.inputs = {n: tuple(text.split()) for n, text in inputs.items()}
        self.params = {n: tuple(text.split()) for n, text in (params or {}).items()}
        self.output = next(iter(self.inputs.values())) if output is None else tuple(output.split())
        shapes = [*self.inputs.values(), *self.params.values(), self.output]
        if any(LEADING in shape[1:] for shape in shapes):
            raise ValueError(f'the target {name} has "..." inside a shape; expected it first')
        self.axes = {axis.name: axis for axis in axes}
        if any(LEADING in shape for shape in shapes):
            self.axes.setdefault(
                "leading_axes",
                Size("leading_axes", (0, 1, 1, 2, 3), (), least=0, most=16, simplest=0),
            )
            self.axes.setdefault(
                self.rows, Size(self.rows, others=(8, 9, 17, 33, 65, 129, 300, 5003), least=0)
            )
        for size in itertools.chain(*shapes) if self.is_users else ():
            if size != LEADING:
                self.axes.setdefault(size, Size(size))
        self.sizes = {n: axis for n, axis in self.axes.items() if axis.kind == "size"}
        self.limit_keys = dict(self.axes)
        options = [
            (n, Any, a.simplest) for n, a in self.axes.items() if n not in self.sizes | self.params
        ]
        self.config = self.config or dataclasses.make_dataclass("Config", options, frozen=True)
        self.config.target = self
        self.properties = common_properties(self)
        TARGETS[name] = self

    def __repr__(self) -> str:
        return f"Target({self.name!r})"

    def cases(
        self,
        dtype: Any = "float32",
        limits: Mapping[str, Any] | None = None,
        family: str | None = None,
    ) -> Any:
        """A Hypothesis strategy for core cases inside `limits`, from one family or all."""
        from refnn.conformance.cases.strategies import recipes  # importing Hypothesis hooks into gc

        inside = Limits(self, check_limits(limits, TARGETS))
        return recipes(format_of(dtype).name, inside, family).map(Recipe.build)

    # The plan.

    def plan(self, planner: Planner) -> list[Group]:
        deal, every, families = planner.deal, planner.every, list(self.families)
        choices = [name for name, axis in self.axes.items() if axis.kind == "choice"]
        stretched = [
            name
            for name, axis in self.sizes.items()
            if LARGE[0] in axis.others or name == self.rows
        ]
        combinations = every(*choices)
        repeats = range(-(-12 // len(combinations)))
        together = [dict.fromkeys(stretched, n) for n in (2, 3, 4, 16, 33)]
        together += [
            dict(zip(pair, (300, 70), strict=True)) for pair in itertools.permutations(stretched, 2)
        ]
        return [
            [deal(families, **fixed) for fixed in combinations for _ in repeats],
            planner.each_size([*self.telling, *families[1:]][:2], *self.sizes),
            [deal(["plain"], **fixed) for fixed in together if math.prod(fixed.values()) < 2**17],
        ]

    def wide(self, planner: Planner) -> Group:
        """Cases with enough elements to see below rounding."""
        choices = [name for name, axis in self.axes.items() if axis.kind == "choice"]
        sizes = {name: 96 for name in self.output if name != LEADING}
        sizes |= {self.rows: 512, "leading_axes": 1} if LEADING in self.output else {}
        return [planner.deal(["plain"], **fixed | sizes) for fixed in planner.every(*choices)[:4]]

    def allowed(self, values: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        """The values of each axis, from those of each key of the limits."""
        return values

    def well_posed(self, recipe: Recipe) -> Recipe:
        """The nearest recipe that has one right answer."""
        return recipe

    def sized(self, key: str, size: int) -> dict[str, Any]:
        """The axes that give a size of the limits this value."""
        if key in self.multiples:
            return dict(zip(self.multiples[key], (1, size), strict=True))
        return {key: size}

    def beside(self, large: Mapping[str, Any]) -> dict[str, Any]:
        """What else keeps a case with these sizes cheap."""
        return {}

    # Cases.

    def shape(self, labels: Sequence[str], recipe: Recipe) -> tuple[int, ...]:
        if LEADING not in labels:
            return tuple(recipe[label] for label in labels)
        leading = (
            recipe[self.rows] if n == 0 else 3 - n % 2 for n in range(recipe["leading_axes"])
        )
        return (*leading, *self.shape(labels[1:], recipe))

    def size(self, recipe: Recipe) -> int:
        shapes = (*self.inputs.values(), *self.params.values(), self.output)
        return sum(math.prod(self.shape(labels, recipe)) for labels in shapes)

    def case(self, recipe: Recipe, rng: np.random.Generator) -> Case:
        """The case, in float64. Every parameter is drawn, as zeros and ones hide faults."""
        arrays = {
            n: rng.standard_normal(self.shape(labels, recipe)) for n, labels in self.inputs.items()
        }
        for name, labels in self.params.items():
            shape = self.shape(labels, recipe)
            signs = rng.choice([1, 1, 1, -1], shape[-1:])
            arrays[name] = (
                rng.standard_normal(shape) / shape[-1] ** 0.5
                if len(shape) > 1
                else rng.uniform(0.5, 1.5, shape) * signs
            )
        values = self.filled(recipe, rng, arrays)
        params = {name: values.pop(name) for name in self.params}
        params = {name: p for name, p in params.items() if name not in self.axes or recipe[name]}
        config = self.config(**{f.name: recipe[f.name] for f in dataclasses.fields(self.config)})
        return Case(recipe.dtype, config, params=params, seed=recipe.seed, **values)

    def filled(self, recipe: Recipe, rng: np.random.Generator, arrays: Arrays) -> Arrays:
        """Arrays at unit scale, as the recipe's family changes them."""
        {**self.families, **self.special_families}[recipe.family](Values(recipe, rng, arrays))
        return arrays

    def _sizes_in(self, case: Case) -> Iterator[tuple[str, Any]]:
        for name, labels in (self.inputs | self.params).items():
            if (array := case.inputs.get(name, case.params.get(name))) is not None:
                named = len(labels) - (LEADING in labels)
                yield from zip(labels[::-1][:named], array.shape[::-1], strict=False)
                if LEADING in labels:
                    yield LEADING, array.shape[: max(array.ndim - named, 0)]

    def axes_of(self, case: Case) -> dict[str, Any]:
        """A case's sizes and options, under the names that limits use."""
        axes = dict(self._sizes_in(case))
        if (leading := axes.pop(LEADING, None)) is not None:
            axes |= {"leading_axes": len(leading)} | ({self.rows: leading[0]} if leading else {})
        return (
            vars(case.config) | axes | {n: n in case.params for n in self.params if n in self.axes}
        )

    def recipe_of(self, case: Case) -> Recipe:
        """The sizes and options of a case, which is all that a property asks about."""
        return Recipe(self, case.dtype, axes=self.axes_of(case))

    def _shape_in(self, case: Case, labels: Sequence[str]) -> tuple[int, ...]:
        sizes = dict(reversed(list(self._sizes_in(case))))
        parts = (sizes.get(n, ()) if n == LEADING else [sizes.get(n, 1)] for n in labels)
        return tuple(itertools.chain(*parts))

    def output_shape(self, case: Case) -> tuple[int, ...]:
        return self._shape_in(case, self.output)

    def checked(self, case: Case) -> Case:
        """Refuse a case from outside whose options or arrays do not fit together."""
        for name, value in vars(case.config).items():
            if not self.axes[name].is_valid(value):
                raise ValueError(f"{name} is {value!r}; expected {self.axes[name].expected}")
        needed = {n: s for n, s in self.params.items() if n in case.params or n not in self.axes}
        expected = {n: self._shape_in(case, labels) for n, labels in (self.inputs | needed).items()}
        require_match(case.inputs | case.params, expected, self.name)
        return case

    def labels(self, name: str, ndim: int) -> tuple[str, ...]:
        """What to call the axes of an array of a case, or of a result."""
        known = self.inputs | self.optional | {f"params.{n}": s for n, s in self.params.items()}
        known |= {gradient_name(n): s for n, s in known.items()} | dict.fromkeys(
            ("y", "dy"), self.output
        )
        labels = known.get(name, (LEADING, "column") if ndim > 1 else ("element",) * ndim)
        return labels if LEADING in labels else labels[len(labels) - ndim :]

    def core_rows(self, case: Case) -> Array | None:
        """The rows of the output that the specs define, unless all are."""
        return None

    def has_keyless_rows(self, case: Case) -> bool:
        return False

    # The reference.

    def differentiated(self, case: Case) -> list[str]:
        """The inputs that have a gradient, in the order that a backend returns them."""
        return list(self.inputs)

    def steps(self, case: Case) -> Steps:
        """What deviations may replace."""
        return {}

    def results(self, request: Request) -> Arrays:
        case, reference = request.case, self.reference
        assert reference is not None

        def function(inputs: Sequence[Array], params: Arrays) -> Array:
            absent = dict.fromkeys(self.params)
            return reference(*inputs, **absent | params, **vars(case.config))

        return results_of(function, request)

    def pooled(self, name: str, x: Array) -> Array:
        """The largest entry of each part of a gradient that has one tolerance."""
        return np.max(x, initial=0)

    def intermediates(self, case: Case) -> Sequence[str]:
        """The names of the steps that `results` can add as extras, as "steps.NAME"."""
        return ()

    def counted(self, case: Case, step: str) -> Array:
        """Which elements of an intermediate count."""
        return np.ones((), bool)

    def case_of(
        self, reference: Any, dtype: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Case | None:
        """The case that an assertion means, if its reference is this target's."""
        return None

    def hints(self, subject: Any, failures: Sequence[Any]) -> list[str]:
        """Sentences on where a fault with no name lies.

        `subject` is None if it cannot be called.
        """
        return []
