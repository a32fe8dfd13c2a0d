"""The sentences of `report.html` on the shift of each marker channel against the nuclei."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_X_SHIFT_COLUMN_PATTERN = re.compile(r"marker_(.+)_shift_x_px")


def describe_marker_shifts(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a sentence for each marker whose shift is known in any of the summary's `rows`."""
    columns = dict.fromkeys(column for row in rows for column in row)
    for match in filter(None, map(_X_SHIFT_COLUMN_PATTERN.fullmatch, columns)):
        if not (measured_rows := [row for row in rows if row.get(match[0]) is not None]):
            continue
        phrases = []
        for axis in "xyz":
            values = [row.get(f"marker_{match[1]}_shift_{axis}_px") for row in measured_rows]
            if known_values := [value for value in values if value is not None]:
                median = round(float(np.median(known_values)), 1) + 0.0  # never "-0.0"
                phrases.append(f"{median:+.1f} {'planes' if axis == 'z' else 'px'} in {axis}")
        scope = f" (the median of {len(measured_rows):,} images)" if len(measured_rows) > 1 else ""
        yield f"Channel {match[1]} is offset from the nuclei by {', '.join(phrases)}{scope}."
