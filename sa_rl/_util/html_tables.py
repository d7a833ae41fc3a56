"""HTML for Jupyter. All text is escaped, so markup in a label is displayed literally."""

from collections.abc import Iterable, Sequence
from html import escape


def render_paragraph(text: str) -> str:
    """Return `text` as an HTML paragraph."""
    return f'<p class="tex2jax_ignore">{escape(text)}</p>'  # The class disables MathJax.


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return an HTML table of `rows`, with the column titles `header`."""
    head = "".join(f"<th>{escape(title)}</th>" for title in header)
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows
    )
    return (
        f'<table class="tex2jax_ignore"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    )
