"""Render `comparison.html` from the tables of a group comparison."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ranca_jax.analysis.group_statistics import FALSE_DISCOVERY_RATE
from ranca_jax.report.findings import (
    describe_finding,
    describe_stratum,
    format_measure_value,
    format_test_cells,
)
from ranca_jax.report.page import render_template

PAGE_FILENAME = "comparison.html"
_MAX_PAGE_ROWS = 300


def list_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table`, each as its values by column name."""
    return [dict(zip(table.columns, row, strict=True)) for row in table.itertuples(index=False)]


def _is_whole_image(table: pd.DataFrame) -> pd.Series:
    return table["region"] == "" if "region" in table else table["measure"].notna()


def _format_mean_cells(row: Mapping[str, Any]) -> dict[str, str]:
    mean, low, high = (
        format_measure_value(row[column], row["measure"]) for column in ("mean", "low", "high")
    )
    return {
        "Time": describe_stratum(row),
        "Measure": row["measure"],
        "Group": row["group"],
        "n": str(row["n"]),
        "Mean": mean,
        "95% interval": low and f"{low} to {high}",
    }


def _drop_empty_columns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    columns = {column for row in rows for column, cell in row.items() if cell}
    return [{column: cell for column, cell in row.items() if column in columns} for row in rows]


def render_comparison(
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, bytes],
    group_order: Sequence[str],
    **template_values: Any,
) -> bytes:
    """Render `comparison.html`.

    Args:
        tables: The output tables `tidy`, `groups` and `tests`.
        figures: The SVG figures, by title.
        group_order: The group names, of which the first is the reference.
        **template_values: The template's other variables.

    Returns:
        The page, encoded as UTF-8.
    """
    tests = tables["tests"]
    means = tables["groups"]
    findings = tests[tests["significant"]].sort_values("p", kind="stable")
    listed_tests = pd.concat([findings, tests[_is_whole_image(tests) & ~tests["significant"]]])
    mean_rows = list_rows(means[_is_whole_image(means)][:_MAX_PAGE_ROWS])
    return render_template(
        PAGE_FILENAME,
        group_sizes=tables["tidy"].groupby("group")["unit"].nunique()[list(group_order)].to_dict(),
        false_discovery_rate=FALSE_DISCOVERY_RATE,
        test_count=int(tests["p"].count()),
        significant_count=len(findings),
        findings=list(map(describe_finding, list_rows(findings[:_MAX_PAGE_ROWS]))),
        test_rows=_drop_empty_columns(
            list(map(format_test_cells, list_rows(listed_tests[:_MAX_PAGE_ROWS])))
        ),
        mean_rows=_drop_empty_columns(list(map(_format_mean_cells, mean_rows))),
        figures={title: base64.b64encode(svg).decode() for title, svg in figures.items()},
        **template_values,
    )
