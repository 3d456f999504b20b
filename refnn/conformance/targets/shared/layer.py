"""A target whose reference is one of refnn's layers."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.judging.reference import Request
from refnn.conformance.targets.target import Target
from refnn.core.arrays import Arrays
from refnn.kernels.steps import Steps


@functools.lru_cache(maxsize=256)
def _blank(kind: Any, config: Any) -> Any:
    return kind(**vars(config))


class LayerTarget(Target):
    """Its config holds the layer's options, and its inputs are the layer's arguments."""

    is_users = False
    has_params = True
    layer: Any

    def steps(self, case: Case) -> Steps:
        return _blank(self.layer, case.config).steps

    def _shape(self, layer: Any, case: Case) -> Any:
        return layer._shape_of([case.inputs[name] for name in self.inputs], {})

    def built(self, request: Request) -> Any:
        layer = _blank(self.layer, request.case.config).with_steps(
            request.steps, local=request.local
        )
        object.__setattr__(layer, "_own", request.case.params)  # of the copy; they are known to fit
        object.__setattr__(layer, "_fits", self._shape(layer, request.case))
        return layer

    def results(self, request: Request) -> Arrays:
        case, layer = request.case, self.built(request)
        inputs, keywords = [case.inputs[name] for name in self.inputs], dict[str, Any](case.masks)
        keywords |= {"training": True, "rng": request.rng} if request.training else {}
        if not request.gradients:
            return {"y": layer(*inputs, **keywords)}
        vars(layer)["_only_gradients"] = True  # so that one block's intermediates exist at a time
        *dx, grads = layer.backward(layer.forward(*inputs, **keywords)[1], case.dy)
        return {f"d{n}": d for n, d in zip(self.inputs, dx, strict=True)} | {
            f"grads.{n}": g for n, g in grads.items()
        }

    def checked(self, case: Case) -> Case:
        layer = self.layer(**vars(case.config))._filled(case.params)
        layer._output_shape(self._shape(layer, case))
        config = self.config(**{name: getattr(layer, name) for name in vars(case.config)})
        return case.but(config=config, params=layer.parameters())

    def case_of(
        self, reference: Any, dtype: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Case | None:
        if type(reference) is not self.layer or reference._steps:
            return None
        given = inspect.signature(reference.__call__).bind(*args, **keywords).arguments
        if given.pop("training", False) or not isinstance(
            getattr(reference, "activation", ""), str
        ):
            return None
        given.pop("rng", None)
        config = self.config(
            **{f.name: getattr(reference, f.name) for f in dataclasses.fields(self.config)}
        )
        arrays = {name: None if x is None else np.asarray(x) for name, x in given.items()}
        return self.checked(Case(dtype, config, params=reference.parameters(), **arrays))
