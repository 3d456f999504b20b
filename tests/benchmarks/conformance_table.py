"""Check the real backends, and rewrite the tables of docs/conformance.md.

    python -m tests.benchmarks.conformance_table [ROW ...]

ROW is a name in the tables' first column, or a pattern such as "flax*". Rows that are not chosen
stay as the page has them. Every report is printed, with the commands that replay its findings.
"""

import argparse
import fnmatch
import time
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from refnn.conformance import PROPERTIES, check
from refnn.conformance.calling.loading import load_backend
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.reporting.render import as_text

PAGE = Path(__file__).parents[2] / "docs" / "conformance.md"
START, END = "<!-- tables: start -->", "<!-- tables: end -->"
FLOAT32 = ("float32",)
VARIANTS = "tests.backends.variants"


@dataclass(frozen=True)
class Row:
    name: str
    packages: str
    effort: float
    dtypes: tuple[str, ...] = DTYPES
    source: str = ""  # what `refnn check` takes, if that is not the name
    options: dict = field(default_factory=dict)
    only: tuple[str, ...] | None = None


# A variant runs the properties that its difference bears on.
OUTPUT, DROPOUT = ("encoder.output",), ("encoder.dropout_[ab]*",)
ROWS = [
    Row("torch", "torch", 0.5),
    Row("torch-fastpath", "torch", 0.2),
    Row("fastpath, boolean masks", "torch", 0.2, source=f"{VARIANTS}:BooleanMasks"),
    Row("fastpath, tanh GELU", "torch", 0.5, FLOAT32, f"{VARIANTS}:TanhGelu", only=OUTPUT),
    Row(
        "fastpath, is_causal alone",
        "torch",
        0.5,
        FLOAT32,
        f"{VARIANTS}:CausalFlagAlone",
        only=OUTPUT,
    ),
    Row("onnxruntime", "onnxruntime torch", 0.2),
    Row("onnxruntime, opset 18", "onnxruntime torch", 0.2, FLOAT32, "onnxruntime", {"opset": 18}),
    Row("flax", "flax jax", 0.1, ("float32", "float16")),
    Row(
        "flax, default variance",
        "flax jax",
        0.05,
        FLOAT32,
        "flax",
        {"use_fast_variance": True},
        OUTPUT,
    ),
    Row(
        "flax, default dropout",
        "flax jax",
        0.1,
        FLOAT32,
        "flax",
        {"broadcast_dropout": True},
        DROPOUT,
    ),
    Row("mlx", "mlx", 0.2),
    Row("mlx, stock dropout", "mlx", 0.25, FLOAT32, "mlx", {"stock_dropout": True}, DROPOUT),
    Row("e3x", "e3x jax", 0.2),
    Row("e3nn", "e3nn torch", 0.3),
    Row("torch-math", "torch", 0.3),
    Row("torch-flash", "torch", 0.3),
    Row("torch-flex", "torch", 0.1),
    Row("torch-kernels", "torch", 0.5),
    Row("jax", "flax jax", 0.02, ("float32", "bfloat16")),
    Row("onnxruntime-kernels", "onnxruntime", 0.5),
]
EDGES = list(
    dict.fromkeys(p.name.partition(".")[2] for p in PROPERTIES.values() if p.level == "edge")
)
CORE_HEADER = ["backend", "versions", "effort", *DTYPES, "diagnosis"]
EDGE_HEADER = ["backend", *(f"`{name}`" for name in EDGES)]


def core_cell(report):
    if report is None:
        return ""
    statuses = [r.status for r in report.results if r.level == "core" and r.status != "not checked"]
    if failed := statuses.count("failed"):
        return f"**{failed} of {len(statuses)} fail**"
    if unsure := statuses.count("inconclusive"):
        return f"{len(statuses) - unsure} pass, {unsure} inconclusive"
    return f"{len(statuses)} pass" if statuses else "unsupported"


def named(finding):
    """A finding in a word or two."""
    unknown = "differs" if finding.level == "edge" else "no known deviation"
    unknown = "raises" if " raises " in finding.headline else unknown
    return " and ".join(f"`{name}`" for name in finding.diagnoses) or unknown


def by_dtype(outcomes):
    """One cell for all dtypes: none or the commonest outcome, then the others by dtype."""
    groups = defaultdict(list)
    for dtype, outcome in outcomes.items():
        groups[outcome].append(dtype)
    ranked = sorted(groups, key=lambda outcome: (bool(outcome), -len(groups[outcome])))
    others = [f"{outcome} in {', '.join(groups[outcome])}" for outcome in ranked[1:]]
    return "; ".join(filter(None, ranked[:1] + others))


def diagnosis_cell(reports):
    names = {
        dtype: ", ".join(named(f) for f in report.findings if f.level == "core")
        for dtype, report in reports.items()
    }
    return by_dtype(names)


def edge_cell(reports, edge):
    outcomes = {}
    for dtype, report in reports.items():
        for result in report.results:
            if result.name.endswith(f".{edge}") and result.status != "not checked":
                causes = (named(f) for f in report.findings if result.name in f.properties)
                if (
                    outcomes.get(dtype, "pass") == "pass"
                ):  # of several targets, the first that differs
                    outcomes[dtype] = next(causes, result.status.replace("passed", "pass"))
    return by_dtype(outcomes)


def measured(row):
    """The row's cells in the core table and in the edge table."""
    source, reports = row.source or row.name, {}
    for dtype in row.dtypes:
        start = time.process_time()
        # A fresh backend restarts its random stream, so that no dtype depends on another.
        backend = load_backend(source, **row.options) if row.options else source
        reports[dtype] = check(backend, dtype, effort=row.effort, only=row.only)
        print(f"\n== {row.name}: {time.process_time() - start:.0f} s")
        print(as_text(reports[dtype], table=False), flush=True)
    versions = ", ".join(f"{p} {version(p).partition('+')[0]}" for p in row.packages.split())
    verdicts = [core_cell(reports.get(dtype)) for dtype in DTYPES]
    core = [row.name, versions, str(row.effort), *verdicts, diagnosis_cell(reports)]
    return core, [row.name, *(edge_cell(reports, edge) for edge in EDGES)]


def table(header, old, new):
    """Markdown for the `new` rows of cells, and for the other rows as the table `old` has them."""
    kept = [[cell.strip() for cell in line.split("|")[1:-1]] for line in old.strip().splitlines()]
    cells = {row[0]: row for row in [*kept, *new]}
    body = [cells[row.name] for row in ROWS if any(cells.get(row.name, [])[1:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def rewritten(page, core, edge):
    """`page` with one row of each table replaced."""
    before, rest = page.split(START)
    region, after = rest.split(END)
    old_core, _, old_edge = region.strip().partition("\n\n")
    tables = table(CORE_HEADER, old_core, [core]), table(EDGE_HEADER, old_edge, [edge])
    return "\n\n".join([before + START, *tables, END + after])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="ROW")
    patterns, names = parser.parse_args().patterns, [row.name for row in ROWS]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern!r}; the rows are: {'; '.join(names)}")
    for row in ROWS:
        if any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns):
            cells = measured(row)  # written row by row, so that an interrupted run keeps its work
            PAGE.write_text(rewritten(PAGE.read_text("utf-8"), *cells), "utf-8")


if __name__ == "__main__":
    main()
