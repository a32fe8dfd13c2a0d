"""The measures that groups are compared in: their names, and their additive terms in one image."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from ranca_jax.measurement.counts import compute_marker_densities
from ranca_jax.measurement.regions import HEMISPHERE_NAMES

# "mean" is the mean of a column, over the nuclei or the images of a unit.
MeasureKind = Literal["count", "density", "relative_density", "percent", "mean"]
PER_IMAGE_SUFFIX = "_per_image"
_MARKER = r"marker_(?P<channel>.+)_"
# By pattern: the measure's kind, and the template of its description.
_BUILT_IN_MEASURES: dict[str, tuple[MeasureKind, str]] = {
    r"count": ("count", "number of nuclei"),
    r"count (?P<calls>.+)": ("count", "number of nuclei that are {calls}"),
    _MARKER + r"positive": ("count", "number of nuclei positive in channel {channel}"),
    r"density(_per_(?P<unit>\w+))?": ("density", "number of nuclei per {unit}"),
    _MARKER + r"density(_per_(?P<unit>\w+))?": (
        "density",
        "number of nuclei positive in channel {channel} per {unit}",
    ),
    r"relative_density": ("relative_density", "relative density of nuclei"),
    _MARKER + r"percent": ("percent", "percentage of nuclei positive in channel {channel}"),
    r"percent (?P<calls>.+)": ("percent", "percentage of nuclei that are {calls}"),
    _MARKER + r"ratio": ("mean", "mean nuclear to cytoplasmic ratio in channel {channel}"),
    r"spots_(?P<channel>.+)_count": (
        "mean",
        "mean number of foci per nucleus in channel {channel}",
    ),
    r"relative_density_marker_(?P<channel>.+)": (
        "relative_density",
        "relative density of nuclei positive in channel {channel}",
    ),
}
_UNIT_NAMES = {"mm2": "mm²", "mm3": "mm³", "px": "pixel"}


@cache
def _match_measure(measure: str) -> tuple[MeasureKind, str, dict[str, Any]]:
    """Return the kind, the description template and the template's fields for `measure`."""
    for pattern, (kind, template) in _BUILT_IN_MEASURES.items():
        if match := re.fullmatch(pattern, measure.removesuffix(PER_IMAGE_SUFFIX)):
            return kind, template, match.groupdict()
    return "mean", "mean {column}", {"column": measure}


def get_measure_kind(measure: str) -> MeasureKind:
    """Return how the measure named `measure` is pooled and tested."""
    return _match_measure(measure)[0]


def describe_measure(measure: str) -> str:
    """Return a lowercase noun phrase for the measure named `measure`."""
    kind, template, fields = _match_measure(measure)
    unit = fields.get("unit", "")
    suffix = " per image" if kind == "count" and measure.endswith(PER_IMAGE_SUFFIX) else ""
    return template.format_map(fields | {"unit": _UNIT_NAMES.get(unit, unit)}) + suffix


def get_relative_density_name(density_measure: str) -> str:
    """Return the name of the relative density that is derived from `density_measure`."""
    channel = _match_measure(density_measure)[2].get("channel")
    return f"relative_density_marker_{channel}" if channel else "relative_density"


def match_measures(name: str, measures: Collection[str]) -> list[str]:
    """Return the `measures` that `name` selects. It may omit `_per_image` or `_per_<unit>`."""
    pattern = re.escape(name.removesuffix(PER_IMAGE_SUFFIX)) + r"(_per_(image|px|mm[23]))?"
    return [measure for measure in measures if re.fullmatch(pattern, measure)]


def is_default_measure(measure: str) -> bool:
    """Return whether `measure` is compared when the user names no measure."""
    kind, _, fields = _match_measure(measure)
    return kind == "percent" or (kind != "mean" and not fields.keys() & {"channel", "calls"})


def _iter_ratios(
    values: Mapping[str, Any], size: float, mean_columns: Sequence[str]
) -> Iterator[tuple[str, float, float]]:
    """Yield the name, the numerator and the denominator of each measure in a row's `values`."""
    count = values["count"]
    marker_count = sum(name.startswith("marker_") and name.endswith("_positive") for name in values)
    for name, value in {**values, **compute_marker_densities(values)}.items():
        if not isinstance(value, int | float):
            continue
        kind = get_measure_kind(name)
        if kind == "density" and size:
            yield name, value * size, size
        elif kind == "count" and name.startswith("marker_"):
            yield name, value, 1
            yield name.removesuffix("positive") + "percent", 100 * value, count
        elif kind == "count" and name != "count":
            yield name, value, 1
            if marker_count > 1:
                yield name.replace("count", "percent", 1), 100 * value, count
        elif name in mean_columns:
            yield name, value, 1


def extract_additive_terms(
    row: Mapping[str, Any], image_size: float | None = None, mean_columns: Sequence[str] = ()
) -> Iterator[dict[str, Any]]:
    """Convert a row's counts, densities and percentages to terms that can be summed over images.

    Args:
        row: a row of the summary or of a region table.
        image_size: the area or volume, in the unit of the density. A region row has its own.
        mean_columns: other columns of `row`, which are averaged over images.

    Yields:
        A row for the total and one for each hemisphere, with `side`, `count`, `images`, `size`,
        and `numerator <measure>` and `denominator <measure>` for each measure except `count`.
    """
    for hemisphere in ("", *(name for name in HEMISPHERE_NAMES if f"count_{name}" in row)):
        suffix = f"_{hemisphere}" if hemisphere else ""
        values = {
            name.removesuffix(suffix): value for name, value in row.items() if name.endswith(suffix)
        }
        if not hemisphere and f"count_{HEMISPHERE_NAMES[0]}" in row:
            values = {name: row[name] for name in row if not name.endswith(HEMISPHERE_NAMES)}
        if values["count"] is None:
            continue
        size = image_size or next(
            (value for name, value in values.items() if name.startswith(("area_", "volume_"))), 0
        )
        terms = {"side": hemisphere, "count": values["count"], "images": 1, "size": size}
        for measure, numerator, denominator in _iter_ratios(values, size, mean_columns):
            terms |= {f"numerator {measure}": numerator, f"denominator {measure}": denominator}
        yield terms
