"""A labelled image in memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ranca_jax.calibration.estimate import calibrate_array, select_working_grid
from ranca_jax.geometry import Box, ceil_div
from ranca_jax.inference.intensity import (
    IntensityStatistics,
    compute_quantile,
    measure_intensity_statistics,
)
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import Grid, resize_plane
from ranca_jax.measurement.boxes import are_points_in_box
from ranca_jax.measurement.metrics import (
    CentreAnnotations,
    compute_label_centroids,
    renumber_labels,
)
from ranca_jax.measurement.regions import Points
from ranca_jax.model import STREAMS, Model
from ranca_jax.pipeline import WindowSegmentation, segment_array

_DEFAULT_DIAMETER_PX = 20.0


@dataclass(frozen=True, eq=False)
class Sample:
    """An image with its ground truth.

    Attributes:
        name: The image's name, for messages and reports.
        image: The intensities, as (z, y, x).
        labels: Instance labels of the same shape. 0 is background, and negative is ignored.
        source_index: The index of the image's source in `TrainConfig.data`.
        half: The cross-training half that the image belongs to.
        source_calibration: For a crop, the calibration of the image that it was cropped from.
        centres: Point annotations, as (3, point). If set, they are the ground truth, and `labels`
            are derived from them.
        annotated_box: If set, centres were annotated only inside this box.
    """

    name: str
    image: np.ndarray
    labels: np.ndarray
    source_index: int = 0
    half: str = STREAMS[0]
    source_calibration: Calibration | None = None
    centres: Points | None = None
    annotated_box: Box | None = None

    def transpose_depth_first(self) -> Sample:
        """Return the sample with its depth axis first, which is the networks' axis order."""
        if not (self.source_calibration and self.source_calibration.depth_axis):
            return self
        axes = list(self.source_calibration.axes)
        return replace(
            self,
            image=np.ascontiguousarray(self.image.transpose(axes)),
            labels=np.ascontiguousarray(self.labels.transpose(axes)),
            source_calibration=replace(self.source_calibration, depth_axis=0),
            centres=None if self.centres is None else self.centres[axes],
            annotated_box=self.annotated_box and tuple(self.annotated_box[axis] for axis in axes),
        )

    def get_calibration(self, model: Model) -> Calibration:
        """Calibrate the image for `model`. A crop is too small for that, and uses its source's."""
        calibration = self.source_calibration
        sizing = model.config.sizing
        if calibration is None:
            return calibrate_array(model, self.image)
        if not (sizing and sizing.diameter_px):
            return calibration if sizing else replace(calibration, grid=Grid())
        depth_planes = calibration.planes and (sizing.planes or calibration.planes)
        grid = select_working_grid(sizing, sizing.diameter_px, depth_planes)
        return replace(calibration, diameter_px=sizing.diameter_px, planes=depth_planes, grid=grid)

    def segment(self, model: Model, calibration: Calibration | None = None) -> WindowSegmentation:
        return segment_array(model, self.image, calibration or self.get_calibration(model))

    def pair_with_truth(
        self, predicted_labels: np.ndarray
    ) -> tuple[np.ndarray | CentreAnnotations, np.ndarray]:
        """Return (truth, prediction) for `score`, without nuclei outside `annotated_box`."""
        if self.annotated_box:
            predicted_labels = renumber_labels(predicted_labels)
            centroids = compute_label_centroids(predicted_labels).T
            is_in_box = np.r_[False, are_points_in_box(centroids, self.annotated_box)]
            predicted_labels *= is_in_box[predicted_labels]
        truth = self.labels if self.centres is None else CentreAnnotations(self.centres.T)
        return truth, predicted_labels

    @property
    def is_3d(self) -> bool:
        return len(self.image) > 1

    @property
    def true_count(self) -> int:
        """The number of annotated nuclei, whether as labels or as centres."""
        return self.label_count if self.centres is None else self.centres.shape[1]

    @cached_property
    def _nucleus_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each nucleus's largest cross-section in pixels, and its volume in voxels."""
        id_count = self.labels.max(initial=0) + 1
        areas = np.stack(
            [np.bincount(plane[plane > 0], minlength=id_count) for plane in self.labels]
        )
        areas = areas[:, areas.any(0)]
        return areas.max(0), areas.sum(0)

    @property
    def label_count(self) -> int:
        return len(self._nucleus_sizes[0])

    @cached_property
    def diameter_px(self) -> float | None:
        """The labels' median diameter, weighted by diameter so that debris does not decide it."""
        if not self.label_count:
            return None
        diameters = np.sort(2 * np.sqrt(self._nucleus_sizes[0] / np.pi))
        return float(diameters[np.searchsorted(diameters.cumsum(), diameters.sum() / 2)])

    @cached_property
    def _statistics_by_zoom(self) -> dict[float, IntensityStatistics]:
        return {}

    def get_intensity_statistics(self, zoom: float) -> IntensityStatistics:
        """Return the full image's statistics at `zoom`, rounded to a quarter octave for caching."""
        if self.source_calibration:
            return self.source_calibration.levels
        zoom = 2 ** (round(4 * np.log2(zoom)) / 4)
        if zoom not in self._statistics_by_zoom:
            planes = self.image[:: ceil_div(len(self.image), 8)].astype(np.float32)
            self._statistics_by_zoom[zoom] = measure_intensity_statistics(
                resize_plane(plane, zoom, zoom) for plane in planes
            )
        return self._statistics_by_zoom[zoom]

    @property
    def typical_diameter_px(self) -> float:
        """The diameter from `source_calibration`, else from the labels, else a default."""
        calibrated_px = self.source_calibration and self.source_calibration.diameter_px
        return calibrated_px or self.diameter_px or _DEFAULT_DIAMETER_PX

    @cached_property
    def background_and_contrast(self) -> tuple[float, float]:
        """The intensity of the darkest background, and that of a typical nucleus above it."""
        image = self.image[:, ::2, ::2].ravel()
        is_nucleus = self.labels[:, ::2, ::2].ravel() > 0
        background = compute_quantile(image, 0.02)
        foreground = (
            compute_quantile(image[is_nucleus], 0.6)
            if is_nucleus.any()
            else compute_quantile(image, 0.999)
        )
        min_contrast = 0.02 * (compute_quantile(image, 1) - background)
        return background, max(foreground - background, min_contrast, 1e-12)

    @property
    def nucleus_depth_planes(self) -> float:
        """The depth of a typical nucleus from `source_calibration`, else from the labels."""
        calibrated_planes = self.source_calibration and self.source_calibration.planes
        return calibrated_planes or self.labelled_depth_planes

    @property
    def nucleus_extent(self) -> np.ndarray:
        """The size of a typical nucleus along z, y and x, in voxels."""
        return np.array([self.nucleus_depth_planes, *[self.typical_diameter_px] * 2])

    @cached_property
    def labelled_depth_planes(self) -> float:
        """The labels' typical depth, given that an ellipsoid fills 2/3 of its bounding cylinder."""
        areas, volumes = self._nucleus_sizes
        return float(1.5 * volumes.sum() / areas.sum()) if self.label_count else 1.0
