"""A layer is a chain of named steps, and the set of steps is a value that the chain is given.

Hand a chain other steps and it adds rounding noise, records its intermediates or reproduces a
known bug, with no second copy of the layer.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from refnn.execution.tracing import Array, Arrays


class Step(NamedTuple):
    """`forward(*inputs) -> (y, saved)` and `backward(saved, dy) -> gradients`."""

    forward: Callable[..., tuple[Array, Any]]
    backward: Callable[..., Any]


Steps: TypeAlias = Mapping[str, Step]


class Tape:
    """One run of a chain: it calls steps by name, and holds what their backward passes need.

    With `keep=False` it holds nothing.
    """

    __slots__ = ("keep", "saved", "steps")

    def __init__(self, steps: Steps, keep: bool = True) -> None:
        self.steps = steps
        self.keep = keep
        self.saved: dict[str, Any] = {}

    def forward(self, name: str, *inputs: Any) -> Array:
        y, saved = self.steps[name].forward(*inputs)
        if self.keep:
            self.saved[name] = saved
        return y

    def backward(self, name: str, dy: Array) -> Any:
        return self.steps[name].backward(self.saved[name], dy)


def recording(steps: Steps, outputs: Arrays) -> Steps:
    """The same steps, each of which also leaves its output in `outputs`."""

    def recorded(name: str, step: Step) -> Step:
        def forward(*inputs: Any) -> tuple[Array, Any]:
            outputs[name], saved = step.forward(*inputs)
            return outputs[name], saved

        return Step(forward, step.backward)

    return {name: recorded(name, step) for name, step in steps.items()}
