"""Write outlines as QuPath GeoJSON detections, with their classes and measurements."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import batched, compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.io.contours import OUTLINES_PER_BATCH, Outline, get_single_rings, trace_outlines
from ranca_jax.io.write.output import ImageResults, Output, WriteContext
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.options import MEASUREMENT_OPTIONS

Properties = dict[str, Any]

_DECIMAL_COUNT = 4
# RGB class colours. QuPath rejects a classification object that has no colour.
_UNCLASSIFIED_COLOR = (255, 200, 0)
_NEGATIVE_COLOR = (112, 112, 225)
_POSITIVE_COLORS = (
    (230, 60, 60),
    (60, 200, 90),
    (255, 220, 60),
    (220, 90, 220),
    (60, 210, 220),
    (255, 150, 50),
    (240, 240, 240),
)


def _encode_geometries(outlines: Sequence[Outline]) -> Iterator[str]:
    """Yield each outline's `shapely.to_geojson`, formatting plain polygons many times faster."""
    import shapely

    vertices, offsets = get_single_rings(outlines)
    # Each distinct coordinate is formatted once.
    values, indices = np.unique(vertices, return_inverse=True)
    x_texts = np.array([f"[{value}.0," for value in values.tolist()], object)
    y_texts = np.array([f"{value}.0]," for value in values.tolist()], object)
    texts = np.column_stack([x_texts[indices[:, 0]], y_texts[indices[:, 1]]]).ravel().tolist()
    for outline, (start, stop) in zip(outlines, pairwise((2 * offsets).tolist()), strict=True):
        if start == stop:
            yield shapely.to_geojson(outline.geometry)
        else:
            yield f'{{"type":"Polygon","coordinates":[[{"".join(texts[start:stop])[:-1]}]]}}'


def write_geojson(
    path: Path, features: Iterable[tuple[Outline, Properties]], time_index: int | None = None
) -> None:
    """Stream a GeoJSON feature collection that QuPath can import.

    Args:
        path: The file to write.
        features: The outline, in pixels, and the GeoJSON properties of each feature.
        time_index: The zero-based time point, or None if the image has no time axis.
    """
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        separator = ""
        for batch in batched(features, OUTLINES_PER_BATCH, strict=False):
            geometries = _encode_geometries([outline for outline, _ in batch])
            for (outline, properties), geometry in zip(batch, geometries, strict=True):
                plane = f'{{"c": -1, "z": {outline.z}, "t": {time_index or 0}}}'
                file.write(
                    f'{separator}\n{{"type": "Feature", '
                    f'"geometry": {geometry[:-1]}, "plane": {plane}}}, '
                    f'"properties": {json.dumps({"name": outline.name} | properties)}}}'
                )
                separator = ","
        file.write("\n]}\n")


def _build_classification(channels: Sequence[str], calls: Sequence[float | None]) -> Properties:
    """Return a class such as `GFP+: RFP-`, which QuPath reads as a subclass of `GFP+`."""
    if not channels:
        return {"name": "Nucleus", "color": _UNCLASSIFIED_COLOR}
    names = (channel + "-+"[bool(call)] for channel, call in zip(channels, calls, strict=True))
    bit_mask = sum(bool(call) << index for index, call in enumerate(calls))
    color = _POSITIVE_COLORS[(bit_mask - 1) % len(_POSITIVE_COLORS)]
    return {"name": ": ".join(names), "color": color if bit_mask else _NEGATIVE_COLOR}


def _round_measurements(values: np.ndarray) -> np.ndarray:
    """Return Python's `round` of each value, which differs from NumPy's only at apparent ties."""
    rounded = values.round(_DECIMAL_COUNT)
    is_tie = np.abs(np.modf(values * 10**_DECIMAL_COUNT)[0]) == 0.5
    rounded[is_tie] = [round(value, _DECIMAL_COUNT) for value in values[is_tie].tolist()]
    return rounded


def _build_properties(table: Columns) -> dict[int, Properties]:
    """Return the properties of each nucleus by label id. Blank measurements are omitted."""
    columns = [np.ma.filled(column.astype(float), np.nan) for column in table.values()]
    values = _round_measurements(np.column_stack(columns))
    call_names = [name for name in table if name.endswith("_positive")]
    call_names = [name for name in call_names if not np.ma.is_masked(table[name])]
    channels = [name.removeprefix("marker_").removesuffix("_positive") for name in call_names]
    classify = cache(partial(_build_classification, channels))
    properties_by_id = {}
    for label_id, row, is_finite in zip(
        table["id"].tolist(), values.tolist(), np.isfinite(values).tolist(), strict=True
    ):
        measurements = dict(compress(zip(table, row, strict=True), is_finite))
        properties_by_id[label_id] = {
            "objectType": "detection",
            "classification": classify(tuple(measurements.get(name) for name in call_names)),
            "measurements": measurements,
        }
    return properties_by_id


def _iter_detections(results: ImageResults) -> Iterator[tuple[Outline, Properties]]:
    for table, runs in results.iter_tables_with_runs():
        properties_by_id = _build_properties(table)
        yield from ((outline, properties_by_id[outline.id]) for outline in trace_outlines(runs))


def _write_detections(path: Path, results: ImageResults, context: WriteContext) -> None:
    write_geojson(path, _iter_detections(results), context.time_index)


OUTPUTS = [
    Output(
        "_outlines.geojson",
        lambda request: "qupath" in request.options.outlines,
        _write_detections,
        MEASUREMENT_OPTIONS,
    )
]
