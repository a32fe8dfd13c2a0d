"""Random sampling of boxes across all images of a result directory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ranca_jax.analysis.verification import SampledImage
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box
from ranca_jax.measurement.boxes import BoxGrid, sample_boxes
from ranca_jax.measurement.nuclei import get_centroids
from ranca_jax.measurement.regions import Points
from ranca_jax.results.stored import StoredImage

_DEFAULT_DIAMETER_PX = 16
_DEFAULT_DEPTH_PLANES = 4


def iterate_stored_centroids(image: StoredImage) -> Iterator[Points]:
    """Yield the centroids in each chunk of the image's nucleus table."""
    return map(get_centroids, image.iter_column_chunks(("z_px", "y_px", "x_px")))


def _describe_image(image: StoredImage, fallback_diameter_px: float) -> SampledImage:
    calibration = image.record.plan.calibration if image.record.plan else None
    voxel_um = image.voxel_um
    diameter_px = image.summary["diameter_px"] or fallback_diameter_px
    # Without a measured depth, assume that nuclei are spherical.
    fallback_depth = diameter_px * voxel_um[2] / voxel_um[0] if voxel_um else _DEFAULT_DEPTH_PLANES
    depth_axis = calibration.depth_axis if calibration else 0
    extent = [diameter_px] * 3
    extent[depth_axis] = max(image.summary.get("planes") or fallback_depth, 1.5)
    return SampledImage(
        name=image.name,
        image=image.summary["image"],
        extent=(extent[0], extent[1], extent[2]),
        voxel_um=voxel_um,
        calibration=calibration,
        is_2d=image.shape[0] == 1,
    )


class _GridCounts(NamedTuple):
    """An image's box grid, and the predicted nucleus count of each occupied box."""

    grid: BoxGrid
    occupied_indices: np.ndarray
    nucleus_counts: np.ndarray

    @classmethod
    def from_image(cls, image: StoredImage, nucleus_extent: Sequence[float]) -> _GridCounts:
        chunks = iterate_stored_centroids(image)
        first_chunk = next(chunks)
        grid = BoxGrid.from_point_density(image.crop_box, nucleus_extent, first_chunk)
        histograms = [
            np.unique_counts(grid.get_box_indices(points))
            for points in chain([first_chunk], chunks)
        ]
        box_indices, counts = map(np.concatenate, zip(*histograms, strict=True))
        if counts.sum() != image.count:
            raise RancaError(
                f"the nucleus table of {image.name} was edited: it has {counts.sum()} rows, but "
                f"the count is {image.count}; run `ranca measure` with --overwrite"
            )
        occupied_indices, inverse = np.unique(box_indices, return_inverse=True)
        return cls(grid, occupied_indices, np.bincount(inverse, counts))


class SelectedBox(NamedTuple):
    box: Box
    inclusion_probability: float
    rank: int  # the index in the sample, which is ordered by image and then by position


class BoxSampler:
    """Samples boxes from several images as one population.

    Attributes:
        image_descriptions: the metadata of each image, in the order of `images`.
    """

    def __init__(self, images: Sequence[StoredImage]) -> None:
        diameters_px = [image.summary["diameter_px"] or _DEFAULT_DIAMETER_PX for image in images]
        median_diameter_px = float(np.median(diameters_px))
        self.image_descriptions = [_describe_image(image, median_diameter_px) for image in images]
        self._grid_counts = [
            _GridCounts.from_image(image, description.extent)
            for image, description in zip(images, self.image_descriptions, strict=True)
        ]

    @property
    def population_size(self) -> int:
        """The number of boxes that tile all images."""
        return sum(len(counts.grid) for counts in self._grid_counts)

    def sample_boxes(
        self, rng: np.random.Generator, sample_size: int
    ) -> dict[int, list[SelectedBox]]:
        """Return up to `sample_size` random boxes, grouped by the index of their image."""
        grids, occupied_indices, nucleus_counts = zip(*self._grid_counts, strict=True)
        offsets = np.cumsum([0, *map(len, grids)])
        global_indices = [
            indices + offset for indices, offset in zip(occupied_indices, offsets[:-1], strict=True)
        ]
        sample = sample_boxes(
            rng,
            int(offsets[-1]),
            np.concatenate(global_indices),
            np.concatenate(nucleus_counts),
            sample_size,
        )
        boxes_by_image = defaultdict(list)
        for rank, (box_index, probability) in enumerate(zip(*sample, strict=True)):
            image_index = int(np.searchsorted(offsets, box_index, "right")) - 1
            box = grids[image_index].get_box(box_index - offsets[image_index])
            boxes_by_image[image_index].append(SelectedBox(box, float(probability), rank))
        return boxes_by_image
