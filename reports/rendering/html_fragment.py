"""A table as HTML without styles or scripts, for a notebook."""

from html import escape

from reports.rendering.tables import Table, sanitize_table


def to_html(table: Table) -> str:
    table = sanitize_table(table)
    header = "".join(f"<th>{escape(column.full_header)}</th>" for column in table.columns)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in table.rows)
    notes = "".join(f"<li>{escape(note)}</li>" for note in table.notes)
    # The classes stop MathJax from typesetting text between dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table><caption>{escape(table.title)}</caption>'
        f"<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table><ul>{notes}</ul></div>"
    )
