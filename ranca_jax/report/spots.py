"""The report's figures, histograms and sentences about foci."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.measurement.nuclei import Columns, get_centroids
from ranca_jax.measurement.spots import get_spots_prefix
from ranca_jax.report import overlays
from ranca_jax.report.sections import FigureData, SectionRenderer
from ranca_jax.results.records import ImageRecord

_FIGURE_PX = 400
_FIGURE_DIAMETERS = 3  # the width of a close-up
_MAX_BAR_COUNT = 60
_CIRCLE_RADIUS_DIAMETERS = 1.1  # of the focus


def count_nuclei_by_spots(result: SegmentationResult, sample: Columns) -> dict[str, list[float]]:
    """Return, by channel, the number of nuclei that have 0, 1, 2, ... foci."""
    weight = result.nuclei.count / max(len(sample["id"]), 1)
    return {
        spots.channel: (
            np.bincount(sample[f"{get_spots_prefix(spots.channel)}_count"]) * weight
        ).tolist()
        for spots in result.options.spots
    }


class SpotRenderer(SectionRenderer):
    def _render_around(self, index: int, row: int, description: str) -> FigureData:
        """Render channel `index` around the nucleus in `row` of the sample, with foci circled."""
        result = self.result
        shape = _FIGURE_DIAMETERS * self._nucleus_extent
        section = self._create_section(0, self._centroids[:, row], shape, _FIGURE_PX)
        z = section.box[0].start
        half_depth = int(self._nucleus_extent[0] / 2 + 1) if self._is_3d else 0
        planes = slice(max(z - half_depth, 0), min(z + half_depth + 1, result.header.shape[0]))
        box = (planes, *section.box[1:])
        source = self.sources[str(len(result.options.markers) + index)]
        min_range = 3 * result.spot_rules[index].threshold
        plane = overlays.render_grayscale(source[box].max(0), section.display_size, min_range)
        is_boundary = self._find_boundaries(section) > 0
        color_indices = (overlays.DEFAULT_COLOR_INDEX * is_boundary).astype(np.uint8)
        scale = section.display_size[0] / (box[2].stop - box[2].start)
        for spots in result.iter_spot_tables(index, box):
            positions = get_centroids(spots)
            is_shown = np.abs(positions[0] - z) <= half_depth + 0.5
            centres = section.project_points(positions)[::-1].T * section.display_size
            radii = _CIRCLE_RADIUS_DIAMETERS * scale * spots["diameter_px"]
            is_shown &= (np.abs(centres / section.display_size - 0.5) < 0.6).all(1)
            for (x, y), radius in zip(centres[is_shown], radii[is_shown], strict=True):
                color = (overlays.HIGHLIGHT_COLOR_INDEX,)
                cv2.circle(color_indices, (int(x), int(y)), round(radius), color)
        projection = f", projected over {planes.stop - planes.start} planes" if half_depth else ""
        caption = (
            f"Foci in channel {result.options.spots[index].channel} are circled in magenta, around "
            f"nucleus {self.sample['id'][row]}, which has {description}{projection}."
        )
        return self._build_figure(section, plane, color_indices) | {"caption": caption}

    def render_spots(self) -> Iterator[FigureData]:
        """Yield close-ups of each channel, around a typical nucleus and one with many foci."""
        for index, spots in enumerate(self.result.options.spots):
            counts = self.sample[f"{get_spots_prefix(spots.channel)}_count"]
            order = np.argsort(counts, kind="stable").tolist()
            rows = {order[-1]: "the most", order[len(order) // 2]: "the median"} if order else {}
            for row, rank in rows.items():
                yield self._render_around(index, row, f"{rank} ({counts[row]})")


def _pool_counts(records: Sequence[ImageRecord]) -> dict[str, np.ndarray]:
    """Return the sum over `records` of `count_nuclei_by_spots`."""
    histograms: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for record in records:
        for channel, counts in record.report_data.get("spots", {}).items():
            histograms[channel] += enumerate(counts)
    return {
        channel: np.bincount([index for index, _ in pairs], [count for _, count in pairs])
        for channel, pairs in histograms.items()
        if pairs
    }


def iter_spot_histograms(records: Sequence[ImageRecord]) -> Iterator[dict[str, Any]]:
    """Yield a histogram of the foci per nucleus in each channel, for the `histogram` macro."""
    for channel, counts in _pool_counts(records).items():
        # A multiple of 4 bars puts all 5 ticks at integers.
        step = len(counts) // _MAX_BAR_COUNT + 1
        bar_count = max(len(counts) // step + 1, 4)
        bar_count += -bar_count % 4
        yield {
            "title": f"The number of nuclei with each number of foci in channel {channel}.",
            "counts": np.bincount(np.arange(len(counts)) // step, counts, bar_count).tolist(),
            "ticks": np.linspace(0, bar_count * step, 5),
        }


def describe_spots(rows: Sequence[dict[str, Any]], conditions: Sequence[str]) -> Iterator[str]:
    """Yield a sentence for each channel of foci.

    Args:
        rows: the images' summary rows.
        conditions: each image's condition, or "".
    """
    columns = dict.fromkeys(name for row in rows for name in row if name.startswith("spots_"))
    for column in (name for name in columns if name.endswith("_total")):
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, int))
        for row, condition in zip(rows, conditions, strict=True):
            if row.get(column) is not None and row["count"]:
                totals[condition] += [row[column], row["count"]]
        spot_count, nucleus_count = sum(totals.values(), np.zeros(2, int))
        means = [f"{name} {spots / count:.2f}" for name, (spots, count) in totals.items() if name]
        yield (
            f"Channel {column.removeprefix('spots_').removesuffix('_total')} has {spot_count:,} "
            f"foci, or {spot_count / max(nucleus_count, 1):.2f} per nucleus"
            + (f": {', '.join(means)}." if len(means) > 1 else ".")
        )
