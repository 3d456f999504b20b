"""Turn a subclass of Module into a frozen dataclass whose construction and calls are checked."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from refnn.core import calls, tree
from refnn.core.bridge import register_module
from refnn.core.names import require_match
from refnn.core.parameter import Declared, Parameter, expected_shapes
from refnn.core.repairs import repair_autograd


def prepare(cls: Any) -> None:
    for name, member in vars(cls).items():
        if isinstance(member, functools.cached_property):  # it would outlive the parameters
            raise TypeError(f"{name} is a cached_property; a module needs a plain property")
    dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    found = []
    for field in dataclasses.fields(cls):
        annotation = getattr(field.type, "__forward_arg__", field.type)
        if Declared in field.metadata or annotation in (Parameter, "Parameter", "refnn.Parameter"):
            declared = field.metadata.get(Declared, Declared(""))
            found.append(dataclasses.replace(declared, name=declared.name or field.name))
            setattr(cls, field.name, found[-1])
    cls._declared = tuple(found)
    cls.__init__ = _finishing(cls.__init__)
    if "__post_init__" in vars(cls):
        cls.__post_init__ = tree.repeatable(cls.__post_init__)
    if not getattr(cls.__call__, "is_guarded", False):
        cls.__call__ = calls.guarded(cls.__call__)
    register_module(cls)


def _finishing(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def __init__(module: Any, *args: Any, **kwargs: Any) -> None:
        repair_autograd()
        construct(module, *args, **kwargs)
        vars(module).update(tree.sealed(vars(module)))
        module._check_options()
        if own := module._own:  # `init` can draw any that are missing
            expected = {n: s for n, s in expected_shapes(module, own, own).items() if n in own}
            require_match(own, expected, type(module).__name__)
            object.__setattr__(module, "_own", {name: own[name] for name in expected})

    return __init__
