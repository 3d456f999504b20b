"""The built-in backend: the reference in the case's dtype, held against itself in float64."""

from collections.abc import Sequence
from typing import Any, ClassVar

from refnn.conformance.calling.reference_backend import ReferenceBackend
from refnn.conformance.targets import BUILT_IN_TARGETS, WIDEST
from refnn.conformance.targets.shared.deviation import deviation_named


class Numpy(ReferenceBackend):
    """`inject` names known deviations to run with, which shows what a finding looks like."""

    limits: ClassVar[dict[str, Any]] = WIDEST

    def __init__(self, inject: str | Sequence[str] = ()) -> None:
        names = [inject] if isinstance(inject, str) else inject
        super().__init__([deviation_named(name) for name in names])
        for target in BUILT_IN_TARGETS.values():
            self.serve(target)
