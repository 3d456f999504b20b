"""The conformance kit: check a backend against the reference, and name its bug."""

from refnn.conformance.targets import DenseConfig, EncoderConfig, Target, dense_cases, encoder_cases  # noqa: I001  (the targets come first)
from refnn.conformance.assertions import assert_gradients_match, assert_matches
from refnn.conformance.calling.program import Program
from refnn.conformance.cases.axes import Choice, Number, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.equivariance import assert_equivariant
from refnn.conformance.files.case_file import read_case, write_case
from refnn.conformance.files.results_folder import judge_results
from refnn.conformance.files.vectors import write_vectors
from refnn.conformance.locating import Location, locate
from refnn.conformance.pytest_suite import StaleExpectedFailure, suite
from refnn.conformance.replay import replay
from refnn.conformance.reporting.picture import error_figure, location_figure
from refnn.conformance.reporting.report import Finding, Report
from refnn.conformance.runner import all_properties, check
from refnn.conformance.targets import TARGETS
from refnn.conformance.targets.shared.deviation import CATALOGUE

PROPERTIES = all_properties()  # of the built-in targets

__all__ = [
    "CATALOGUE",
    "PROPERTIES",
    "TARGETS",
    "Case",
    "Choice",
    "DenseConfig",
    "EncoderConfig",
    "Finding",
    "Location",
    "Number",
    "Program",
    "Report",
    "Size",
    "StaleExpectedFailure",
    "Target",
    "assert_equivariant",
    "assert_gradients_match",
    "assert_matches",
    "check",
    "dense_cases",
    "encoder_cases",
    "error_figure",
    "judge_results",
    "locate",
    "location_figure",
    "read_case",
    "replay",
    "suite",
    "write_case",
    "write_vectors",
]
