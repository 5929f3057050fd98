"""Rendering of a table as LaTeX that requires only the booktabs package."""

import math
import re
import unicodedata

from reports.rendering.tables import (
    Table,
    compute_column_widths,
    fit_notes,
    group_columns,
    sanitize_table,
    split_columns,
    wrap_text,
)

# Page capacity of the article class at \scriptsize.
LINE_POINTS = 345
MIN_GAP_POINTS, MAX_GAP_POINTS = 3, 8  # between columns
MAX_LINE_CHARACTERS = 76
NOTE_LINE_CHARACTERS = 88  # prose is narrower than digits and column gaps
MAX_PAGE_LINES = 56
MAX_TABULAR_ROWS = 44
HEADER_LINES = 8  # of a tabular, with its rules and spacing
MIN_HEADER_LINES = 4
# Upper bounds for the glyphs of cmr7, in points. Any other glyph is at most WIDEST_GLYPH_POINTS wide.
_GLYPH_POINTS = {
    character: points
    for characters, points in {
        " .,:;-ijlf": 2.7,
        "()rstI": 3.2,
        "0123456789acegoz/*?J": 4.1,
        "bdhknpquvxyS": 4.5,
        "wBCEFLPRTZ": 5.9,
        "mADGHKNOQUVXY%±>": 6.7,
    }.items()
    for character in characters
}
WIDEST_GLYPH_POINTS = 8.1

_ESCAPES = {
    **{character: "\\" + character for character in "&%#_{}"},
    "$": r"{\char36}",  # \$ needs a font that a small TeX installation has only as a bitmap
    **{
        character: "{" + character + "}" for character in "[]*"
    },  # after \\ or a rule, these would be read as its argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "±": r"$\pm$",
    "°": r"$^\circ$",
}
# Accented letters that pdflatex can typeset in its default font encoding.
_ACCENTED_LETTER = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]|[ßæÆøØłŁœŒ]")
_LAST_LATIN_LETTER = "\u017f"


def to_latex(table: Table) -> str:
    """Return `table` as a float, followed by continuation floats if it is taller than a page."""
    table = sanitize_table(table)
    widths = compute_column_widths(table, wrap_headers=True)
    rows = list(zip(*(_render_column(table, index) for index in range(len(widths))), strict=True))
    column_points = _measure_columns(table, widths)
    blocks = [
        (
            _render_gap([column_points[index] for index in column_indices])
            + _render_tabular(table, widths, column_indices, page_rows),
            len(page_rows) + HEADER_LINES,
        )
        for column_indices in split_columns(table, column_points, LINE_POINTS, MIN_GAP_POINTS)
        for start in range(0, len(rows) or 1, MAX_TABULAR_ROWS)
        for page_rows in [rows[start : start + MAX_TABULAR_ROWS]]
    ]
    table_height = sum(height - HEADER_LINES + MIN_HEADER_LINES for _, height in blocks)
    for note in fit_notes(table, table_height, NOTE_LINE_CHARACTERS):
        for part in wrap_text(note, MAX_LINE_CHARACTERS * MAX_TABULAR_ROWS):
            blocks.append((f"{{\\raggedright {escape_latex(part)}\\par}}\n", len(part) // MAX_LINE_CHARACTERS + 1))
    pages, line_count = [""], 0
    for text, height in blocks:
        if line_count + height > MAX_PAGE_LINES:
            pages.append("")
            line_count = 0
        pages[-1] += text
        line_count += height
    label = table.label or "tab:" + (re.sub("[^a-z0-9]+", "-", table.title.lower()).strip("-") or "results")
    caption = escape_latex(table.title)
    captions = [f"\\caption{{{caption}}}\\label{{{label}}}"]
    captions += [f"\\addtocounter{{table}}{{-1}}\\caption[]{{{caption} (continued)}}"] * (len(pages) - 1)
    style = "\\smallskip\n\\scriptsize\\centering\n"
    floats = [
        # LaTeX holds only a limited number of unplaced floats.
        "\\clearpage\n" * (index % 10 == 9) + f"\\begin{{table*}}[tp]\n{heading}{style}{page}\\end{{table*}}\n"
        for index, (heading, page) in enumerate(zip(captions, pages, strict=True))
    ]
    return "% Needs \\usepackage{booktabs}\n" + "".join(floats)


def _render_gap(column_points: list[int]) -> str:
    """Return the command that sets the widest column gap with which `column_points` fit a line."""
    gap_points = (LINE_POINTS - sum(column_points)) // max(1, len(column_points) - 1)
    return f"\\setlength{{\\tabcolsep}}{{{max(MIN_GAP_POINTS, min(gap_points, MAX_GAP_POINTS)) / 2:g}pt}}%\n"


def _measure_columns(table: Table, widths: list[int]) -> list[int]:
    """Return an upper bound for the width of each column in points. Headers wrap at `widths` characters."""

    def measure_lines(lines: list[str]) -> int:
        line_points = (sum(_GLYPH_POINTS.get(glyph, WIDEST_GLYPH_POINTS) for glyph in line) for line in lines)
        return math.ceil(max(line_points, default=0))

    column_points = [
        measure_lines(wrap_text(column.header, widths[index]) + list(map("".join, _pad_cells(table, index))))
        for index, column in enumerate(table.columns)
    ]
    for name, indices in group_columns(table, list(range(len(widths)))):
        heading_points = measure_lines(wrap_text(name, sum(widths[index] + 1 for index in indices)))
        group_points = sum(column_points[index] + MIN_GAP_POINTS for index in indices) - MIN_GAP_POINTS
        column_points[indices[-1]] += max(0, heading_points - group_points)
    return column_points


def _pad_cells(table: Table, index: int) -> list[tuple[str, str]]:
    """Return (padding, text) for each cell of a column. The padding is the zeros that align the decimal points."""
    cells = [row[index] for row in table.rows]
    digit_counts = [(len(cell) - len(cell.lstrip("0123456789"))) * table.columns[index].numeric for cell in cells]
    max_count = max(digit_counts, default=0)
    return [("0" * (max_count - count) if count else "", cell) for cell, count in zip(cells, digit_counts, strict=True)]


def _render_column(table: Table, index: int) -> list[str]:
    return [(padding and rf"\hphantom{{{padding}}}") + escape_latex(cell) for padding, cell in _pad_cells(table, index)]


def escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_character, text)))


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isascii() or (
        character <= _LAST_LATIN_LETTER and _ACCENTED_LETTER.fullmatch(unicodedata.normalize("NFD", character))
    ):
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _render_tabular(table: Table, widths: list[int], column_indices: list[int], rows: list[tuple[str, ...]]) -> str:
    def render_header(text: str, width: int, alignment: str) -> str:
        lines = r"\\".join(map(escape_latex, wrap_text(text, width)))
        return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{lines}\end{{tabular}}"

    alignments = dict.fromkeys(column_indices, "l")
    lines = [rf"\begin{{tabular}}{{@{{}}{''.join(alignments.values())}@{{}}}}", r"\toprule"]
    groups = group_columns(table, column_indices)
    if any(name for name, _ in groups):
        spans, rules = [], []
        for name, group_indices in groups:
            header = render_header(name, sum(widths[index] + 1 for index in group_indices), "c")
            spans.append(rf"\multicolumn{{{len(group_indices)}}}{{c}}{{{header}}}")
            if name:
                start = column_indices.index(group_indices[0])
                rules.append(rf"\cmidrule(l){{{start + 1}-{start + len(group_indices)}}}")
        lines += [" & ".join(spans) + r" \\", "".join(rules)]
    lines.append(
        " & ".join(
            render_header(table.columns[index].header, widths[index], alignments[index]) for index in column_indices
        )
        + r" \\"
    )
    lines.append(r"\midrule")
    lines += [" & ".join(row[index] for index in column_indices) + r" \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}\par\medskip", ""])
