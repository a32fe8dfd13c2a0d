"""The report's figures of a mosaic: its tile grid, its seams, and the density across them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ranca_jax.blockwise.labels import iter_table_chunks
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.geometry import get_box_origin
from ranca_jax.io.tiles.grid import TileGrid
from ranca_jax.io.tiles.layout import MAX_RESIDUAL_VOXELS, MosaicLayout, Seam
from ranca_jax.measurement.nuclei import get_centroids
from ranca_jax.results.records import ImageRecord

_BIN_COUNT = 11  # odd, so that the seam is in the middle of a bin
_GRID_SIZE_PX = 380
_MAX_LABELLED_TILE_COUNT = 100
_MAX_SEAM_ROWS = 200


def _get_band_bounds(
    grid: TileGrid, seams: Sequence[Seam], width_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop of the box of `width_px` voxels that is centred on each seam."""
    starts, stops = grid.get_overlap_bounds(*np.array([seam.neighbours[:2] for seam in seams]).T)
    for index, seam in enumerate(seams):
        start = grid.get_seam_coordinate(seam.neighbours) - width_px // 2
        starts[index, seam.neighbours.axis] = start
        stops[index, seam.neighbours.axis] = start + width_px
    return starts, stops


def count_across_seams(result: SegmentationResult, layout: MosaicLayout | None) -> dict[str, Any]:
    """Return the report data "seams": the number of nuclei by distance from each seam.

    Args:
        result: The image's nuclei.
        layout: Its tiles. Without any, or without seams, the result is empty.
    """
    if not (layout and layout.seams):
        return {}
    grid = layout.create_grid()
    axes = [seam.neighbours.axis for seam in layout.seams]
    max_bin_px = grid.shapes[:, axes].min() // _BIN_COUNT
    bin_px = max(int(min(round(result.diameter_px or 1), max_bin_px)), 1)
    starts, stops = _get_band_bounds(grid, layout.seams, _BIN_COUNT * bin_px)
    # A crop that cuts a band would empty some of its bins.
    crop_start = get_box_origin(result.nuclei.layout.crop_box)
    is_in_crop = (starts >= crop_start) & (stops <= crop_start + result.nuclei.shape)
    is_whole = is_in_crop[range(len(axes)), axes]
    counts = np.zeros((len(axes), _BIN_COUNT), int)
    for chunk in iter_table_chunks(result.nuclei):
        if not len(voxels := np.floor(get_centroids(chunk).T + 0.5).astype(int)):
            continue
        is_near = ((starts <= voxels.max(0)) & (stops > voxels.min(0))).all(1)
        for index in np.flatnonzero(is_near & is_whole):
            inside = voxels[((voxels >= starts[index]) & (voxels < stops[index])).all(1)]
            distances = (inside - starts[index])[:, axes[index]]
            counts[index] += np.bincount(distances // bin_px, minlength=_BIN_COUNT)
    return {"seams": {"bin_px": bin_px, "counts": counts.tolist()}}


def _format_density_ratio(counts: np.ndarray) -> str:
    """Return the count in the middle bin, as a percentage of the other bins' mean."""
    beside = np.delete(counts, _BIN_COUNT // 2).mean()
    return f"{counts[_BIN_COUNT // 2] / beside:.0%}" if beside else ""


def _describe_fit(seam: Seam) -> str:
    if seam.is_misfit:
        return "does not fit"
    return "nothing to compare" if seam.residual is None else "fits"


def _iter_seam_rows(layout: MosaicLayout, counts: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield a table row for each seam, the worst first."""
    order = sorted(
        range(len(layout.seams)),
        key=lambda index: (not layout.seams[index].is_misfit, -(layout.seams[index].residual or 0)),
    )
    for index in order[:_MAX_SEAM_ROWS]:
        seam = layout.seams[index]
        first, second = (layout.tiles[tile_index] for tile_index in seam.neighbours[:2])
        yield {
            "tile": f"{seam.neighbours.first}: {first.name}",
            "neighbour": f"{seam.neighbours.second}: {second.name}",
            "fit": _describe_fit(seam),
            "residual in voxels": seam.residual,
            "correlation": seam.correlation,
            "brightness ratio": round(first.gain / second.gain, 2),
            "nuclei on the seam": int(counts[index, _BIN_COUNT // 2]),
            "density on the seam": _format_density_ratio(counts[index]),
        }


def _draw_grid(layout: MosaicLayout) -> dict[str, Any]:
    """Return the tiles' rectangles and the seams' lines as seen along z, in screen pixels."""
    grid = layout.create_grid()
    scale = _GRID_SIZE_PX / max(grid.shape[1:])

    def to_screen(zyx: Any) -> list[float]:
        return list((np.multiply(zyx, scale)[:0:-1]).round(1).tolist())

    is_labelled = len(grid) <= _MAX_LABELLED_TILE_COUNT
    lines = []
    if layout.seams:
        for seam, start, stop in zip(
            layout.seams, *_get_band_bounds(grid, layout.seams, 0), strict=True
        ):
            inset = (stop - start) * 0.2
            lines.append(
                {
                    "start": to_screen(start + inset),
                    "stop": to_screen(stop - inset),
                    "centre": to_screen((start + stop) / 2),
                    "color": "#b91c1c"
                    if seam.is_misfit
                    else "#8c959f"
                    if seam.residual is None
                    else "#15803d",
                    "label": f"{seam.residual:g}"
                    if is_labelled and seam.residual is not None
                    else "",
                }
            )
    return {
        "size": to_screen(grid.shape),
        "rectangles": [
            {
                "origin": to_screen(tile.origin),
                "size": to_screen(tile.shape),
                "name": tile.name,
                "label": index if is_labelled else "",
            }
            for index, tile in enumerate(layout.tiles)
        ],
        "lines": lines,
    }


def _describe_mosaic(layout: MosaicLayout) -> str:
    correction = np.abs([tile.correction for tile in layout.tiles]).max()
    treatment = (
        "A stitcher had refined them, so they were kept."
        if layout.keeps_positions
        else f"The overlaps corrected them by up to {correction} voxels."
    )
    residuals = [seam.residual for seam in layout.seams if seam.residual is not None]
    misfit_count = sum(seam.is_misfit for seam in layout.seams)
    return (
        f"The positions of the {len(layout.tiles):,} tiles come from {layout.description}. "
        f"{treatment} Seams that do not fit: {misfit_count:,} of {len(layout.seams):,}."
        + (f" The largest residual is {max(residuals):g} voxels." if residuals else "")
    )


def build_mosaic_section(record: ImageRecord) -> dict[str, Any]:
    """Return the argument of the macro `mosaic_section` in tiles.html, for a mosaic's `record`."""
    layout = record.origin.mosaic
    assert layout
    data = record.report_data.get("seams", {})
    counts = np.reshape(data.get("counts", []), (-1, _BIN_COUNT))
    if len(counts) != len(layout.seams):  # the tiles were registered again, and not yet counted
        counts = np.zeros((len(layout.seams), _BIN_COUNT))
    total = counts.sum(0)
    half_width_px = data.get("bin_px", 0) * _BIN_COUNT / 2
    histogram = {
        "title": "The number of nuclei by distance from the seams, in pixels. Nuclei that were "
        "doubled or lost would make the middle bar stand out: it is "
        f"{_format_density_ratio(total)} of the others' mean.",
        "counts": total.tolist(),
        "ticks": [-half_width_px, 0, half_width_px],
    }
    return {
        "name": record.name,
        "description": _describe_mosaic(layout),
        "grid": _draw_grid(layout),
        "max_residual": MAX_RESIDUAL_VOXELS,
        "histogram": histogram if total.any() else None,
        "rows": list(_iter_seam_rows(layout, counts)),
    }
