"""The parts of `report.html` that summarize a run by condition and by time point."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from ranca_jax.io.tables import normalize_heading

SummaryRow = Mapping[str, Any]

_MAX_CONDITION_COUNT = 12
_CONDITION_HEADINGS = ("condition", "treatment", "group", "genotype")
# These columns of a sample sheet describe no experimental condition.
_OTHER_HEADINGS = {
    *("image", "name", "well", "plate", "folder", "animal"),
    *("atlas", "hemispheres", "control", "notes"),
}


def find_conditions(sheet_rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Return each image's value in the sample sheet's column of conditions.

    That column has 2 to 12 distinct values. A heading such as `condition` or `genotype` is
    preferred, and otherwise the first column in which a value repeats.

    Args:
        sheet_rows: each image's cells by column; empty for an image that the sheet omits.

    Returns:
        A condition for each image, which is "" if it has none or if there is no such column.
    """
    columns = dict.fromkeys(column for cells in sheet_rows for column in cells)
    for column in sorted(
        columns, key=lambda name: normalize_heading(name) not in _CONDITION_HEADINGS
    ):
        heading = normalize_heading(column)
        values = [cells.get(column, "") for cells in sheet_rows]
        distinct_count = len(set(values) - {""})
        is_categorical = heading in _CONDITION_HEADINGS or distinct_count < sum(map(bool, values))
        if (
            heading not in _OTHER_HEADINGS
            and is_categorical
            and 2 <= distinct_count <= _MAX_CONDITION_COUNT
        ):
            return values
    return [""] * len(sheet_rows)


def _get_channel(marker_column: str) -> str:
    return marker_column.removeprefix("marker_").removesuffix("_positive")


def _compute_percent(rows: Sequence[SummaryRow], marker_column: str) -> float | None:
    """Return the percentage of positive nuclei in `rows`, or None if none was classified."""
    classified_rows = [row for row in rows if row.get(marker_column) is not None]
    total_count = sum(row["count"] for row in classified_rows)
    positive_count = sum(row[marker_column] for row in classified_rows)
    return 100 * positive_count / total_count if total_count else None


def _compute_mean_count(rows: Sequence[SummaryRow]) -> float:
    return float(sum(row["count"] for row in rows) / len(rows))


def describe_by_condition(
    rows: Sequence[SummaryRow], conditions: Sequence[str], marker_columns: Sequence[str]
) -> Iterator[str]:
    """Yield a sentence on each marker by condition or, without markers, one on the counts.

    Args:
        rows: the images' summary rows.
        conditions: each image's condition, from `find_conditions`.
        marker_columns: the summary's columns of positive counts.
    """
    rows_by_condition = defaultdict(list)
    for row, condition in zip(rows, conditions, strict=True):
        if condition:
            rows_by_condition[condition].append(row)
    for column in marker_columns:
        if phrases := [
            f"{percent:.1f}% in {condition}"
            for condition, condition_rows in rows_by_condition.items()
            if (percent := _compute_percent(condition_rows, column)) is not None
        ]:
            yield f"Positive in channel {_get_channel(column)}, by condition: {'; '.join(phrases)}."
    if rows_by_condition and not marker_columns:
        phrases = [
            f"{_compute_mean_count(condition_rows):,.0f} in {condition}"
            for condition, condition_rows in rows_by_condition.items()
        ]
        yield f"Nuclei per image, by condition: {'; '.join(phrases)}."


def render_time_curves(
    rows: Sequence[SummaryRow], conditions: Sequence[str], marker_columns: Sequence[str]
) -> Markup:
    """Return an image element with each condition's count and percentages against time.

    Args:
        rows: the images' summary rows. Those without a time point are omitted.
        conditions: each image's condition, from `find_conditions`.
        marker_columns: the summary's columns of positive counts.
    """
    # These take seconds to import, and only a time series needs them.
    import pandas as pd

    from ranca_jax.report.plots import plot_time_curves

    rows_by_point = defaultdict(list)
    for row, condition in zip(rows, conditions, strict=True):
        if row.get("time") is not None:
            group = condition or ("no condition" if any(conditions) else "")
            rows_by_point[group, row["time"]].append(row)
    points = pd.DataFrame(list(rows_by_point), columns=["group", "time"])
    values = {
        "Number of nuclei per image": list(map(_compute_mean_count, rows_by_point.values()))
    } | {
        f"Percentage of nuclei positive in channel {_get_channel(column)}": [
            _compute_percent(point_rows, column) for point_rows in rows_by_point.values()
        ]
        for column in marker_columns
    }
    panels = {
        title: points.assign(mean=pd.Series(means, dtype=float)) for title, means in values.items()
    }
    svg = plot_time_curves(panels, points["group"].unique().tolist())
    element = Markup('<img src="data:image/svg+xml;base64,{}" alt="{} against time">')
    return element.format(base64.b64encode(svg).decode(), "; ".join(panels))
