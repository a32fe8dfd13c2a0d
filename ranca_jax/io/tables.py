"""Reading user-supplied tables: CSV with any common delimiter, or an Excel workbook."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.text import decode_text

CellGrid = list[list[str]]


class Row(NamedTuple):
    """One data row of a table."""

    line: int  # line number in the file, from 1
    cells: dict[str, str]  # by column key if the heading is recognized, or else by the heading


class _Header(NamedTuple):
    """A candidate header row, in one parse of a file."""

    grid: CellGrid
    row_index: int
    column_indices: dict[str, int]  # by column key


def normalize_heading(heading: str) -> str:
    """Return `heading` case-folded, without whitespace, punctuation or underscores."""
    return re.sub(r"[\W_]", "", heading.casefold())


def _format_cell(value: object) -> str:
    """Convert a workbook value to text. An integral float gets no decimal point."""
    if value is None:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_worksheet(sheet: Any) -> CellGrid:
    """Return a worksheet's cells. A vertically merged cell is repeated in each of its rows."""
    grid = [[_format_cell(value) for value in row] for row in sheet.iter_rows(values_only=True)]
    for merged_range in sheet.merged_cells.ranges:
        column = merged_range.min_col - 1
        for row in grid[merged_range.min_row : merged_range.max_row]:
            row[column] = grid[merged_range.min_row - 1][column]
    return grid


def _read_candidate_grids(path: Path) -> list[CellGrid]:
    """Return each worksheet of a workbook, or a text file parsed with each common delimiter."""
    with wrap_read_errors(path):
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            import openpyxl

            workbook = openpyxl.load_workbook(path, data_only=True)
            return [_read_worksheet(sheet) for sheet in workbook.worksheets]
        if path.suffix.lower() in (".xls", ".ods", ".numbers"):
            raise RancaError(f"{path}: {path.suffix} is not supported; save it as xlsx or CSV")
        text = decode_text(path.read_bytes())
        return [
            list(csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True))
            for delimiter in ",;\t|"
        ]


def _iter_candidate_headers(
    path: Path,
    heading_aliases: Mapping[str, Sequence[str]],
    has_required_columns: Callable[[Set[str]], bool],
) -> Iterator[_Header]:
    """Yield the first row of each candidate grid that has the required columns."""
    for grid in _read_candidate_grids(path):
        for row_index, cells in enumerate(grid):
            headings = [normalize_heading(cell) for cell in cells]
            column_indices = {
                key: headings.index(matches[0])
                for key, aliases in heading_aliases.items()
                if (matches := [alias for alias in aliases if alias in headings])
            }
            if has_required_columns(column_indices.keys()):
                yield _Header(grid, row_index, column_indices)
                break


def read_table(
    path: Path,
    heading_aliases: Mapping[str, Sequence[str]],
    has_required_columns: Callable[[Set[str]], bool],
    required_description: str,
) -> list[Row]:
    """Read a table, using the worksheet or delimiter that gives the most recognized columns.

    Args:
        path: A delimited text file or an Excel workbook.
        heading_aliases: For each column key, its normalized headings in order of priority.
        has_required_columns: Returns whether a set of column keys is sufficient. The first line
            that passes is the header.
        required_description: The required columns in words, for the error message.

    Returns:
        The rows below the header, without blank rows and repetitions of the header.
    """
    candidates = list(_iter_candidate_headers(path, heading_aliases, has_required_columns))
    if not candidates:
        raise RancaError(f"{path} must be a table with {required_description}")
    grid, header_index, column_indices = max(
        candidates, key=lambda candidate: len(candidate.column_indices)
    )
    header = [cell.strip() for cell in grid[header_index]]
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise RancaError(f"{path} has two columns named {duplicates[0]}: rename one of them")
    column_indices |= {
        name: index
        for index, name in enumerate(header)
        if name and index not in column_indices.values() and name not in column_indices
    }
    numbered_rows = [
        (line, [cell.strip() for cell in row])
        for line, row in enumerate(grid[header_index + 1 :], header_index + 2)
    ]
    for line, row in numbered_rows:
        if any(row[len(header) :]):
            raise RancaError(
                f"{path} line {line} has {len(row)} cells, but the header has {len(header)}: "
                "put quotes around text that contains commas"
            )
    return [
        Row(line, {key: "".join(row[index : index + 1]) for key, index in column_indices.items()})
        for line, row in numbered_rows
        if any(row) and row != header
    ]
