"""Make modules safe under `autograd.checkpoint`, which runs its function more than once.

Autograd offers no hook for this, so its frames are looked up on the call stack.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import autograd
import numpy as np
from autograd.core import VJPNode
from autograd.tracer import box_types, isbox

_PRIMITIVE = autograd.numpy.add.__code__  # every primitive has the same wrapper
_RECORDING = VJPNode.__init__.__code__  # under this, a checkpoint runs its function again


def _checkpoints() -> Iterator[tuple[dict[str, Any], FrameType | None]]:
    """The variables of each primitive that is running, and what marks its present run."""
    frame: FrameType | None = sys._getframe()
    run = inner = None
    while frame is not None:
        if frame.f_code is _PRIMITIVE and frame.f_locals.get("boxed_args"):
            yield frame.f_locals, run
            run = None
        elif frame.f_code.co_name == "wrapped_grad":
            inner = frame
        elif frame.f_code is _RECORDING:
            run = inner
        frame = frame.f_back


def rewind(rng: "np.random.Generator") -> None:
    """Let each run of a checkpoint draw what its first run drew."""
    for variables, run in reversed(list(_checkpoints())):
        log = variables.setdefault("refnn_generators", {})  # lives as long as the checkpoint
        _, state, last_run = log.setdefault(id(rng), (rng, rng.bit_generator.state, run))
        if run is not last_run:
            rng.bit_generator.state = state
            log[id(rng)] = rng, state, run


def require_visible(module: Any) -> None:
    """A checkpoint loses the gradient of traced parameters that are not among its arguments."""
    own = module._own
    if type(own) is dict and box_types.isdisjoint(map(type, own.values())):
        return
    traced = [own.whole] if hasattr(own, "whole") else list(filter(isbox, own.values()))
    for variables, _ in _checkpoints():
        if any(box._trace == variables["trace"] for box in traced):
            raise TypeError(
                f"autograd.checkpoint cannot see this {type(module).__name__}, and would lose its "
                "gradient. Pass the part as an argument of its own, not in a closure, a tuple or "
                "a new module: checkpoint(lambda part, x: part(x))(model.part, x)"
            )
