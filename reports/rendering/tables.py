"""A format-independent table, and its rendering for a terminal and as Markdown.

Every string in a table is plain text. Each renderer escapes it, so a name is never interpreted as markup.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style

COLUMN_GAP = 2  # spaces between columns; reduced to 1 if that avoids splitting the table
FULL_NOTES_HINT = "For all notes: bench report --notes full"
_NOTE_INDENT = "  "
_BOLD, _DIM = Style(bold=True), Style(dim=True)
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]|~$#]")


@dataclass(frozen=True)
class Column:
    header: str
    numeric: bool = False
    group: str = ""  # a heading that spans adjacent columns, such as a device name

    @property
    def full_header(self) -> str:
        return f"{self.group}: {self.header}" if self.group else self.header


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    key_column_count: int = 1  # leading columns that identify a row; repeated in each part of a split table
    closing_lines: list[str] = field(default_factory=list)  # conclusions after the notes; LaTeX omits them
    label: str | None = None  # for LaTeX; None derives it from the title
    note_summary: str | None = None  # if set, `notes` are limited to the table's height, and this follows a truncation


def make_printable(text: str) -> str:
    """Return `text` as one line of printable characters, with control and bidirectional characters escaped."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else " " if character.isspace() else ascii(character)[1:-1]
        for character in text
    )


def sanitize_table(table: Table) -> Table:
    return replace(
        table,
        title=make_printable(table.title),
        columns=[
            Column(make_printable(column.header), column.numeric, make_printable(column.group))
            for column in table.columns
        ],
        rows=[[make_printable(cell) for cell in row] for row in table.rows],
        notes=[make_printable(note) for note in table.notes],
        closing_lines=[make_printable(line) for line in table.closing_lines],
    )


def fit_notes(table: Table, height: int, width: int | None, hint: str = "") -> list[str]:
    """Return the notes of `table` in at most `height` lines of `width`, if it has a `note_summary`.

    Notes are first joined, and only then truncated. The summary and `hint` follow a truncated text.
    """

    def count_lines(texts: list[str]) -> int:
        return sum(len(_wrap_paragraph(text, width, _NOTE_INDENT)) for text in texts)

    notes = table.notes
    if table.note_summary is None or count_lines(notes) <= height:
        return notes
    if width is None:
        return [*notes[: height - 1], " ".join(notes[height - 1 :])]
    paragraph = " ".join(notes)
    if count_lines([paragraph]) <= height:
        return [paragraph]
    summary = " ".join(filter(None, (table.note_summary, hint)))
    lines = wrap_text(paragraph, width, _NOTE_INDENT)[: max(0, height - count_lines([summary]))]
    words = " ".join(lines).split()
    while words and count_lines([" ".join([*words, "..."]), summary]) > height:
        words.pop()
    return list(filter(None, [" ".join([*words, "..."]) if words else "", summary]))


def group_columns(table: Table, column_indices: list[int]) -> list[tuple[str, list[int]]]:
    """Return (group name, indices) for each run of adjacent `column_indices` with the same group."""
    return [
        (name, list(group_indices))
        for name, group_indices in groupby(column_indices, lambda index: table.columns[index].group)
    ]


def compute_column_widths(table: Table, *, wrap_headers: bool) -> list[int]:
    def measure_heading(heading: str) -> int:
        return max(map(cell_len, heading.split() if wrap_headers else [heading]), default=0)

    widths = [
        max(1, measure_heading(column.header), *(cell_len(row[index]) for row in table.rows))
        for index, column in enumerate(table.columns)
    ]
    for name, group_indices in group_columns(table, list(range(len(widths)))):
        widths[group_indices[0]] += max(0, measure_heading(name) - _compute_total_width(widths, group_indices, gap=1))
    return widths


def split_columns(table: Table, widths: Sequence[int], max_width: int | None, gap: int = 1) -> list[list[int]]:
    """Return the column indices of each part of `table`, split to fit `max_width`. Only an oversized group is split."""
    all_indices = list(range(len(widths)))
    if max_width is None or _compute_total_width(widths, all_indices, gap) <= max_width:
        return [all_indices]
    key_indices = all_indices[: table.key_column_count]
    parts = [list(key_indices)]
    for name, group_indices in group_columns(table, all_indices[table.key_column_count :]):
        is_kept_whole = name and _compute_total_width(widths, key_indices + group_indices, gap) <= max_width
        for unit in [group_indices] if is_kept_whole else [[index] for index in group_indices]:
            if parts[-1] != key_indices and _compute_total_width(widths, parts[-1] + unit, gap) > max_width:
                parts.append(list(key_indices))
            parts[-1] += unit
    return parts


def wrap_text(text: str, width: int, indent: str = "") -> list[str]:
    """Wrap `text` to `width` at spaces only, so that names and numbers are not split."""
    return textwrap.wrap(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def to_terminal(table: Table, width: int | None = None) -> Segments:
    """Return `table` as rich segments. A table wider than `width` is split into parts; cells are never truncated.

    rich.table.Table measures and renders each cell as a paragraph, which takes seconds for a long table.
    """
    table = sanitize_table(table)
    widths = compute_column_widths(table, wrap_headers=False)
    if width is not None and _compute_total_width(widths, list(range(len(widths))), COLUMN_GAP) > width:
        widths = compute_column_widths(table, wrap_headers=True)
    segments = [Segment(line + "\n", _BOLD) for line in _wrap_paragraph(table.title, width)]
    height = 0
    for column_indices in split_columns(table, widths, width):
        if segments:
            segments.append(Segment.line())
        part = _render_part(
            table,
            widths,
            column_indices,
            COLUMN_GAP if width is None or _compute_total_width(widths, column_indices, COLUMN_GAP) <= width else 1,
        )
        segments += part
        height += len(part)
    if table.notes:
        segments.append(Segment.line())
    notes = fit_notes(table, height, width, FULL_NOTES_HINT)
    segments += [Segment(line + "\n") for note in notes for line in _wrap_paragraph(note, width, _NOTE_INDENT)]
    if table.closing_lines:
        segments.append(Segment.line())
    segments += [Segment(line + "\n") for text in table.closing_lines for line in _wrap_paragraph(text, width, "  ")]
    return Segments(segments)


def to_text(table: Table, width: int | None = None) -> str:
    return "".join(segment.text for segment in to_terminal(table, width).segments)


def to_markdown(table: Table) -> str:
    def render_row(cells: list[str]) -> str:
        return "| " + " | ".join(map(escape_markdown, cells)) + " |"

    lines = [
        render_row([column.full_header for column in table.columns]),
        "|" + "|".join(" ---: " if column.numeric else " --- " for column in table.columns) + "|",
        *map(render_row, table.rows),
    ]
    title = f"**{escape_markdown(table.title)}**" if table.title else ""
    notes = "\n".join(f"- {escape_markdown(note)}" for note in fit_notes(table, len(lines), None))
    return (
        "\n\n".join(
            block for block in (title, "\n".join(lines), notes, *map(escape_markdown, table.closing_lines)) if block
        )
        + "\n"
    )


def escape_markdown(text: str) -> str:
    text = _MARKDOWN_SPECIAL.sub(r"\\\g<0>", make_printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _compute_total_width(widths: Sequence[int], column_indices: list[int], gap: int) -> int:
    return sum(widths[index] for index in column_indices) + gap * (len(column_indices) - 1)


def _wrap_paragraph(text: str, width: int | None, indent: str = "") -> list[str]:
    if width is None:
        return [text] if text else []
    return wrap_text(text, width, indent)


def _render_part(table: Table, widths: list[int], column_indices: list[int], gap: int) -> list[Segment]:
    def render_row(cells: list[str], layout: list[tuple[int, bool]]) -> str:
        padded = []
        for cell, (width, is_right_aligned) in zip(cells, layout, strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(padding + cell if is_right_aligned else cell + padding)
        return (" " * gap).join(padded).rstrip() + "\n"

    def render_heading(texts: list[str], layout: list[tuple[int, bool]]) -> list[Segment]:
        wrapped_texts = [wrap_text(text, width) for text, (width, _) in zip(texts, layout, strict=True)]
        height = max(map(len, wrapped_texts))
        heading_rows = zip(
            *([""] * (height - len(text_lines)) + text_lines for text_lines in wrapped_texts), strict=True
        )
        return [Segment(render_row(list(heading_row), layout), _BOLD) for heading_row in heading_rows]

    groups = group_columns(table, column_indices)
    spans = [(_compute_total_width(widths, group_indices, gap), False) for _, group_indices in groups]
    layout = [(widths[index], table.columns[index].numeric) for index in column_indices]
    segments = render_heading([name for name, _ in groups], spans)
    if segments:
        rules = ["─" * width if name else "" for (name, _), (width, _) in zip(groups, spans, strict=True)]
        segments.append(Segment(render_row(rules, spans), _DIM))
    segments += render_heading([table.columns[index].header for index in column_indices], layout)
    segments.append(Segment("─" * _compute_total_width(widths, column_indices, gap) + "\n", _DIM))
    return segments + [Segment(render_row([row[index] for index in column_indices], layout)) for row in table.rows]
