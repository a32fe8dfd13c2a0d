"""A brainreg output directory, with its atlas reoriented to match the image."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.read.brainglobe import AtlasDescription, describe_atlas
from ranca_jax.measurement.regions import get_grid_indices

SETTINGS_FILENAME = "brainreg.json"
ATLAS_FILENAME = "registered_atlas.tiff"
HEMISPHERES_FILENAME = "registered_hemispheres.tiff"
# An orientation names the anatomical direction at which each axis starts: anterior or posterior,
# superior or inferior, right or left.
DEFAULT_ATLAS_ORIENTATION = "asr"  # BrainGlobe's convention
_ANATOMICAL_AXES = dict(zip("apsirl", (0, 0, 1, 1, 2, 2), strict=True))


def _parse_orientation(text: object, source_name: object) -> str:
    orientation = str(text).lower()
    if sorted(_ANATOMICAL_AXES.get(code, -1) for code in orientation) != [0, 1, 2]:
        raise RancaError(f"{source_name}: {text!r} is not an orientation, such as psl")
    return orientation


class Registration(NamedTuple):
    """The location and settings of one brainreg run, which saves in the atlas's orientation."""

    directory: Path
    image_orientation: str
    atlas_name: str
    atlas: AtlasDescription

    @property
    def atlas_orientation(self) -> str:
        orientation = self.atlas.orientation or DEFAULT_ATLAS_ORIENTATION
        return _parse_orientation(orientation, f"the atlas {self.atlas_name}")

    @property
    def has_swapped_hemispheres(self) -> bool:
        """Whether the hemispheres file has 1 for right and 2 for left.

        BrainGlobe labels the first half of a symmetric atlas as right, whatever its orientation.
        """
        return self.atlas.is_symmetric and "l" in self.atlas_orientation

    def to_image_orientation(self, array: np.ndarray) -> np.ndarray:
        """Transpose and flip `array` from the atlas's orientation to the image's."""
        from brainglobe_space import map_stack_to

        return np.ascontiguousarray(
            map_stack_to(self.atlas_orientation, self.image_orientation, array)
        )

    def get_axis_mapping(self) -> tuple[list[int], np.ndarray]:
        """Return, for each axis of the atlas, the image's axis and whether it is reversed."""
        from brainglobe_space import AnatomicalSpace

        axes, flips, *_ = AnatomicalSpace(self.image_orientation).map_to(self.atlas_orientation)
        return list(axes), np.array(flips)

    def map_points_to_atlas_um(
        self, points: np.ndarray, image_shape: tuple[int, ...]
    ) -> np.ndarray | None:
        """Map points in the image to the reference brain, through the deformation field.

        Args:
            points: (3, point) coordinates in voxels of the image.
            image_shape: The image's (z, y, x) shape in voxels.

        Returns:
            (point, 3) atlas coordinates in micrometres. None if the deformation field is missing.
        """
        paths = [self.directory / f"deformation_field_{axis}.tiff" for axis in range(3)]
        if not all(path.is_file() for path in paths):
            return None
        coordinates_um = []
        for path in paths:
            with wrap_read_errors(path):
                field_mm = self.to_image_orientation(tifffile.imread(path))
            indices = get_grid_indices(points, field_mm.shape, image_shape)
            coordinates_um.append(1000 * field_mm[indices])
        return np.column_stack(coordinates_um)


def find_registration(path: Path) -> Registration | None:
    """Return the registration if `path` is a brainreg directory, or its atlas or hemispheres."""
    directory = path.parent if path.name in (ATLAS_FILENAME, HEMISPHERES_FILENAME) else path
    settings_path = directory / SETTINGS_FILENAME
    if not settings_path.is_file():
        if (path / ATLAS_FILENAME).is_file():
            raise RancaError(
                f"{path} has no {SETTINGS_FILENAME}, which records the image's orientation: "
                "copy it from brainreg's output"
            )
        return None
    with wrap_read_errors(settings_path):
        settings = json.loads(settings_path.read_bytes())
        orientation = _parse_orientation(settings["orientation"], settings_path)
    atlas_name = str(settings.get("atlas", ""))
    return Registration(directory, orientation, atlas_name, describe_atlas(atlas_name, directory))
