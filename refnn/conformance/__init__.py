"""The conformance kit: check a backend against the reference, and name its bug."""

from refnn.conformance.assertions import (
    assert_equivariant,
    assert_gradients_match,
    assert_matches,
)
from refnn.conformance.case import Case, DenseConfig, EncoderConfig
from refnn.conformance.case_file import read_case, write_case
from refnn.conformance.deviations import CATALOGUE
from refnn.conformance.picture import error_figure
from refnn.conformance.program import Program
from refnn.conformance.properties import PROPERTIES
from refnn.conformance.pytest_suite import StaleExpectedFailure, suite
from refnn.conformance.replay import replay
from refnn.conformance.report import Finding, Report
from refnn.conformance.results_folder import judge_results
from refnn.conformance.runner import check
from refnn.conformance.strategies import dense_cases, encoder_cases
from refnn.conformance.vectors import write_vectors

__all__ = [
    "CATALOGUE",
    "PROPERTIES",
    "Case",
    "DenseConfig",
    "EncoderConfig",
    "Finding",
    "Program",
    "Report",
    "StaleExpectedFailure",
    "assert_equivariant",
    "assert_gradients_match",
    "assert_matches",
    "check",
    "dense_cases",
    "encoder_cases",
    "error_figure",
    "judge_results",
    "read_case",
    "replay",
    "suite",
    "write_case",
    "write_vectors",
]
