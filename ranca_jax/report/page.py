"""Render `report.html` from the image records of a result directory."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from ranca_jax.analysis.commands import format_run_command, get_precision
from ranca_jax.measurement.quality_flags import FLAG_DESCRIPTIONS
from ranca_jax.report.conditions import (
    describe_by_condition,
    find_conditions,
    render_time_curves,
)
from ranca_jax.report.data import DIAMETER_BINS_PER_OCTAVE
from ranca_jax.report.marker_shifts import describe_marker_shifts
from ranca_jax.report.region_figures import list_region_columns
from ranca_jax.report.spots import describe_spots, iter_spot_histograms
from ranca_jax.report.tiles import build_mosaic_section
from ranca_jax.results.records import ImageRecord

MAX_DETAILED_IMAGES = 32
_MAX_SUMMARY_ROWS = 2000
_MAX_THUMBNAILS = 5000
_MAX_NOTES = 10
_MARKER_BIN_COUNT = 60
_TICK_COUNT = 5
# By the suffix of the summary column `left_out_*`.
_EXCLUSION_REASONS = {
    "border": "they touch the edge of the image",
    "small": "they are narrower than --min-diameter",
    "large": "they are wider than --max-diameter",
    "unsure": "their confidence is below --min-confidence",
}

Histogram = dict[str, Any]  # the argument of the `histogram` macro in report.html


def _iter_diameter_histograms(records: Sequence[ImageRecord]) -> Iterator[Histogram]:
    """Yield one histogram for each length unit that the images use."""
    counts_by_unit: dict[str, Counter[int]] = defaultdict(Counter)
    for sizes in (record.report_data["sizes"] for record in records):
        counts_by_unit[sizes["unit"]].update(dict(zip(sizes["bins"], sizes["counts"], strict=True)))
    for unit, counts in counts_by_unit.items():
        if counts:
            bins = range(min(counts), max(counts) + 1)
            tick_bins = np.linspace(bins.start, bins.stop, _TICK_COUNT)
            unit_name = "µm" if unit == "um" else "pixels"
            yield {
                "title": f"The diameters of the nuclei in {unit_name}, on a logarithmic scale.",
                "counts": [counts[bin_index] for bin_index in bins],
                "ticks": 2 ** (tick_bins / DIAMETER_BINS_PER_OCTAVE),
            }


def _iter_marker_histograms(records: Sequence[ImageRecord]) -> Iterator[Histogram]:
    """Yield one histogram for each marker and threshold, pooled over the images that share both.

    An arcsinh x axis and square-root bar heights keep a rare population visible.
    """
    pooled_signals = defaultdict(list)
    for record in records:
        for signal in record.report_data.get("signals", ()):
            values_and_weights = np.broadcast_arrays(signal["values"], signal["weights"])
            pooled_signals[signal["title"], signal["threshold"]].append(values_and_weights)
    for (title, threshold), signals in list(pooled_signals.items())[:MAX_DETAILED_IMAGES]:
        values, weights = np.hstack(signals)
        cofactor = abs(threshold or np.median(values)) / 2 or 1
        positions = np.arcsinh(values / cofactor)
        threshold_position = np.arcsinh((threshold or values[0]) / cofactor)
        low = min(np.quantile(positions, 0.001), threshold_position - 0.1)
        high = max(positions.max(), threshold_position + 0.1)
        counts, _ = np.histogram(
            positions.clip(low, high), _MARKER_BIN_COUNT, (low, high), weights=weights
        )
        yield {
            "title": f"{title}, in {len(signals):,} image{'s' if len(signals) > 1 else ''}. "
            "Each bar's height is the square root of its number of nuclei.",
            "counts": np.sqrt(counts).tolist(),
            "ticks": cofactor * np.sinh(np.linspace(low, high, _TICK_COUNT)),
            "threshold": threshold,
            "threshold_fraction": (threshold_position - low) / (high - low),
        }


def _describe_marker(rows: Sequence[dict[str, Any]], column: str) -> str:
    """Return a sentence on the fraction of positive nuclei in the summary column `column`."""
    channel = column.removeprefix("marker_").removesuffix("_positive")
    counts = [(row[column], row["count"]) for row in rows if row.get(column) is not None]
    fractions = [positive / total for positive, total in counts if total]
    if not fractions:
        return f"No nucleus was classified as positive or negative in channel {channel}."
    positive_count, total_count = np.sum(counts, axis=0)
    range_sentence = f" Single images range from {min(fractions):.1%} to {max(fractions):.1%}."
    return (
        f"{positive_count / total_count:.1%} of the nuclei are positive in channel {channel} "
        f"({positive_count:,} of {total_count:,}).{range_sentence if len(fractions) > 1 else ''}"
    )


def _iter_headline_sentences(
    records: Sequence[ImageRecord], conditions: Sequence[str]
) -> Iterator[str]:
    """Yield the results by marker and by condition, the filters' effects, and any time curves."""
    rows = [
        {
            column: value
            for column, value in (record.summary or {}).items()
            if column not in record.sample_columns
        }
        for record in records
    ]
    columns = dict.fromkeys(column for row in rows for column in row)
    marker_columns = [
        column
        for column in columns
        if column.startswith("marker_") and column.endswith("_positive")
    ]
    yield from (_describe_marker(rows, column) for column in marker_columns)
    yield from describe_marker_shifts(rows)
    yield from describe_spots(rows, conditions)
    is_time_series = len({row.get("time") for row in rows} - {None}) > 1
    if not is_time_series:
        yield from describe_by_condition(rows, conditions, marker_columns)
    excluded_counts = {
        column.removeprefix("left_out_"): sum(row.get(column) or 0 for row in rows)
        for column in columns
        if column.startswith("left_out_")
    }
    unfiltered_count = max(sum(row["count"] for row in rows) + sum(excluded_counts.values()), 1)
    for reason, count in excluded_counts.items():
        yield (
            f"Another {count:,} nuclei ({count / unfiltered_count:.1%} of those found) "
            f"were left out because {_EXCLUSION_REASONS[reason]}."
        )
    if is_time_series:
        yield render_time_curves(rows, conditions, marker_columns)


def _select_records(records: Sequence[ImageRecord], key: str, max_count: int) -> list[ImageRecord]:
    """Return up to `max_count` records whose report data has `key`, flagged images first."""
    candidates = [record for record in records if key in record.report_data]
    candidates.sort(key=lambda record: not (record.summary or {}).get("flags"))
    return candidates[:max_count]


def _select_detailed_records(
    records: Sequence[ImageRecord], conditions: Sequence[str]
) -> list[ImageRecord]:
    """Return the records to show in detail, with one of each condition, which its name gets."""
    conditions_by_name = dict(zip((record.name for record in records), conditions, strict=True))
    candidates = _select_records(records, "views", len(records))
    examples = {conditions_by_name[record.name]: record for record in reversed(candidates)}
    example_names = {record.name for record in examples.values()}
    candidates.sort(key=lambda record: record.name not in example_names)
    return [
        record.model_copy(update={"name": f"{record.name} ({condition})"}) if condition else record
        for record in candidates[:MAX_DETAILED_IMAGES]
        for condition in [conditions_by_name[record.name]]
    ]


def _list_run_settings(records: Sequence[ImageRecord]) -> list[tuple[dict[str, Any], int]]:
    """Return the command and the versions of each run, with the number of its images."""
    records_by_run = defaultdict(list)
    for record in records:
        precision = get_precision(record)
        key = json.dumps(
            [record.report_data["version"], precision, record.settings], sort_keys=True
        )
        records_by_run[key].append(record)
    return [
        (
            {
                "command": format_run_command(run_records),
                "version": run_records[0].report_data["version"],
                "model": run_records[0].settings.get("model"),
            },
            len(run_records),
        )
        for run_records in records_by_run.values()
    ]


@cache
def _get_environment() -> Environment:
    return Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)


def render_template(template_name: str, **values: Any) -> bytes:
    """Render a Jinja template of this package.

    Args:
        template_name: The template's file name.
        **values: The template's variables. All text in them is HTML-escaped.

    Returns:
        The page, encoded as UTF-8.
    """
    template = _get_environment().get_template(template_name)
    return template.render(**values).encode("utf-8", "replace")


def render_report(records: Sequence[ImageRecord], failures: Sequence[str]) -> bytes:
    """Render `report.html`.

    Args:
        records: The records of the finished images.
        failures: One error message for each input that failed.

    Returns:
        The page, encoded as UTF-8.
    """
    rows = [record.summary or {} for record in records]
    conditions = find_conditions([record.sample_columns for record in records])
    records_by_confidence = sorted(
        (record for record in records if record.report_data["confidence"] is not None),
        key=lambda record: record.report_data["confidence"],
    )
    mosaic_records = [record for record in records if record.origin.mosaic]
    nonempty_columns = dict.fromkeys(
        column for row in rows for column, value in row.items() if value not in (None, "")
    )
    flag_counts = Counter(
        flag for row in rows for flag in (row.get("flags") or "").split("; ") if flag
    )
    return render_template(
        "report.html",
        nucleus_count=sum(row["count"] for row in rows),
        image_count=len(rows),
        headline_sentences=list(_iter_headline_sentences(records, conditions)),
        failures=failures,
        flags=[
            (flag, count, FLAG_DESCRIPTIONS.get(flag, "see the image's notes"))
            for flag, count in flag_counts.most_common()
        ],
        notes=Counter(row["notes"] for row in rows if row.get("notes")).most_common(_MAX_NOTES),
        histograms=[
            *_iter_marker_histograms(records),
            *iter_spot_histograms(records),
            *_iter_diameter_histograms(records),
        ],
        thumbnail_records=_select_records(records, "thumbnail", _MAX_THUMBNAILS),
        rows=rows[:_MAX_SUMMARY_ROWS],
        columns=[name for name in nonempty_columns if name not in ("name", "folder", "notes")],
        least_confident_records=records_by_confidence[:5],
        detailed_records=_select_detailed_records(records, conditions),
        mosaic_sections=[
            build_mosaic_section(record)
            for record in _select_records(mosaic_records, "version", MAX_DETAILED_IMAGES)
        ],
        region_columns=list_region_columns(records, conditions)[:MAX_DETAILED_IMAGES],
        settings_counts=_list_run_settings(records),
    )
