"""Show a report. Text from a backend or a user stays text: no markup and no control codes."""

import io
import json
import math
from collections import defaultdict

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from refnn.conformance.reporting import coverage
from refnn.conformance.reporting.report import LACKS, Finding, PropertyResult, Report
from refnn.core.names import printable

_STYLES = {"passed": "green", "failed": "bold red", "differs": "yellow", "inconclusive": "yellow"}


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def as_text(report: Report, table: bool = False) -> str:
    console = Console(
        file=(buffer := io.StringIO()), width=100, force_terminal=False, force_jupyter=False
    )
    show(report, console, table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(report: Report, console: Console, table: bool = False) -> None:
    console.print(
        _text(f"{report.backend}, {report.dtype}, seed {report.seed}", "bold"), soft_wrap=True
    )
    for finding in sorted(report.findings, key=report.decides):
        _show_finding(report, finding, console)
    console.print()
    checked = [result for result in report.results if result.status != "not checked"]
    if checked and table:
        console.print(_table(report, checked))
        console.print()
    for target in dict.fromkeys(result.name.partition(".")[0] for result in checked):
        own = [result for result in checked if result.name.startswith(f"{target}.")]
        console.print(_target_line(report, target, own))
        if axes := report.covered.get(target):
            console.print(
                Padding(
                    _text(f"covered: {coverage.in_words(axes)}", "dim"), (0, 0, 0, 2), expand=False
                )
            )
    skipped = defaultdict(list)
    for result in report.results:
        # Unless it was asked for, a property that has no case in the limits is no news.
        if result.status == "not checked" and (
            table or report.unmet or not checked or "their cases" not in result.reason
        ):
            skipped[result.reason].append(result.name)
    # One line for all the functions that it lacks.
    if len(lacking := [reason for reason in skipped if reason.startswith(LACKS)]) > 1:
        functions = ", ".join(reason.removeprefix(LACKS) for reason in lacking)
        skipped[LACKS + functions] = [name for reason in lacking for name in skipped.pop(reason)]
    for reason, names in skipped.items():
        listed = ", ".join(names) if len(names) <= 4 else f"{len(names)} properties"
        console.print(_text(f"Not checked, as {reason}: {listed}."))
    if report.limits:
        console.print(
            _text(f"Cases stay inside the declared limits on {', '.join(report.limits)}.")
        )
    for note in report.notes:
        console.print(_text(note, "yellow"))
    console.print()
    console.print(_text(summary(report), _STYLES.get(report.verdict, "yellow")))


def _target_line(report: Report, target: str, results: list[PropertyResult]) -> Text:
    counted = [result for result in results if report.decides(result)]
    status = next(
        (s for s in ("failed", "inconclusive", "passed") if any(r.status == s for r in counted)),
        "undecided",
    )
    bad = [
        result.name.partition(".")[2] for result in counted if result.status == status != "passed"
    ]
    more = f" (and {len(results) - len(counted)} advisory)" * (len(counted) < len(results))
    cases = _some(sum(result.cases for result in results), "case", "cases")
    parts = [f"{_some(len(counted), 'property', 'properties')}{more} on {cases}"]
    if bad:
        parts.insert(
            0, " in " + ", ".join(bad[:3]) + (f" and {len(bad) - 3} more" if len(bad) > 3 else "")
        )
    elif accuracies := [
        f"{r.accuracy:.1f} in the {r.name.partition('.')[2]}"
        for r in results
        if r.accuracy is not None
    ]:
        parts.append(f"error in roundings: {', '.join(accuracies)}")
    if unjudged := sum(result.unjudged for result in counted):
        parts.append(f"{unjudged:,} elements had no verdict")
    return Text.assemble(
        f"{target}: ", (status, _STYLES.get(status, "")), ("" if bad else "; ") + "; ".join(parts)
    )


def summary(report: Report) -> str:
    counted = [result for result in report.results if report.decides(result)]
    number = {s: sum(r.status == s for r in counted) for s in ("passed", "failed", "inconclusive")}
    findings = sum(map(report.decides, report.findings))
    edges = sum(not report.counts(finding.level) for finding in report.findings)
    line = {
        "passed": f"PASSED: {_some(number['passed'], 'property', 'properties')}; no error is "
        f"above {report.margin:.2f} of its tolerance.",
        "failed": f"FAILED: {_some(findings, 'finding', 'findings')}, in {number['failed']} of "
        f"{_some(sum(number.values()), 'property', 'properties')}.",
        "inconclusive": f"INCONCLUSIVE: no failure, but {number['inconclusive']} of "
        f"{_some(sum(number.values()), 'property', 'properties')} had no conclusive case.",
        "not checked": f"NOT CHECKED: {', '.join(report.unmet)} could not run."
        if report.unmet
        else "NOT CHECKED: no property that decides the verdict could run.",
    }[report.verdict]
    return line + (
        f" {_some(edges, 'edge finding', 'edge findings')} would fail under --strict."
        if edges
        else ""
    )


def _some(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _table(report: Report, results: list[PropertyResult]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("property", no_wrap=True)
    table.add_column("result", no_wrap=True)
    for title in ("cases", "margin", "coarse", "inconcl."):
        table.add_column(title, justify="right")
    for result in results:
        status = (
            "differs" if result.status == "failed" and not report.decides(result) else result.status
        )
        margin = result.margin
        table.add_row(
            f"{result.name} (edge)" if result.level == "edge" else result.name,
            Text(status, _STYLES[status]),
            f"{result.failures}/{result.cases}" if result.failures else str(result.cases),
            "-" if math.isinf(margin) else f"{margin:.2f}" if margin < 10 else f"{margin:.2g}",
            str(result.coarse or ""),
            str(result.inconclusive or ""),
        )
    return table


def _show_finding(report: Report, finding: Finding, console: Console) -> None:
    counts, example = report.decides(finding), finding.example
    label = "Edge" if finding.level == "edge" else "Finding" if counts else "Expected"
    names = f" [{', '.join(finding.diagnoses)}]" if finding.diagnoses else ""
    console.print()
    heading = f"{label}, {finding.layer}: {finding.headline}{names}"
    console.print(_text(heading, _STYLES["failed" if counts else "differs"]))
    for line in [*finding.notes, f"{example.property}: {example.detail}"]:
        console.print(Padding(_text(line), (0, 0, 0, 2), expand=False))
    # On one line, so that it can be pasted.
    if command := report.replay_command(finding):
        console.print(_text(f"  {command}", "cyan"), soft_wrap=True)
    else:
        console.print(_text(f"  case: {example.source}"), soft_wrap=True)
    if finding.limits:
        limits = {finding.layer: finding.limits}
        console.print(
            _text(
                "  If the backend lacks these options, declare so. It passed a sample of "
                "cases with:"
            )
        )
        as_json = "--program" in report.replay_prefix
        console.print(
            _text(
                f'  "limits": {json.dumps(limits)}' if as_json else f"  limits = {limits}", "cyan"
            ),
            soft_wrap=True,
        )
