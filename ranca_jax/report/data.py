"""The report data of one image, as JSON values, computed while its voxels are available.

The keys of the dictionaries are stored in the image's record, so they must not change.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.sources import Source
from ranca_jax.errors import RancaError
from ranca_jax.geometry import ceil_div
from ranca_jax.measurement.nuclei import Columns, get_diameters
from ranca_jax.report.region_figures import (
    FigureData,
    draw_regions,
    get_region_figures,
    render_backgrounds,
)
from ranca_jax.report.sections import SectionRenderer
from ranca_jax.report.spots import SpotRenderer, count_nuclei_by_spots

DIAMETER_BINS_PER_OCTAVE = 12
_MAX_REGION_ROWS = 25
_MAX_SIGNAL_QUANTILES = 2000
_MAX_DEPTH_BINS = 48
# The figures that depend on the nuclei alone, and on no marker or region option.
_REUSABLE_FIGURE_KEYS = ("thumbnail", "views", "doubtful")

_get_version = cache(version)


def _iter_signal_quantiles(result: SegmentationResult, sample: Columns) -> Iterator[dict[str, Any]]:
    """Yield each marker's weighted signal quantiles, which the page pools by title."""
    for marker, rule in zip(result.options.markers, result.marker_rules, strict=True):
        signal = rule.compute_signal(sample, marker)
        if len(signal := np.sort(signal[np.isfinite(signal)])):
            step = ceil_div(len(signal), _MAX_SIGNAL_QUANTILES)
            yield {
                "title": f"Channel {marker.channel} in the {marker.where}, over background"
                + (" and leak" if rule.bleed_through else ""),
                "threshold": rule.threshold,
                "values": [float(f"{value:.3g}") for value in signal[step // 2 :: step].tolist()],
                "weights": step * result.nuclei.count / len(sample["id"]),
            }


def _build_depth_histogram(result: SegmentationResult, sample: Columns) -> dict[str, Any] | None:
    """Return the histogram of nuclei per plane along z, or None for a single plane."""
    z_slice = result.nuclei.layout.crop_box[0]
    if (plane_count := z_slice.stop - z_slice.start) < 2:
        return None
    step = ceil_div(plane_count, _MAX_DEPTH_BINS)
    bin_edges = np.r_[z_slice.start : z_slice.stop : step, z_slice.stop] - 0.5
    counts = np.histogram(sample["z_px"], bin_edges)[0] / np.diff(bin_edges)
    counts *= result.nuclei.count / max(len(sample["id"]), 1)
    return {
        "title": "The number of nuclei in each plane, plotted against z (depth). "
        f"The tallest bar is {counts.max():,.0f}.",
        "counts": counts.round(1).tolist(),
        "ticks": np.linspace(z_slice.start, z_slice.stop, 5).round().tolist(),
    }


def _select_top_regions(result: SegmentationResult) -> list[dict[str, Any]]:
    """Return the rows of the regions with the highest counts."""
    rows = [row for row in result.get_region_rows() if row["count"] is not None]
    return sorted(rows, key=lambda row: -row["count"])[:_MAX_REGION_ROWS]


def _render_regions(
    result: SegmentationResult, sources: Mapping[str, Source], previous_figures: list[FigureData]
) -> Iterator[FigureData]:
    """Yield the figures of the regions. The image is read only if `previous_figures` is empty."""
    if result.regions:
        box = result.nuclei.layout.crop_box
        backgrounds = previous_figures or render_backgrounds(
            sources[NUCLEAR_SOURCE], box, result.header.voxel_um
        )
        yield from draw_regions(backgrounds, result.regions, box)


def build_report_data(
    result: SegmentationResult,
    get_sources: Callable[[], Mapping[str, Source]],
    include_details: bool,
    cache_key: str,
    previous_data: Mapping[str, Any],
) -> dict[str, Any]:
    """Compute the histograms and figures that `report.html` shows for one image.

    Args:
        result: The image's nuclei and measurements.
        get_sources: Returns the image's channels by name. It is called only to render figures.
        include_details: Whether to add close-ups, maps and tables to the thumbnail. Only a few
            images of a batch get them.
        cache_key: A key that changes whenever the nuclei change.
        previous_data: The previous return value for this image, or an empty mapping. Its figures
            of the nuclei are reused if it has the same `cache_key`.

    Returns:
        A JSON-serializable dictionary to store in the image's record.
    """
    sample = result.sample_rows()
    diameters, unit = get_diameters(sample)
    log_diameters = np.floor(np.log2(diameters) * DIAMETER_BINS_PER_OCTAVE).astype(int)
    bins, counts = np.unique_counts(log_diameters)
    sample_weight = result.nuclei.count / max(len(diameters), 1)
    confidences = sample.get("confidence", diameters[:0])
    data: dict[str, Any] = {
        "version": _get_version("ranca-jax"),
        "key": cache_key,
        "sizes": {"unit": unit, "bins": bins.tolist(), "counts": (counts * sample_weight).tolist()},
        "confidence": float(np.mean(confidences)) if len(confidences) else None,
        "signals": list(_iter_signal_quantiles(result, sample)),
        "spots": count_nuclei_by_spots(result, sample),
    }
    previous_figures = []
    if previous_data.get("key") == cache_key:
        previous_figures = get_region_figures(previous_data)
        data |= {key: previous_data[key] for key in _REUSABLE_FIGURE_KEYS if key in previous_data}
    if include_details:
        data["regions"] = _select_top_regions(result)
        data["depth"] = _build_depth_histogram(result, sample)
    elif "thumbnail" in data:
        return data
    # Stored nuclei can be measured again after their input file is deleted.
    with suppress(RancaError):
        renderer = SectionRenderer(result, get_sources(), sample)
        data["thumbnail"] = data.get("thumbnail") or renderer.render_thumbnail()
        if include_details:
            if "views" not in data:
                data |= {
                    "views": list(renderer.render_close_ups()),
                    "doubtful": list(renderer.render_least_confident()),
                }
            data |= {
                "maps": [
                    *_render_regions(result, renderer.sources, previous_figures),
                    renderer.render_density_map(),
                ],
                "calls": [
                    *renderer.render_marker_calls(),
                    *SpotRenderer(result, renderer.sources, sample).render_spots(),
                ],
            }
    return data
