"""Close two ways in which autograd itself gives a wrong gradient with no warning.

This runs when the first module is made, not on import. It changes no result that was right.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from autograd.core import primitive_jvps, primitive_vjps
from autograd.tracer import trace_stack


@functools.cache
def repair_autograd() -> None:
    # Autograd numbers traces by their depth in one global stack, which threads corrupt. Any
    # rising numbers serve as well.
    numbers = itertools.count(2**32)
    trace_stack.new_trace = lambda: contextlib.nullcontext(next(numbers))
    for rules in (primitive_vjps, primitive_jvps):
        for reduction in [f for f in rules if f.__name__ in ("sum", "mean", "var", "std", "prod")]:
            rules[reduction] = _refusing_where(reduction.__name__, rules[reduction])


def _refusing_where(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        if arguments[-1].get("where", True) is not True:  # the keywords come last
            raise TypeError(
                f"autograd ignores `where` in the gradient of {name}. To pool over tokens, write "
                "refnn.masked_mean(x, padding); else sum autograd.numpy.where(keep, x, 0)."
            )
        return rule(*arguments)

    return checked
