"""Tables for terminals, strings and notebooks. A cell is always shown as text, never as markup."""

import html
import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from teletensor.common.text import printable

if TYPE_CHECKING:
    from rich.console import Group

UNBOUNDED_WIDTH = 1 << 14


class Table(NamedTuple):
    """A column whose heading begins with ">" is right-aligned. A table with neither rows nor a note is left out."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


def for_terminal(tables: Iterable[Table]) -> "Group":
    from rich import console, table, text  # Most programs never need it.

    parts: list[console.RenderableType] = []
    for title, headings, rows, note in filter(_has_content, tables):
        grid = table.Table(box=None, pad_edge=False, header_style="dim", show_header=bool(rows))
        for heading in headings:
            grid.add_column(heading.lstrip(">"), justify=_side(heading), overflow="fold")  # type: ignore[arg-type]
        for row in rows:
            grid.add_row(*(text.Text(_shown(cell)) for cell in row))
        parts += ["", text.Text(_shown(title), "bold"), grid, *[text.Text(_shown(note))] * bool(note)]
    return console.Group(*parts[1:])


def as_text(tables: Iterable[Table]) -> str:
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=UNBOUNDED_WIDTH, color_system=None, force_jupyter=False).print(for_terminal(tables))
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def as_html(tables: Iterable[Table]) -> str:
    parts = []
    for title, headings, rows, note in filter(_has_content, tables):
        head = _html_row("th", [heading.lstrip(">") for heading in headings], headings)
        body = "".join(_html_row("td", row, headings) for row in rows)
        parts += [
            f"<b>{_escaped(title)}</b>",
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" * bool(rows),
        ]
        parts += [f"<p>{_escaped(note)}</p>"] * bool(note)
    return f"<div>{''.join(parts)}</div>"


def show_seconds(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def left_out(count: int, remedy: str = "") -> str:
    return f"... and {count:,} more. {remedy}".strip() if count > 0 else ""


def _html_row(tag: str, cells: Sequence[object], headings: Sequence[str]) -> str:
    pairs = zip(cells, map(_side, headings), strict=True)
    return (
        "<tr>" + "".join(f'<{tag} style="text-align:{side}">{_escaped(cell)}</{tag}>' for cell, side in pairs) + "</tr>"
    )


def _has_content(table: Table) -> bool:
    return bool(table.rows or table.note)


def _side(heading: str) -> str:
    return "right" if heading.startswith(">") else "left"


def _shown(cell: object) -> str:
    return f"{cell:,}" if type(cell) is int else printable(str(cell))


def _escaped(cell: object) -> str:
    return html.escape(_shown(cell))
