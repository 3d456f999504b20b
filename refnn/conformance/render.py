"""Show a report. Text from a backend or a user stays text: no markup and no control codes."""

import io
import math
from collections import defaultdict

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from refnn.conformance.report import Finding, PropertyResult, Report
from refnn.core.names import printable

_STYLES = {"passed": "green", "failed": "bold red", "differs": "yellow", "inconclusive": "yellow"}


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def as_text(report: Report, table: bool = True) -> str:
    console = Console(
        file=(buffer := io.StringIO()), width=100, force_terminal=False, force_jupyter=False
    )
    show(report, console, table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(report: Report, console: Console, table: bool = True) -> None:
    console.print(
        _text(f"{report.backend}, {report.dtype}, seed {report.seed}", "bold"), soft_wrap=True
    )
    checked = [result for result in report.results if result.status != "not checked"]
    if checked and table:
        console.print(_table(report, checked))
    skipped = defaultdict(list)
    for result in report.results:
        if result.status == "not checked":
            skipped[result.reason].append(result.name)
    for reason, names in skipped.items():
        listed = ", ".join(names) if len(names) <= 4 else f"{len(names)} properties"
        console.print(_text(f"Not checked, as {reason}: {listed}."))
    if report.limits:
        console.print(
            _text(f"Cases stay inside the declared limits on {', '.join(report.limits)}.")
        )
    for finding in sorted(report.findings, key=lambda finding: finding.level == "core"):
        _show_finding(report, finding, console)
    console.print()
    console.print(_text(summary(report), _STYLES.get(report.verdict, "yellow")))


def summary(report: Report) -> str:
    counted = [result for result in report.results if report.counts(result.level)]
    number = {s: sum(r.status == s for r in counted) for s in ("passed", "failed", "inconclusive")}
    findings = sum(report.counts(finding.level) for finding in report.findings)
    edges = len(report.findings) - findings
    line = {
        "passed": f"PASSED: {_some(number['passed'], 'property', 'properties')}; no error is "
        f"above {report.margin:.2f} of its tolerance.",
        "failed": f"FAILED: {_some(findings, 'finding', 'findings')}, in {number['failed']} of "
        f"{_some(sum(number.values()), 'property', 'properties')}.",
        "inconclusive": f"INCONCLUSIVE: no failure, but {number['inconclusive']} of "
        f"{_some(sum(number.values()), 'property', 'properties')} had no conclusive case.",
        "not checked": "NOT CHECKED: no property that decides the verdict could run.",
    }[report.verdict]
    edge = f" {_some(edges, 'edge finding', 'edge findings')} would fail under --strict."
    return line + edge * bool(edges)


def _some(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _table(report: Report, results: list[PropertyResult]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("property", no_wrap=True)
    table.add_column("result", no_wrap=True)
    for title in ("cases", "margin", "coarse", "inconcl."):
        table.add_column(title, justify="right")
    for result in results:
        status = (
            "differs"
            if result.status == "failed" and not report.counts(result.level)
            else result.status
        )
        margin = result.margin
        table.add_row(
            result.name + " (edge)" * (result.level == "edge"),
            Text(status, _STYLES[status]),
            f"{result.failures}/{result.cases}" if result.failures else str(result.cases),
            "-" if math.isinf(margin) else f"{margin:.2f}" if margin < 10 else f"{margin:.2g}",
            str(result.coarse or ""),
            str(result.inconclusive or ""),
        )
    return table


def _show_finding(report: Report, finding: Finding, console: Console) -> None:
    counts, example = report.counts(finding.level), finding.example
    label = "Edge" if finding.level == "edge" else "Finding"
    names = f" [{', '.join(finding.diagnoses)}]" * bool(finding.diagnoses)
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
