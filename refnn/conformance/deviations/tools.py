"""Register a deviation, and build its steps from a forward formula alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from autograd import make_vjp

from refnn.conformance.reference import Deviation, Setup
from refnn.core.arrays import Array
from refnn.kernels.steps import Step

CATALOGUE: dict[str, Deviation] = {}
Edit = Callable[[Setup], None]


def deviation(text: str, **traits: Any) -> Callable[[Edit], Edit]:
    """Enter a function in the catalogue, under its own name and in its file's group."""

    def register(edit: Edit) -> Edit:
        group = edit.__module__.rpartition(".")[2]
        CATALOGUE[edit.__name__] = Deviation(edit.__name__, text, edit, group, **traits)
        return edit

    return register


def change(setup: Setup, **fields: Any) -> None:
    """Run with other options, masks or parameters than the case has."""
    setup.case = setup.case.but(**fields)


def derived(formula: Callable[..., Array]) -> Step:
    """A step whose backward pass autograd derives from `formula`."""

    def backward(inputs: tuple[Any, ...], dy: Array, *_: Any) -> Any:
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

    def backward(saved: Any, dy: Array, *others: Any) -> Any:
        return step.backward(saved[0], extra.backward(saved[1], dy), *others)

    setup.steps[name] = Step(forward, backward)


def before(setup: Setup, name: str, formula: Callable[[Array], Array], position: int = 0) -> None:
    """Apply `formula` to one input of a step that has several."""
    step, extra = setup.steps[name], derived(formula)

    def forward(*inputs: Any) -> tuple[Array, Any]:
        given = inputs[position]
        changed = None if given is None else formula(given)
        y, saved = step.forward(*inputs[:position], changed, *inputs[position + 1 :])
        return y, (saved, given)

    def backward(saved: Any, dy: Array) -> Any:
        grads = list(step.backward(saved[0], dy))
        if saved[1] is not None:
            grads[position] = extra.backward((saved[1],), grads[position])
        return tuple(grads)

    setup.steps[name] = Step(forward, backward)


def wrong_backward(setup: Setup, name: str, edit: Callable[..., Any]) -> None:
    """Keep a step's forward pass, and pass its gradients through `edit`."""
    step = setup.steps[name]

    def backward(*arguments: Any) -> Any:
        grads = step.backward(*arguments)
        return edit(*grads) if isinstance(grads, tuple) else edit(grads)

    setup.steps[name] = Step(step.forward, backward)


def tie(setup: Setup, sources: dict[str, str]) -> None:
    """Read each parameter from its source, which then gets its gradient."""
    params = setup.case.params
    sources = {name: source for name, source in sources.items() if name in params}
    change(setup, params=params | {name: params[source] for name, source in sources.items()})

    def redirect(results: dict[str, Array]) -> None:
        moved = {name: results[name] for name in sources if name in results}
        results.update({name: 0 * gradient for name, gradient in moved.items()})
        for name, gradient in moved.items():
            results[sources[name]] = results[sources[name]] + gradient

    setup.afterwards.append(redirect)
