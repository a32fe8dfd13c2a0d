"""Render the report's figures of one image: sections with its nuclei outlined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, is_large
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.sources import Source
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, get_relative_box, make_box
from ranca_jax.measurement.markers import get_column_prefix
from ranca_jax.measurement.nuclei import Columns, get_centroids, select_rows
from ranca_jax.report import overlays
from ranca_jax.report.overlays import (
    DEFAULT_COLOR_INDEX,
    HIGHLIGHT_COLOR_INDEX,
    NEGATIVE_COLOR_INDEX,
    DisplaySize,
    RenderedPlane,
)
from ranca_jax.report.region_figures import FigureData

# The longer side of each type of figure, in screen pixels.
_THUMBNAIL_PX = 160
_CLOSE_UP_PX = 560
_LOW_CONFIDENCE_PX = 170
_DENSITY_MAP_PX = 260

_CLOSE_UP_SHAPE_DIAMETERS = (12, 26, 26)  # along (z, y, x)
_LOW_CONFIDENCE_WIDTH_DIAMETERS = 5
_LOW_CONFIDENCE_NUCLEUS_COUNT = 6
_MIN_OUTLINED_DIAMETER_PX = 6  # a nucleus that is displayed smaller is drawn as a dot
# A density section counts the nuclei within this fraction of the volume on each side of it.
_DENSITY_HALF_THICKNESS_FRACTION = 0.05
_MAX_DENSITY_BINS = 96  # along the longer side
_NUCLEI_PER_DENSITY_BIN = 8


class _Section(NamedTuple):
    """A `box` that is one voxel thick along `normal_axis`, and its size on the screen."""

    box: Box
    normal_axis: int
    display_size: DisplaySize

    @property
    def display_axes(self) -> list[int]:
        """The image axes that are displayed vertically and horizontally."""
        return [axis for axis in range(3) if axis != self.normal_axis]

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Map (3, n) voxel coordinates to (2, n) fractions of the display's height and width."""
        fractions = (points.T + 0.5 - get_box_origin(self.box)) / get_box_shape(self.box)
        return fractions.T[self.display_axes]


@dataclass(frozen=True, eq=False)
class SectionRenderer:
    """Renders the figures of one image.

    Attributes:
        result: The image's nuclei and measurements.
        sources: The nuclear channel under `NUCLEAR_SOURCE`, and each marker's under its index.
        sample: A random sample of the rows of the table of nuclei.
    """

    result: SegmentationResult
    sources: Mapping[str, Source]
    sample: Columns

    @cached_property
    def _centroids(self) -> np.ndarray:
        return get_centroids(self.sample)

    @cached_property
    def _relative_spacing(self) -> np.ndarray:
        """The (z, y, x) voxel size divided by that of x. If unknown, nuclei are assumed round."""
        voxel_um = self.result.header.voxel_um
        calibration = self.result.calibration
        spacing = np.array(voxel_um or (1.0, 1.0, 1.0))
        if not voxel_um and calibration and calibration.planes:
            spacing[calibration.depth_axis] = calibration.typical_diameter_px / calibration.planes
        return spacing / spacing[2]

    @cached_property
    def _nucleus_extent(self) -> np.ndarray:
        """The (z, y, x) extent of a typical nucleus, in voxels."""
        spacing = self._relative_spacing
        return (self.result.diameter_px or 16) * spacing[1:].min() / spacing

    @property
    def _crop_box(self) -> Box:
        return self.result.nuclei.layout.crop_box

    @property
    def _shape(self) -> tuple[int, ...]:
        return get_box_shape(self._crop_box)

    @property
    def _is_3d(self) -> bool:
        return self._shape[0] > 1

    def _create_section(
        self, normal_axis: int, centre: np.ndarray, shape: Any, long_side_px: int
    ) -> _Section:
        """Return a section of `shape` voxels around `centre`, shifted to fit in the crop box."""
        min_origin = get_box_origin(self._crop_box)
        shape = np.where(np.arange(3) == normal_axis, 1, np.clip(np.ceil(shape), 1, self._shape))
        max_origin = min_origin + self._shape - shape
        origin = (np.floor(centre + 0.5) - shape // 2).clip(min_origin, max_origin)
        physical_shape = np.delete(shape * self._relative_spacing, normal_axis)
        display_size = overlays.fit_display_size(physical_shape, long_side_px)
        return _Section(make_box(origin, shape), normal_axis, display_size)

    def _create_central_section(self, normal_axis: int, long_side_px: int) -> _Section:
        centre = get_box_origin(self._crop_box) + np.array(self._shape) // 2
        return self._create_section(normal_axis, centre, self._shape, long_side_px)

    def _build_figure(
        self, section: _Section, plane: RenderedPlane, color_indices: np.ndarray | None
    ) -> FigureData:
        """Encode `plane` and its outline layer, with a scale bar and the section's coordinates."""
        voxel_um = self.result.header.voxel_um
        horizontal_axis = section.display_axes[1]
        width = get_box_shape(section.box)[horizontal_axis]
        physical_width = width * (voxel_um[horizontal_axis] if voxel_um else 1)
        axis_ranges = (
            f"{'zyx'[axis]} {axis_slice.start}"
            + ("" if axis == section.normal_axis else f" to {axis_slice.stop}")
            for axis, axis_slice in enumerate(section.box)
            if axis or not self.result.header.is_2d
        )
        return {
            "url": overlays.encode_jpeg_url(plane.pixels),
            "lines": None if color_indices is None else overlays.encode_layer_url(color_indices),
            "ends": [float(f"{value:.3g}") for value in plane.value_range],
            "is_density": plane.pixels.ndim == 3,
            "bar": overlays.create_scale_bar(physical_width, bool(voxel_um)),
            "caption": ", ".join(axis_ranges),
        }

    def _find_boundaries(self, section: _Section) -> np.ndarray:
        labels = self.result.nuclei.rasterize(get_relative_box(section.box, self._crop_box))
        return overlays.find_boundaries(labels.squeeze(section.normal_axis), section.display_size)

    def _render_channel(
        self, section: _Section, source_name: str = NUCLEAR_SOURCE, min_range: float = 0
    ) -> RenderedPlane:
        plane = self.sources[source_name][section.box].squeeze(section.normal_axis)
        return overlays.render_grayscale(plane, section.display_size, min_range)

    def _project_centroids(self, section: _Section, max_distance: float) -> np.ndarray:
        """Project the sampled centroids that are within `max_distance` voxels of `section`."""
        axis = section.normal_axis
        distances = np.abs(self._centroids[axis] - section.box[axis].start)
        return section.project_points(self._centroids[:, distances <= max_distance])

    def _render_density(self, section: _Section, max_distance: float) -> RenderedPlane:
        points = self._project_centroids(section, max_distance)
        bin_count = np.sqrt(points.shape[1] / _NUCLEI_PER_DENSITY_BIN).clip(3, _MAX_DENSITY_BINS)
        bins = overlays.fit_display_size(section.display_size, round(bin_count))
        counts = np.histogram2d(points[0], points[1], bins, [(0, 1)] * 2)[0]
        sample_weight = self.result.nuclei.count / max(self._centroids.shape[1], 1)
        return overlays.render_heat_map(counts * sample_weight, section.display_size)

    def _render_overview(self, section: _Section) -> RenderedPlane:
        """Render the nuclear channel or, if that would read too much data, the density."""
        if is_large(self._shape):
            max_distance = _DENSITY_HALF_THICKNESS_FRACTION * self._shape[section.normal_axis]
            return self._render_density(section, max_distance)
        return self._render_channel(section)

    def render_density_map(self) -> FigureData:
        """Return a heat map of the number of nuclei, summed along z."""
        section = self._create_central_section(0, _DENSITY_MAP_PX)
        figure = self._build_figure(section, self._render_density(section, np.inf), None)
        scope = ", through all planes" if self._is_3d else ""
        return figure | {"caption": f"The number of nuclei in each square{scope}."}

    def render_thumbnail(self) -> FigureData:
        """Return the central plane, with an outline or a dot for each nucleus."""
        section = self._create_central_section(0, _THUMBNAIL_PX)
        if is_large(self._shape):
            return self._build_figure(section, self._render_overview(section), None)
        extent = self._nucleus_extent
        if extent[2] * section.display_size[0] >= _MIN_OUTLINED_DIAMETER_PX * self._shape[2]:
            mask = self._find_boundaries(section) > 0
        else:
            mask = np.zeros(section.display_size[::-1], bool)
            points = self._project_centroids(section, extent[0] / 2)
            mask[tuple((points.T.clip(0, 0.9999) * mask.shape).T.astype(np.intp))] = True
        plane = self._render_channel(section)
        return self._build_figure(section, plane, DEFAULT_COLOR_INDEX * mask)

    @cached_property
    def _close_up_sections(self) -> list[_Section]:
        """The xy sections around two sampled nuclei; in 3D, also xz and yz around the first."""
        shape = np.multiply(_CLOSE_UP_SHAPE_DIAMETERS, self._nucleus_extent)
        if not self._is_3d and (1.5 * shape >= self._shape)[1:].all():
            return [self._create_central_section(0, _CLOSE_UP_PX)]
        centroids = self._centroids.T[:2]
        centres = centroids if centroids.size else [get_box_origin(self._crop_box)]
        views = [(0, centre) for centre in centres]
        views += [(1, centres[0]), (2, centres[0])] if self._is_3d else []
        return [self._create_section(axis, centre, shape, _CLOSE_UP_PX) for axis, centre in views]

    def render_close_ups(self) -> Iterator[FigureData]:
        """Yield magnified sections. In 3D, a nucleus has the same color in all of them."""
        for section in self._close_up_sections:
            boundary_ids = self._find_boundaries(section)
            color_indices = (
                overlays.assign_color_indices(boundary_ids)
                if self._is_3d
                else DEFAULT_COLOR_INDEX * (boundary_ids > 0)
            )
            figure = self._build_figure(section, self._render_channel(section), color_indices)
            view_name = "".join("zyx"[axis] for axis in reversed(section.display_axes))
            prefix = f"{view_name}: " if self._is_3d else ""
            yield figure | {"caption": prefix + figure["caption"]}

    def render_least_confident(self) -> Iterator[FigureData]:
        """Yield a figure of each of the least confident nuclei that do not touch the border."""
        if "confidence" not in self.sample:
            return
        interior = select_rows(self.sample, ~self.sample["touches_border"])
        indices = np.argsort(interior["confidence"])[:_LOW_CONFIDENCE_NUCLEUS_COUNT]
        rows = select_rows(interior, indices)
        shape = _LOW_CONFIDENCE_WIDTH_DIAMETERS * self._nucleus_extent
        for centre, label_id, confidence in zip(
            get_centroids(rows).T, rows["id"].tolist(), rows["confidence"], strict=True
        ):
            section = self._create_section(0, centre, shape, _LOW_CONFIDENCE_PX)
            boundary_ids = self._find_boundaries(section)
            color_indices = DEFAULT_COLOR_INDEX * (boundary_ids > 0)
            color_indices[boundary_ids == label_id] = HIGHLIGHT_COLOR_INDEX
            figure = self._build_figure(section, self._render_channel(section), color_indices)
            yield figure | {"caption": f"nucleus {label_id}, confidence {confidence:.2f}"}

    def render_marker_calls(self) -> Iterator[FigureData]:
        """Yield a close-up of each marker's channel, with outlines colored by the call."""
        if not self.result.marker_rules:
            return
        section = self._close_up_sections[0]
        boundary_ids = self._find_boundaries(section)
        rows = self.result.load_rows_near(section.box)
        for marker_index, (marker, rule) in enumerate(
            zip(self.result.options.markers, self.result.marker_rules, strict=True)
        ):
            is_positive = np.ma.filled(rows[f"{get_column_prefix(marker.channel)}_positive"], False)
            has_calls = rule.threshold is not None
            other_color_index = NEGATIVE_COLOR_INDEX if has_calls else DEFAULT_COLOR_INDEX
            color_indices = other_color_index * (boundary_ids > 0)
            color_indices[np.isin(boundary_ids, rows["id"][is_positive])] = HIGHLIGHT_COLOR_INDEX
            # A display range of at least 3 thresholds keeps noise dark when nothing is positive.
            plane = self._render_channel(section, str(marker_index), 3 * (rule.threshold or 0))
            legend = (
                "positive nuclei are magenta, and negative nuclei are blue"
                if has_calls
                else "no threshold was found, so the nuclei are not classified"
            )
            figure = self._build_figure(section, plane, color_indices)
            yield figure | {"caption": f"Channel {marker.channel}: {legend}."}
