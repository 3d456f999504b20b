"""Show a module: as text for the terminal, and as a table of parameters for Jupyter."""

import dataclasses
import textwrap
from typing import Any

import numpy as np

from refnn.core import tree
from refnn.core.parameter import missing


def as_text(module: Any) -> str:
    trainable = module._trainable()
    lines = [
        f"{name}: {x.dtype}{list(x.shape)}" + ("" if name in trainable else ", frozen")
        for name, x in module._arrays.items()
    ]
    if missing(module):
        lines.append("(some parameters missing)" if lines else "(no parameters yet)")
    held = {field: value for field, value in vars(module).items() if tree.holds_modules(value)}
    lines += [f"{name}: {_brief(part)}" for name, part in tree.members(held)]
    return "\n".join([_heading(module), *(textwrap.indent(line, "  ") for line in lines)])


def as_html(module: Any) -> str:
    from html import escape

    parameters = module.parameters()
    rows = [(name, x.shape, x.dtype, f"{x.size:,}") for name, x in parameters.items()]
    rows.append(("total", "", "", f"{sum(x.size for x in parameters.values()):,}"))
    head = "".join(f"<th>{title}</th>" for title in ("parameter", "shape", "dtype", "values"))
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>" for row in rows
    )
    return f"<code>{escape(_heading(module))}</code><table><tr>{head}</tr>{body}</table>"


def _heading(module: Any) -> str:
    fields = sorted(dataclasses.fields(module), key=lambda field: bool(field.kw_only))
    values = {f.name: vars(module)[f.name] for f in fields if f.repr and f.name in vars(module)}
    options = [
        f"{n}={_brief(value)}" for n, value in values.items() if not tree.holds_modules(value)
    ]
    return f"{type(module).__name__}({', '.join(options)})"


def _brief(value: Any) -> str:
    if type(value) is tuple:
        return f"({', '.join(map(_brief, value))}{',' * (len(value) == 1)})"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return str(value) if isinstance(value, np.dtype) else getattr(value, "__name__", repr(value))
