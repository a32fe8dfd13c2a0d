"""The tests of a group comparison as sentences and as table cells."""

import math
from collections.abc import Mapping
from typing import Any

from ranca_jax.analysis.measures import describe_measure, get_measure_kind

TestRow = Mapping[str, Any]  # a row of tests.csv, in which a missing number is NaN


def format_value(value: float) -> str:
    """Return `value` with three significant digits, or as an integer from 100 on."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_measure_value(value: float, measure: str) -> str:
    """Return `value`, with a percent sign if `measure` is a percentage."""
    text = format_value(value)
    return text + "%" if text and get_measure_kind(measure) == "percent" else text


def format_probability(value: float) -> str:
    """Return the p or q `value` with two significant digits, or "" for NaN."""
    return "" if math.isnan(value) else f"{value:.2g}"


def _format_change(percent: float) -> str:
    return f"{percent:+,.{0 if abs(percent) >= 10 else 1}f}%"


def _format_interval(test: TestRow) -> str:
    """Return the interval of the percent change, or of the difference if the former has none."""
    if math.isnan(test["low"]):
        return ""
    if math.isnan(test["change_low"]):
        return f"a difference of {format_value(test['low'])} to {format_value(test['high'])}"
    if math.isnan(test["change_high"]):
        return f"{_format_change(test['change_low'])} or more"
    return f"{_format_change(test['change_low'])} to {_format_change(test['change_high'])}"


def describe_stratum(row: TestRow) -> str:
    """Return the region, hemisphere and time of `row`, or "" if it describes whole images."""
    region = row.get("region") and (row.get("region_name") or f"region {row['region']}")
    time = row.get("time", "")
    return ", ".join(filter(None, [region, row.get("side"), time != "" and f"time {time}"]))


def describe_finding(test: TestRow) -> tuple[str, str]:
    """Return a significant `test` in words: the claim, and then its means, interval and q."""
    change = abs(test["change_percent"])
    amount = "" if math.isnan(change) else f"{_format_change(change).removeprefix('+')} "
    stratum = describe_stratum(test)
    subject = f"{stratum}: the" if stratum else "The"
    claim = (
        f"{subject} {describe_measure(test['measure'])} is {amount}"
        f"{'higher' if test['difference'] > 0 else 'lower'} in {test['group']} "
        f"than in {test['reference']}"
    )
    mean, reference_mean = (
        format_measure_value(test[column], test["measure"]) for column in ("mean", "mean_reference")
    )
    evidence = (
        f"{mean} against {reference_mean}; 95% interval {_format_interval(test)}; "
        f"q = {format_probability(test['q'])}"
    )
    return claim, evidence


def format_test_cells(test: TestRow) -> dict[str, str]:
    """Return the cells of `test` in the page's table, by column heading."""
    change = test["change_percent"]
    result = "significant" if test["significant"] else "not significant"
    return {
        "Where": describe_stratum(test) or "whole images",
        "Measure": test["measure"],
        "Group": test["group"],
        "Mean (n)": f"{format_measure_value(test['mean'], test['measure'])} ({test['n']})",
        "Reference (n)": (
            f"{format_measure_value(test['mean_reference'], test['measure'])} "
            f"({test['n_reference']})"
        ),
        "Change": "" if math.isnan(change) else _format_change(change),
        "95% interval": _format_interval(test),
        "p": format_probability(test["p"]),
        "q": format_probability(test["q"]),
        "Result": f"not tested: {test['not_tested']}" if test["not_tested"] else result,
    }
