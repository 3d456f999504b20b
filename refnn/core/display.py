"""Show a module: as text for the terminal, and as a table of parameters for Jupyter."""

import dataclasses
import textwrap
from typing import Any

import numpy as np

from refnn.core import tree


def as_text(module: Any) -> str:
    lines = [f"{name}: {x.dtype}{list(x.shape)}" for name, x in module._own().items()]
    if not module._is_ready():
        lines.append("(no parameters yet)")
    for field, value in vars(module).items():
        if _holds_modules(value):
            lines += [f"{name}: {_brief(part)}" for name, part in tree.members(value, field)]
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
    values = {f.name: vars(module)[f.name] for f in fields if f.repr}
    options = [
        f"{name}={_brief(value)}"
        for name, value in values.items()
        if name not in module._declared and not _holds_modules(value)
    ]
    return f"{type(module).__name__}({', '.join(options)})"


def _holds_modules(value: Any) -> bool:
    return any(tree.walk((value,)))


def _brief(value: Any) -> str:
    if type(value) is tuple:
        return f"({', '.join(map(_brief, value))}{',' * (len(value) == 1)})"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return str(value) if isinstance(value, np.dtype) else getattr(value, "__name__", repr(value))
