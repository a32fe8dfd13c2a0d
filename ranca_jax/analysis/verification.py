"""The directory of `ranca verify`: the sampled boxes, their crops, and the user's saved points."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.geometry import Box
from ranca_jax.inference.parameters import Calibration
from ranca_jax.io.atomic import read_versioned_json
from ranca_jax.io.label_files import OUTLINE_SUFFIXES, get_image_name
from ranca_jax.io.read.formats import get_stem, list_files
from ranca_jax.io.read.points import POINT_SUFFIXES, ImageGeometry, read_points
from ranca_jax.measurement.boxes import are_points_in_box
from ranca_jax.measurement.regions import Points

FORMAT_VERSION = 1
DESIGN_FILENAME = "design.json"
CROPS_FILENAME = "crops.npz"
POINTS_FILENAME = "points.csv"
PAGE_FILENAME = "verify.html"
MIN_CHECKED_BOX_COUNT = 10
# The names that browsers give to repeated downloads of points.csv. The group is the copy's number.
_DOWNLOAD_NAME_PATTERN = re.compile(r"points(?:[ -]?\(?(\d+)\)?)?\.csv")
# If a larger fraction of the points is outside their boxes, they belong to another sample.
_MAX_OUTSIDE_POINT_FRACTION = 0.2
_NO_POINTS = np.zeros((3, 0))

IntTriple = tuple[int, int, int]


class _StoredModel(BaseModel):
    """A model whose field aliases are the keys in design.json."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class SampledImage(_StoredModel):
    name: str  # in the result directory
    image: str  # the summary's `image` column
    extent: tuple[float, float, float]  # of a typical nucleus, in voxels
    voxel_um: tuple[float, float, float] | None
    calibration: Calibration | None
    is_2d: Annotated[bool, Field(alias="is_flat")]
    geometry: ImageGeometry = ImageGeometry()  # of its file, as other viewers open it


class SampledBox(_StoredModel):
    """A sampled box. All coordinates are (z, y, x), in the image's voxels.

    Attributes:
        image: the name of its `SampledImage`.
        start: its first voxel.
        stop: its exclusive end.
        inclusion_probability: its probability of being sampled.
        rank: its index in the sample, which is ordered by image and then by position.
        group_names: the image, groups and regions whose estimates it contributes to.
        origin: the first voxel of its crop, which includes a margin around the box.
        steps: the crop's binning factors.
        centres: the centroids of the predicted nuclei in the crop.
    """

    image: str
    start: IntTriple
    stop: IntTriple
    inclusion_probability: Annotated[float, Field(alias="chance")]
    rank: int
    group_names: Annotated[list[str], Field(alias="parts")]
    origin: IntTriple
    steps: IntTriple
    centres: list[tuple[float, float, float]]

    @property
    def box(self) -> Box:
        return tuple(map(slice, self.start, self.stop, strict=True))

    @property
    def predicted_points(self) -> Points:
        return np.reshape(self.centres, (-1, 3)).T

    @property
    def has_predictions(self) -> bool:
        """Whether a predicted centroid is in the box itself, excluding the crop's margin."""
        return bool(are_points_in_box(self.predicted_points, self.box).any())

    def convert_to_crop_coordinates(self, points: Points) -> Points:
        origin = np.array(self.origin)[:, None]
        return np.asarray((points - origin + 0.5) / np.array(self.steps)[:, None] - 0.5)


class SamplingDesign(_StoredModel):
    """The content of design.json.

    Attributes:
        release: the version of ranca-jax that sampled the boxes.
        results_key: a hash that changes with the predicted nuclei.
        seed: the seed of the sample.
        predicted_count: the number of predicted nuclei in all images.
        predicted_group_counts: that number for each name in `SampledBox.group_names`.
        images: the images that have boxes, by name.
        boxes: by box id, in the random order in which they are displayed.
        notes: warnings that apply to any estimate from these boxes.
        population_size: the number of boxes that tile all images, if it was stored.
    """

    format_version: int = FORMAT_VERSION
    release: str
    results_key: Annotated[str, Field(alias="results")]
    seed: int
    predicted_count: Annotated[int, Field(alias="found")]
    predicted_group_counts: Annotated[dict[str, int], Field(alias="parts")]
    images: dict[str, SampledImage]
    boxes: dict[str, SampledBox]
    notes: list[str]
    population_size: int | None = None

    def estimate_population_size(self) -> int:
        """Return `population_size`, or else its Horvitz-Thompson estimate."""
        weights = (1 / box.inclusion_probability for box in self.boxes.values())
        return self.population_size or round(sum(weights))


class Crop(NamedTuple):
    image: np.ndarray
    labels: np.ndarray  # all 0 if the run wrote no label image


def serialize_design(design: SamplingDesign) -> bytes:
    return json.dumps(design.model_dump(mode="json")).encode()


def serialize_crops(crops: Mapping[str, Crop]) -> bytes:
    """Return the content of crops.npz for `crops`, which are keyed by box id."""
    buffer = io.BytesIO()
    arrays: dict[str, Any] = {
        f"{field_name}{box_id}": array
        for box_id, crop in crops.items()
        for field_name, array in crop._asdict().items()
    }
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def is_verification_directory(directory: Path) -> bool:
    return (directory / DESIGN_FILENAME).is_file()


def _convert_to_points(coordinates: np.ndarray) -> Points:
    """Transpose (z, y, x) rows, and drop the NaN rows that mark a box as checked and empty."""
    return coordinates[~np.isnan(coordinates[:, 1])].T


def _list_downloads(directory: Path) -> list[Path]:
    """Return points.csv and its numbered copies in `directory`, with the last one saved last."""
    numbers = {
        path: int(match[1] or 0)
        for path in directory.glob("points*.csv")
        if (match := _DOWNLOAD_NAME_PATTERN.fullmatch(path.name))
    }
    paths = sorted(numbers, key=numbers.__getitem__)
    # Copying files changes their times, and deleting one frees its number, so both must agree.
    for path in paths[:-1]:
        is_newer = path.stat().st_mtime_ns > paths[-1].stat().st_mtime_ns
        if is_newer and path.read_bytes() != paths[-1].read_bytes():
            raise RancaError(
                f"{directory} contains both {path.name} and {paths[-1].name}, and either may be "
                "the latest: move the outdated file elsewhere"
            )
    return paths


@dataclass(frozen=True, eq=False)
class VerificationDirectory:
    """Read access to an output directory of `ranca verify`."""

    path: Path

    @cached_property
    def design(self) -> SamplingDesign:
        if not is_verification_directory(self.path):
            raise RancaError(
                f"{self.path} has no {DESIGN_FILENAME}: pass an output directory of `ranca verify`"
            )
        design_path = self.path / DESIGN_FILENAME
        with wrap_read_errors(design_path):
            return SamplingDesign.model_validate(read_versioned_json(design_path, FORMAT_VERSION))

    def read_crop(self, box_id: str) -> Crop:
        crops_path = self.path / CROPS_FILENAME
        with wrap_read_errors(crops_path), np.load(crops_path) as arrays:
            return Crop(*(arrays[field_name + box_id] for field_name in Crop._fields))

    def _group_by_box_id(
        self, path: Path, coordinates: np.ndarray, box_ids: list[str]
    ) -> dict[str, Points]:
        """Return the points of the file `path`, which has a box id in each row, by box id."""
        rows_by_box = defaultdict(list)
        for box_id, row in zip(box_ids, coordinates, strict=True):
            if (box_id := box_id.removesuffix(".0")) not in self.design.boxes:
                raise RancaError(
                    f"{path} refers to box {box_id!r}, which is not in {self.path}: "
                    "use the points that were saved for this directory"
                )
            rows_by_box[box_id].append(row)
        return {box_id: _convert_to_points(np.array(rows)) for box_id, rows in rows_by_box.items()}

    def _find_image_name(self, path: Path) -> str:
        """Return the name of the image that the point file `path` belongs to."""
        all_names = list(self.design.images)
        names = [name for name in all_names if name in (get_stem(path), get_image_name(path))]
        if len(all_names) > 1 and not names:
            raise RancaError(
                f"{path} has no column 'box', so it must be named after its image, such as "
                f"points/{all_names[0]}{path.suffix}"
            )
        return (names or all_names)[0]

    def _group_by_position(self, points_by_image: Mapping[str, Points]) -> dict[str, Points]:
        """Return the points in each checked box, for files that have no box ids.

        Such files cannot mark a box as checked and empty. So the boxes up to the last one with a
        point count as checked, or all boxes if the remaining ones have no predicted nucleus.
        """
        boxes = self.design.boxes
        points_by_box = {}
        checked_count = 0
        for number, (box_id, box) in enumerate(boxes.items(), 1):
            points = points_by_image.get(box.image, _NO_POINTS)
            points_by_box[box_id] = points[:, are_points_in_box(points, box.box)]
            if points_by_box[box_id].size:
                checked_count = number
        if not any(box.has_predictions for box in list(boxes.values())[checked_count:]):
            checked_count = len(boxes)
        checked_ids = list(boxes)[:checked_count]
        for box_id in checked_ids:
            if boxes[box_id].image not in points_by_image and boxes[box_id].has_predictions:
                raise RancaError(
                    f"there is no point file for {boxes[box_id].image}, which contains box "
                    f"{box_id}: check the boxes in order, or the estimate is biased"
                )
        return {box_id: points_by_box[box_id] for box_id in checked_ids}

    def _list_point_files(self, source: Path | None) -> list[Path]:
        source = source or [self.path / "points", *_list_downloads(self.path)][-1]
        if source == self.path / "points" and not source.exists():
            raise RancaError(
                f"{self.path} has no {POINTS_FILENAME}: check the boxes in {PAGE_FILENAME}, save "
                "the points, and move the file to this directory"
            )
        if source.is_dir():
            return list_files(source, (*POINT_SUFFIXES, *OUTLINE_SUFFIXES))
        return [source]

    def _read_points_by_box(self, source: Path | None) -> dict[str, Points]:
        points_by_box: dict[str, Points] = {}
        points_by_image: dict[str, Points] = {}
        for path in self._list_point_files(source):
            coordinates, box_ids = read_points(path)
            if box_ids is not None or not len(coordinates):
                points_by_box |= self._group_by_box_id(path, coordinates, box_ids or [])
            else:
                name = self._find_image_name(path)
                coordinates, _ = read_points(path, self.design.images[name].geometry)
                points_by_image[name] = np.hstack(
                    [points_by_image.get(name, _NO_POINTS), _convert_to_points(coordinates)]
                )
        return (self._group_by_position(points_by_image) if points_by_image else {}) | points_by_box

    def read_checked_points(
        self, source: Path | None = None
    ) -> tuple[dict[str, Points], list[str]]:
        """Read the true centres that the user marked.

        Args:
            source: a point file, or a directory of them. The default is the latest download of
                points.csv, or else the directory points/.

        Returns:
            The centres in each checked box by box id, in the image's voxels, and warnings.
        """
        centres_by_box = {}
        point_count = 0
        outside_count = 0
        for box_id, points in self._read_points_by_box(source).items():
            is_inside = are_points_in_box(points, self.design.boxes[box_id].box)
            # Duplicate rows are one point that was saved twice.
            centres_by_box[box_id] = np.unique(points[:, is_inside], axis=1)
            point_count += len(is_inside)
            outside_count += int((~is_inside).sum())
        if outside_count > _MAX_OUTSIDE_POINT_FRACTION * point_count + 1:
            raise RancaError(
                f"{outside_count} of {point_count} points are outside their boxes in {self.path}: "
                "they are the points of another draw of boxes, or are not (z, y, x) in the "
                "image's voxels"
            )
        notes = []
        if source is None and len(downloads := _list_downloads(self.path)) > 1:
            notes.append(f"the points are from {downloads[-1].name}, which was saved last")
        if outside_count:
            notes.append(f"{outside_count} points lie outside their boxes, and are not counted")
        if sorted(map(int, centres_by_box)) != list(range(1, len(centres_by_box) + 1)):
            notes.append(
                "some boxes were skipped: the count is biased if they were chosen by appearance"
            )
        return centres_by_box, notes
