"""Resampling between an image's grid and the working grid, on which the networks run."""

from dataclasses import dataclass

import cv2
import numpy as np

from ranca_jax.config import Sizing
from ranca_jax.geometry import ceil_div

WORKING_PERIOD = 16  # the number of working pixels that `Grid.period` image pixels become
_MIN_PERIOD = 4


def resize_plane(plane: np.ndarray, zoom_y: float, zoom_x: float) -> np.ndarray:
    """Scale `plane` by exactly these factors about its origin, averaging when downsampling."""
    if zoom_y == zoom_x == 1:
        return plane
    pad_widths = [
        max(0, int(np.ceil(1 / zoom)) - length)
        for zoom, length in zip((zoom_y, zoom_x), plane.shape, strict=True)
    ]
    if any(pad_widths):  # the result must have at least one pixel along each axis
        plane = np.pad(plane, [(0, pad_widths[0]), (0, pad_widths[1])], mode="edge")
    interpolation = cv2.INTER_AREA if max(zoom_y, zoom_x) <= 1 else cv2.INTER_LINEAR
    return cv2.resize(plane, None, fx=zoom_x, fy=zoom_y, interpolation=interpolation)


def resize_labels(
    labels: np.ndarray, shape: tuple[int, ...], zoom: tuple[float, ...]
) -> np.ndarray:
    """Scale `labels` by `zoom` to `shape` with nearest neighbours, aligned like `resize_plane`."""
    for axis in reversed(range(labels.ndim)):
        if zoom[axis] != 1 or shape[axis] != labels.shape[axis]:
            indices = ((np.arange(shape[axis]) + 0.5) / zoom[axis] + 1e-6).astype(np.intp)
            labels = labels.take(indices, axis=axis, mode="clip")
    return labels


def bin_planes(volume: np.ndarray, count: int) -> np.ndarray:
    """Average each `count` consecutive planes. The last bin may have fewer."""
    if count == 1:
        return volume
    return np.stack(
        [volume[z : z + count].mean(0, np.float32) for z in range(0, len(volume), count)]
    )


@dataclass(frozen=True)
class Grid:
    """The working grid: `period` image pixels become 16, and `binning` planes become one.

    Both are integers, so a block that starts at a multiple of them is on the whole image's grid.
    """

    period: int = WORKING_PERIOD
    binning: int = 1

    @classmethod
    def from_nucleus_size(
        cls, sizing: Sizing | None, diameter_px: float | None, nucleus_depth_planes: float | None
    ) -> Grid:
        """Return the grid that brings nuclei into the working size range.

        Args:
            sizing: The working size range. None disables resampling.
            diameter_px: The nucleus diameter, in image pixels. None disables resampling.
            nucleus_depth_planes: The nucleus depth, in image planes, or None for a 2D image.
        """
        if sizing is None or diameter_px is None:
            return cls()
        min_px, max_px = sizing.get_diameter_range_px(is_3d=nucleus_depth_planes is not None)
        zoom = min(max(diameter_px, min_px), max_px) / diameter_px
        return cls.from_zoom(zoom, max(int((nucleus_depth_planes or 1) / sizing.least_planes), 1))

    @classmethod
    def from_zoom(cls, zoom: float, binning: int = 1) -> Grid:
        """Return the grid with the integer period that is nearest to that of `zoom`."""
        return cls(max(round(WORKING_PERIOD / zoom), _MIN_PERIOD), binning)

    @property
    def zoom(self) -> float:
        """Working pixels per image pixel, along y and x."""
        return WORKING_PERIOD / self.period

    def get_working_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the (z, y, x) shape of an image of `shape` after resampling."""
        plane_shape = (max(round(length * self.zoom), 1) for length in shape[1:])
        return ceil_div(shape[0], self.binning), *plane_shape

    def resample_to_working(self, volume: np.ndarray) -> np.ndarray:
        """Resample a (z, y, x) array from the image's grid to the working grid."""
        if self == Grid():
            return volume
        planes = (
            plane.astype(np.float32, copy=False) for plane in bin_planes(volume, self.binning)
        )
        return np.stack([resize_plane(plane, self.zoom, self.zoom) for plane in planes])

    def resample_to_image(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Linearly interpolate uint8 `values` from the working grid to an image of `shape`."""
        if self == Grid():
            return values
        result = np.empty(shape, np.uint8)
        for z in range(shape[0]):
            working_z = min(max((z + 0.5) / self.binning - 0.5, 0), len(values) - 1)
            plane = values[int(working_z)]
            if weight := working_z % 1:
                plane = cv2.addWeighted(plane, 1 - weight, values[int(working_z) + 1], weight, 0)
            # Rounding may have made the working plane one pixel too small.
            plane = cv2.copyMakeBorder(plane, 0, 4, 0, 4, cv2.BORDER_REPLICATE)
            # INTER_LINEAR's weights drift with distance from the origin, so blocks would differ.
            plane = cv2.resize(
                plane, None, None, 1 / self.zoom, 1 / self.zoom, cv2.INTER_LINEAR_EXACT
            )
            result[z] = plane[: shape[1], : shape[2]]
        return result
