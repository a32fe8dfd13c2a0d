"""The parameters that are estimated once per image, so that all its blocks are processed alike."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ranca_jax.inference.destripe import remove_stripes
from ranca_jax.inference.intensity import IntensityStatistics, fill_non_finite
from ranca_jax.inference.resample import Grid
from ranca_jax.inference.zero_lines import fill_zero_lines

_DEFAULT_WORKING_DIAMETER_PX = 16.0
MIN_LINKED_DEPTH_PLANES = 2 / 3  # a nucleus that spans fewer planes is never seen in two


def get_axis_order(depth_axis: int) -> tuple[int, ...]:
    """Return the permutation of an image's three axes that puts `depth_axis` first."""
    return depth_axis, *(axis for axis in range(3) if axis != depth_axis)


@dataclass(frozen=True)
class Calibration:
    """One image's parameters. Sizes are in image voxels. The field names are stored JSON keys.

    Attributes:
        diameter_px: The nucleus diameter, or None if it is unknown.
        grid: The working grid to which the image is resampled.
        levels: The intensity statistics, on the working grid.
        planes: The nucleus depth along `depth_axis`, or None if it is unknown or the image is 2D.
        depth_axis: The coarsest axis. The networks take planes perpendicular to it.
        other_px: The diameter that the first pass predicted, if it is not `diameter_px`.
        is_unsized: Whether the diameter was to be estimated, but no nucleus was detected.
        stripe_axis: The axis along which stripes run, after transposing by `axes`, or None.
        has_zero_lines: Whether thin lines of zeros run through the image.
    """

    diameter_px: float | None
    grid: Grid
    levels: IntensityStatistics
    planes: float | None = None
    depth_axis: int = 0
    other_px: float | None = None
    is_unsized: bool = False
    stripe_axis: int | None = None
    # False is not serialized, so that stored results keep their cache keys.
    has_zero_lines: Annotated[bool, Field(exclude_if=lambda value: not value)] = False

    @property
    def typical_diameter_px(self) -> float:
        """`diameter_px` or, if that is unknown, the default working diameter in image pixels."""
        return self.diameter_px or _DEFAULT_WORKING_DIAMETER_PX / self.grid.zoom

    @property
    def axes(self) -> tuple[int, ...]:
        """The order in which the networks take the image's axes."""
        return get_axis_order(self.depth_axis)

    @property
    def has_independent_planes(self) -> bool:
        """Whether the planes are further apart than a nucleus, so that each is counted alone."""
        return self.planes is not None and self.planes < MIN_LINKED_DEPTH_PLANES

    def preprocess(self, raw: np.ndarray) -> np.ndarray:
        """Return `raw` on the working grid, without non-finite pixels, zero lines or stripes."""
        volume = fill_non_finite(raw)
        volume = fill_zero_lines(volume) if self.has_zero_lines else volume
        return remove_stripes(self.grid.resample_to_working(volume), self.stripe_axis)
