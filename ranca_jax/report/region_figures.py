"""Figures of an image's regions over the image itself, which show whether an atlas fits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import cv2
import numpy as np

from ranca_jax.blockwise.sources import Source
from ranca_jax.geometry import Box, get_box_shape
from ranca_jax.measurement.nuclei import Spacing
from ranca_jax.measurement.regions import OUTSIDE_REGION_ID, RegionMap
from ranca_jax.report import overlays
from ranca_jax.report.overlays import DisplaySize
from ranca_jax.report.overview import get_central_span, read_central_sections
from ranca_jax.results.records import ImageRecord

# The argument of the `view` macro in macros.html. Its keys are stored in the image's record.
FigureData = dict[str, Any]
_RegionKey = tuple[int, str | None]  # a region id and a hemisphere

_VIEW_NAMES = ("xy", "xz", "yz")  # by normal axis
_LONG_SIDE_2D_PX = 560
_LONG_SIDE_3D_PX = 380
# With more regions in a section, the small ones are merged, or their lines would hide the image.
_MAX_UNMERGED_REGION_COUNT = 30
_MIN_MERGED_AREA_FRACTION = 0.04
_MAX_REGION_TAGS = 8
_MIN_TAGGED_REGION_RADIUS_PX = 8


def render_backgrounds(source: Source, box: Box, voxel_um: Spacing | None) -> list[FigureData]:
    """Return a figure of the central section along each axis, or one figure for a single plane.

    Args:
        source: The nuclear channel.
        box: The (z, y, x) box that was segmented, in voxels.
        voxel_um: The (z, y, x) voxel size in micrometres, or None if it is unknown.
    """
    extent = np.multiply(get_box_shape(box), voxel_um or 1)
    is_3d = get_box_shape(box)[0] > 1
    long_side_px = _LONG_SIDE_3D_PX if is_3d else _LONG_SIDE_2D_PX
    extents = [np.delete(extent, axis) for axis in range(3 if is_3d else 1)]
    sizes = [overlays.fit_display_size(section_extent, long_side_px) for section_extent in extents]
    figures = []
    for axis, section in enumerate(read_central_sections(source, box, sizes)):
        position = f"{_VIEW_NAMES[axis]} at {'zyx'[axis]} {get_central_span(box[axis]).start}"
        figures.append(
            {
                "url": overlays.encode_jpeg_url(
                    overlays.render_grayscale(section, sizes[axis]).pixels
                ),
                "bar": overlays.create_scale_bar(extents[axis][1], bool(voxel_um)),
                "caption": f"Regions in {position}" if is_3d else "Regions",
                "normal_axis": axis,
                "size": list(sizes[axis]),
            }
        )
    return figures


def get_region_figures(report_data: Mapping[str, Any]) -> list[FigureData]:
    """Return the figures of `draw_regions` among an image's stored `report_data`."""
    return [figure for figure in report_data.get("maps", ()) if "normal_axis" in figure]


def list_region_columns(
    records: Sequence[ImageRecord], conditions: Sequence[str]
) -> list[tuple[str, list[FigureData]]]:
    """Return the caption and the figures of each image with regions, grouped by `conditions`."""
    return [
        (f"{record.name} ({condition})" if condition else record.name, figures)
        for record, condition in sorted(zip(records, conditions, strict=True), key=itemgetter(1))
        if (figures := get_region_figures(record.report_data))
    ]


def _sample_partition_ids(
    region_map: RegionMap, box: Box, normal_axis: int, size: DisplaySize
) -> np.ndarray:
    """Return the partition id at the centre of each screen pixel of a central section of `box`."""
    spans = list(box)
    spans[normal_axis] = get_central_span(box[normal_axis])
    coordinates = (
        span.start - 0.5 + (np.arange(count) + 0.5) * (span.stop - span.start) / count
        for span, count in zip(spans, np.insert(size[::-1], normal_axis, 1), strict=True)
    )
    points = np.array(np.meshgrid(*coordinates, indexing="ij")).reshape(3, -1)
    return region_map.get_partition_ids(points).reshape(size[::-1])


def _merge_small_regions(
    region_map: RegionMap, partition_ids: np.ndarray
) -> tuple[np.ndarray, list[_RegionKey]]:
    """Return an image of indices into a list of the regions to draw. Index 0 is the outside."""
    unique_ids, inverse, areas = np.unique(partition_ids, return_inverse=True, return_counts=True)
    partitions = list(map(region_map.get_partition, unique_ids.tolist()))
    region_areas = Counter[int]()
    for partition, area in zip(partitions, areas.tolist(), strict=True):
        region_areas.update(dict.fromkeys(partition.region_ids, area))
    inside_area = partition_ids.size - region_areas[OUTSIDE_REGION_ID]
    is_merged = len(partitions) > _MAX_UNMERGED_REGION_COUNT
    min_area = _MIN_MERGED_AREA_FRACTION * inside_area * is_merged
    indices_by_key: dict[_RegionKey, int] = {(OUTSIDE_REGION_ID, None): 0}
    indices = []
    for lineage, hemisphere in partitions:
        region_id = next((item for item in lineage if region_areas[item] >= min_area), lineage[-1])
        key = (region_id, None if region_id == OUTSIDE_REGION_ID else hemisphere)
        indices.append(indices_by_key.setdefault(key, len(indices_by_key)))
    return np.array(indices)[inverse], list(indices_by_key)


def _iter_region_tags(
    region_map: RegionMap, indices: np.ndarray, keys: Sequence[_RegionKey]
) -> Iterator[dict[str, Any]]:
    """Yield the names of the largest regions, each at the point farthest from its boundary.

    `top` and `left` are percentages of the figure's height and width.
    """
    areas = np.bincount(indices.ravel())[1:]
    for index in (np.argsort(-areas)[:_MAX_REGION_TAGS] + 1).tolist():
        region_id, hemisphere = keys[index]
        mask = np.pad(indices == index, 1).view(np.uint8)
        distances = cv2.distanceTransform(mask, cv2.DIST_L2, 3)
        if distances.max() >= _MIN_TAGGED_REGION_RADIUS_PX:
            regions = region_map.regions
            name = regions[region_id].name if region_id in regions else str(region_id)
            maxima = np.argwhere(distances == distances.max())
            top, left = 100 * maxima[len(maxima) // 2] / distances.shape
            text = f"{hemisphere or ''} {name}".strip()
            yield {"text": text, "top": round(top), "left": round(left)}


def draw_regions(
    backgrounds: Sequence[FigureData], region_map: RegionMap, box: Box
) -> Iterator[FigureData]:
    """Yield each figure with the regions' outlines and names, in place of any that it had.

    Args:
        backgrounds: The figures from `render_backgrounds`, or from this function.
        region_map: The image's regions.
        box: As for `render_backgrounds`.
    """
    for figure in backgrounds:
        size = figure["size"]
        partition_ids = _sample_partition_ids(region_map, box, figure["normal_axis"], size)
        indices, keys = _merge_small_regions(region_map, partition_ids)
        is_boundary = overlays.find_boundaries(indices + 1, size) > 0
        is_surface = overlays.find_boundaries((indices > 0) + 1, size) > 0
        color_indices = overlays.FAINT_COLOR_INDEX * is_boundary
        color_indices[is_surface] = overlays.HIGHLIGHT_COLOR_INDEX
        yield figure | {
            "lines": overlays.encode_layer_url(color_indices),
            "tags": list(_iter_region_tags(region_map, indices, keys)),
        }
