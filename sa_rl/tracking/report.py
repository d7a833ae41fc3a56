"""The report builder: sections, tables and paragraphs, rendered as text, Markdown or HTML.

All text is literal. Neither Rich markup nor Markdown in a label, title or cell is interpreted.
"""

import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from sa_rl._util.html_tables import render_paragraph, render_table

if TYPE_CHECKING:  # Rich is imported on first use, which keeps it out of an agent's startup time.
    from rich.console import Console, RenderableType

TEXT_WIDTH = 100
"""The line width of a report that is not printed to a terminal."""

_INDENT = 2
_MAX_LABEL_WIDTH = 56
_MIN_FIRST_COLUMN_WIDTH = 12
_MAX_RICH_ROW_COUNT = 1000  # Rich takes minutes to lay out a row for each state of a large model.


@dataclass(frozen=True)
class _Section:
    title: str
    rows: dict[str, str]


@dataclass(frozen=True)
class _Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    alignments: str
    error_rows: Collection[int]


@dataclass(frozen=True)
class _Paragraph:
    text: str
    style: str


@dataclass
class Report:
    """A sequence of blocks. `str(report)` is plain text, and a Rich console prints it in color."""

    _blocks: list[_Section | _Table | _Paragraph] = field(default_factory=list)

    @classmethod
    def from_sections(cls, sections: Mapping[str, Mapping[str, str]]) -> Self:
        """Build a report from `{title: {label: text}}`, omitting sections without rows."""
        report = cls()
        for title, rows in sections.items():
            report.add_section(title, rows)
        return report

    @property
    def sections(self) -> dict[str, dict[str, str]]:
        """The sections as `{title: {label: text}}`, without the tables and paragraphs."""
        return {block.title: block.rows for block in self._blocks if isinstance(block, _Section)}

    def add_section(self, title: str, rows: Mapping[str, str]) -> None:
        """Append a titled list of `{label: text}` rows, unless `rows` is empty."""
        if rows:
            self._blocks.append(_Section(title, dict(rows)))

    def add_table(
        self,
        title: str,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        alignments: str = "",
        error_rows: Collection[int] = (),
    ) -> None:
        """Append a table.

        Args:
            title: The line above the table. It may be empty.
            header: The column titles.
            rows: The cells of each row. A cell with control characters is shown as its `repr`.
            alignments: "<" (left) or ">" (right) for each column. The default aligns the first
                column left and the others right.
            error_rows: The indices of the rows that a terminal shows in red.
        """
        cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
        alignments = alignments or "<".ljust(len(header), ">")
        self._blocks.append(_Table(title, list(header), cells, alignments, error_rows))

    def add_paragraph(self, text: str, style: str = "") -> None:
        """Append `text`, unless it is empty. `style` is a Rich style, such as "dim" or "red"."""
        if text:
            self._blocks.append(_Paragraph(text, style))

    def render_text(self) -> str:
        """Return the report as plain text, wrapped at `TEXT_WIDTH` columns."""
        from rich.console import Console

        buffer = io.StringIO()
        console = Console(file=buffer, width=TEXT_WIDTH, color_system=None, force_jupyter=False)
        console.print(self, crop=False)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def render_markdown(self) -> str:
        """Return the report as Markdown, for TensorBoard's Text page."""
        return "\n\n".join("\n".join(_render_markdown_lines(block)) for block in self._blocks)

    def render_html(self) -> str:
        """Return the report as HTML, for Jupyter."""
        return "".join(map(_render_html_block, self._blocks))

    _repr_html_ = render_html

    def __str__(self) -> str:
        return self.render_text()

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        from rich.text import Text

        labels = (Text(label) for rows in self.sections.values() for label in rows)
        label_width = min(max((label.cell_len for label in labels), default=0), _MAX_LABEL_WIDTH)
        for index, block in enumerate(self._blocks):
            if index:
                yield Text()
            if isinstance(block, _Paragraph):
                yield Text(block.text, block.style)
                continue
            if block.title:
                yield Text(block.title, "bold")
            if isinstance(block, _Section):
                yield _build_rich_grid(block, label_width)
            else:
                yield _build_rich_table(block)


def format_upper_bound(bound: float) -> str:
    """Format `bound` with four significant digits, rounding up so that it stays an upper bound."""
    rounded = float(f"{bound:.4g}")
    if 0 < rounded < bound * (1 - 1e-12):
        rounded += 10 ** (math.floor(math.log10(rounded)) - 3)
    return f"{rounded:.4g}"


def _build_rich_grid(section: _Section, label_width: int) -> RenderableType:
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid()
    grid.add_column(width=label_width + _INDENT, overflow="fold")
    grid.add_column(overflow="fold")
    for label, text in section.rows.items():
        grid.add_row(Text(label), Text(" ".join(text.split()) or "-"))
    return Padding.indent(grid, _INDENT)


def _build_rich_table(block: _Table) -> RenderableType:
    from rich import box
    from rich.segment import Segment, Segments
    from rich.table import Table
    from rich.text import Text

    if len(block.rows) > _MAX_RICH_ROW_COUNT:
        rows = [block.header, *block.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        template = "  ".join(map("{{:{}{}}}".format, block.alignments, widths, strict=True)) + "\n"
        return Segments([Segment(template.format(*row)) for row in rows])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title, alignment in zip(block.header, block.alignments, strict=True):
        if alignment == "<":
            table.add_column(Text(title), overflow="fold")
        else:
            table.add_column(Text(title), justify="right", no_wrap=True)
    table.columns[0].min_width = _MIN_FIRST_COLUMN_WIDTH
    for index, row in enumerate(block.rows):
        table.add_row(*map(Text, row), style="red" if index in block.error_rows else "")
    return table


def _render_html_block(block: _Section | _Table | _Paragraph) -> str:
    if isinstance(block, _Paragraph):
        return render_paragraph(block.text)
    if isinstance(block, _Section):
        return render_table([block.title, ""], block.rows.items())
    return render_paragraph(block.title) + render_table(block.header, block.rows)


def _render_markdown_lines(block: _Section | _Table | _Paragraph) -> Iterator[str]:
    if isinstance(block, _Paragraph):
        yield _escape_markdown(block.text)
        return
    if block.title:
        yield f"### {_escape_markdown(block.title)}\n"
    if isinstance(block, _Section):
        for label, text in block.rows.items():
            yield f"- **{_escape_markdown(label)}**: {_escape_markdown(text)}"
        return
    separators = [":--" if alignment == "<" else "--:" for alignment in block.alignments]
    for row in (block.header, separators, *block.rows):
        yield f"| {' | '.join(map(_escape_markdown, row))} |"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
