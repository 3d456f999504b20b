"""What surrounds every call of a module: one stream of random numbers, and checks for traps."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from autograd.tracer import getval

from refnn.core import checkpoints, tree
from refnn.core.arrays import Seed, generator
from refnn.core.parameter import drawn, in_order, missing


class Scope:
    """The state of one outermost call."""

    is_probing = False  # in `init` and `output_shape`, where only shapes matter
    rng: "np.random.Generator | None" = None  # for drawing parameters, when probing
    withheld: tuple[
        tuple[str, str], ...
    ] = ()  # keywords that a stack could not hand on, and to what

    observer: Any = None  # a function of each module that is called, and of that call

    def __init__(self, *reachable: Any) -> None:
        self.reachable, self.start = reachable, next(tree.births)
        self.streams: dict[str, np.random.Generator] = {}

    @functools.cached_property
    def known(self) -> set[int]:
        """The births of the model's parts, and of the modules among its arguments."""

        def births(value: Any) -> Iterator[int]:
            value = getval(value)
            if isinstance(value, tree.Node):
                yield value._birth
                value = tree.parts(value)
            if isinstance(value, (list, tuple, dict)):
                for entry in value.values() if isinstance(value, dict) else value:
                    yield from births(entry)

        return set(births(self.reachable))


SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


def is_probing() -> bool:
    return (scope := SCOPE.get()) is not None and scope.is_probing


def stream(rng: Seed) -> "np.random.Generator":
    """The generator for `rng`. Within one call of a model, a seed stands for one generator."""
    source, scope = generator(rng), SCOPE.get()
    if scope is not None and source is not rng:
        source = scope.streams.setdefault(repr(source.bit_generator.state), source)
    checkpoints.rewind(source)
    return source


@contextlib.contextmanager
def withholding(keywords: list[str], part: str) -> Iterator[None]:
    """Refuse any module that is called within, takes one of these keywords and is not given it."""
    scope = SCOPE.get()
    assert scope is not None
    before = scope.withheld
    scope.withheld += tuple((keyword, part) for keyword in keywords)
    try:
        yield
    finally:
        scope.withheld = before


def guarded(call: Callable[..., Any]) -> Callable[..., Any]:
    positional = [
        name
        for name, parameter in inspect.signature(call).parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ][1:]

    @functools.wraps(call)
    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope, token = SCOPE.get(), None
        if scope is None:
            token = SCOPE.set(Scope(module, args, kwargs))
        else:
            _admit(scope, module, [*positional[: len(args)], *kwargs])
            if kwargs.get("rng") is not None:
                kwargs["rng"] = stream(kwargs["rng"])
            elif (
                "rng" in positional[: len(args)] and args[at := positional.index("rng")] is not None
            ):
                args = (*args[:at], stream(args[at]), *args[at + 1 :])
        try:
            if module._declared:
                prepare(module, module._shape_of(args, kwargs))
            if scope is not None and scope.observer:
                return scope.observer(module, functools.partial(call, module, *args, **kwargs))
            return call(module, *args, **kwargs)
        finally:
            if token:
                SCOPE.reset(token)

    __call__.is_guarded = True  # type: ignore[attr-defined]
    return __call__


def _admit(scope: Scope, module: Any, given: list[str]) -> None:
    kind = type(module).__name__
    if module._birth < scope.start and module._birth not in scope.known:  # noqa: SIM102
        if module._own or missing(module):
            raise TypeError(
                f"a {kind} was called that is not in the model, so it would be neither trained nor "
                "saved: it is behind a closure, a class attribute or a plain object. Hold it in an "
                "annotated field of a refnn.Module; to keep it fixed, hold layer.frozen()."
            )
    for keyword, part in scope.withheld:
        if keyword not in given and module._needs(keyword):
            raise TypeError(
                f"{part} does not take {keyword}, but calls a {kind}, which does. Add {keyword} or "
                f"**keywords to its arguments and pass it on, or pass the {kind} its own value."
            )


def prepare(module: Any, shape: Any) -> None:
    """Insist that a module has parameters that fit its input. A probe draws those that it lacks."""
    checkpoints.require_visible(module)
    if shape is not None and shape == module._fits:
        return
    if shape is not None and hasattr(module, "_output_shape"):
        module._output_shape(shape)
    if missing(module) and (scope := SCOPE.get()) and scope.is_probing:
        draw(module, shape, scope.rng)
    if lacking := missing(module):
        what = f"no {lacking[0].name}" if module._own else "no parameters"
        raise ValueError(
            f"this {type(module).__name__} has {what} yet; call init(x, rng=0) or "
            "with_parameters(...), and use the module that it returns"
        )
    _require_no_broadcast(module, shape)
    object.__setattr__(module, "_fits", shape)


def draw(module: Any, shape: Any, rng: "np.random.Generator | None") -> None:
    """Complete a module of a probe's private copy."""
    if new := drawn(module, shape, rng):
        object.__setattr__(module, "_own", in_order(module, module._own | new))
        module._plans.clear()
        tree.refresh(module)


def _require_no_broadcast(module: Any, input_shape: Any) -> None:
    """Other mismatches raise by themselves, or are meant, as a table of positions is sliced."""
    own = module._arrays
    for declared in filter(lambda declared: declared.is_needed(module), module._declared):
        for name, shape in (declared.shapes(module, input_shape) or {}).items():
            actual = own[name].shape if name in own else shape
            if len(actual) != len(shape) or any(
                a == 1 < b for a, b in zip(actual, shape, strict=True)
            ):
                raise ValueError(
                    f"{name} of this {type(module).__name__} has shape {actual}; expected {shape} "
                    f"for an input of shape {input_shape}"
                )
