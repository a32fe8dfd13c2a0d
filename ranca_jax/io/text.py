"""Text decoding, and CSV output that is safe to open in a spreadsheet program."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from ranca_jax.io.atomic import atomic_write


def decode_text(content: bytes) -> str:
    """Decode `content` as UTF-8, UTF-16 or cp1252. Return "" if none of them applies."""
    from charset_normalizer import from_bytes

    # cp1252 ranks last: `best()` misdetects UTF-8 with a few Chinese characters as cp1252.
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    return str(min(matches, key=lambda match: match.encoding == "cp1252", default=""))


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value[:1] in tuple("=+-@\t\r") else value


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `cell`, if any."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def encode_csv(rows: Sequence[Mapping[str, object]], leading_columns: Sequence[str] = ()) -> bytes:
    """Encode a table as CSV, with formulas escaped.

    Args:
        rows: For each row, its values by column name. A missing value gives an empty cell.
        leading_columns: Columns to write first. The others follow in order of first appearance.

    Returns:
        The header and the rows, in UTF-8.
    """
    columns = list(dict.fromkeys(chain(leading_columns, *rows)))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_formula, columns))
    writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue().encode("utf-8", "replace")


def write_csv(
    path: Path, rows: Sequence[Mapping[str, object]], leading_columns: Sequence[str] = ()
) -> None:
    """Write `encode_csv(rows, leading_columns)` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(encode_csv(rows, leading_columns))
