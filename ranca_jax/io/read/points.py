"""Readers for nucleus centres, in the point formats of this package, napari, Fiji and QuPath."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.image_source import UNKNOWN_VOXEL_SIZE, ImageSource, VoxelSize
from ranca_jax.io.tables import Row, read_table

POINT_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_NAPARI_KEYS = tuple(f"axis{axis}" for axis in range(6))
_HEADING_ALIASES = {
    "box": ("box",),
    "z": ("z", "zpx"),
    "y": ("y", "ypx"),
    "x": ("x", "xpx"),
    **{key: (key,) for key in ("slice", "class", "color", *_NAPARI_KEYS)},
}
# Headings that identify a Results table of Fiji, in its exact spelling.
_FIJI_HEADINGS = {"Area", "Mean", "IntDen", "Ch", "Frame", "Counter"}


class ImageGeometry(NamedTuple):
    """An image file as a viewer opens it, which determines the coordinates that the viewer saves.

    Attributes:
        axes: The letter and the length of each axis, in the file's order. Empty if unknown.
        voxel_um: The (z, y, x) voxel size in the file's own metadata.
    """

    axes: tuple[tuple[str, int], ...] = ()
    voxel_um: VoxelSize = UNKNOWN_VOXEL_SIZE

    @classmethod
    def from_source(cls, source: ImageSource) -> ImageGeometry:
        """Return the geometry of `source`, from its header."""
        axes = tuple((axis, int(size)) for axis, size in source.axis_sizes.items())
        return cls(axes, source.voxel_um)

    @property
    def leading_axis_sizes(self) -> dict[str, int]:
        """The length of each axis that a viewer shows as a slider. An unnamed axis is z."""
        return {
            axis.replace("?", "Z"): size
            for axis, size in self.axes
            if size > 1 and axis not in "YXS"
        }

    def get_plane(self, stack_position: int) -> int:
        """Return the z index of an ImageJ stack position: from 1, with channels running fastest."""
        if not self.axes:
            return stack_position - 1
        sizes = self.leading_axis_sizes
        plane_index = (stack_position - 1) // sizes.get("C", 1)
        return plane_index % sizes.get("Z", 1) if "T" in sizes else plane_index


UNKNOWN_GEOMETRY = ImageGeometry()


class PointFile(NamedTuple):
    """The content of a point file.

    Attributes:
        coordinates: (z, y, x) in voxels, relative to the first voxel's centre. NaN if blank.
        box_ids: The verification box of each point, if the file has a `box` column.
    """

    coordinates: Float[np.ndarray, "point 3"]
    box_ids: list[str] | None = None


def _parse_coordinate(row: Row, key: str, path: Path) -> float:
    """Parse column `key` of `row`. A missing column gives 0, and an empty cell gives NaN."""
    text = row.cells.get(key, "0")
    try:
        return float(text.replace(",", ".") or "nan")
    except ValueError:
        raise RancaError(f"{path} line {row.line}: {key} must be a number, not {text!r}") from None


def _parse_columns(rows: list[Row], keys: list[str], path: Path) -> np.ndarray:
    values = [[_parse_coordinate(row, key, path) for key in keys] for row in rows]
    return np.array(values).reshape(-1, len(keys))


def _select_napari_planes(leading_indices: np.ndarray, geometry: ImageGeometry) -> np.ndarray:
    """Return z, given the (point, axis) coordinates that precede y and x in a napari table."""
    axes = list(geometry.leading_axis_sizes)
    axis_count = leading_indices.shape[1]
    if not axis_count or (geometry.axes and "Z" not in axes):
        return np.zeros(len(leading_indices))
    if len(axes) != axis_count:  # napari may keep axes of length 1, or split channels into layers
        all_axes = [axis for axis, _ in geometry.axes if axis not in "YXS"]
        axes = all_axes if len(all_axes) == axis_count else [axis for axis in axes if axis != "C"]
    if len(axes) == axis_count and "Z" in axes:
        return leading_indices[:, axes.index("Z")]
    # Without the image's axes, z is the one along which the points are spread furthest.
    indices = np.nan_to_num(leading_indices)
    ranks = list(zip(np.ptp(indices, axis=0), indices.max(0), strict=True))
    return leading_indices[:, ranks.index(max(ranks))]


def _convert_fiji_units(
    yx: np.ndarray, rows: list[Row], geometry: ImageGeometry, path: Path
) -> np.ndarray:
    """Convert the X and Y of a Results table, which are in the image's units, to pixels."""
    sizes = dict(geometry.axes)
    pixels = yx / [size_um or 1 for size_um in geometry.voxel_um[1:]]
    # Points that fit only as pixels were measured after the scale was removed in Fiji.
    if sizes and (pixels > np.add([sizes["Y"], sizes["X"]], 1)).any():
        pixels = yx
    # A point selection has no area, and its origin is the first pixel's centre. The centroid of
    # an area has its origin at that pixel's corner.
    return np.asarray(pixels - 0.5 * (_parse_columns(rows, ["Area"], path) > 0))


def _parse_slice_numbers(rows: list[Row], geometry: ImageGeometry, path: Path) -> np.ndarray:
    """Return the Slice column, which old ImageJ releases give in micrometres for points."""
    slices, areas = _parse_columns(rows, ["slice", "Area"], path).T
    step_um = geometry.voxel_um[0]
    is_fiji_point_table = _FIJI_HEADINGS & rows[0].cells.keys() and not areas.any()
    if not (step_um and is_fiji_point_table and geometry.leading_axis_sizes.keys() == {"Z"}):
        return slices
    # The table does not say which unit it has. ImageJ 1.53 gives slice numbers, so prefer those.
    for unit in (1, step_um):
        numbers = (slices / unit).round()
        is_whole = np.allclose(numbers * unit, slices, rtol=0, atol=1e-3, equal_nan=True)
        if is_whole and not (numbers > geometry.leading_axis_sizes["Z"]).any():
            return numbers
    return slices


def _parse_named_columns(rows: list[Row], geometry: ImageGeometry, path: Path) -> np.ndarray:
    """Return (z, y, x) from a table with the columns y and x."""
    keys = rows[0].cells.keys()
    coordinates = _parse_columns(rows, ["z", "y", "x"], path)
    has_z = "z" in keys
    if not has_z and "slice" in keys:  # Fiji numbers slices from 1
        coordinates[:, 0] = (_parse_slice_numbers(rows, geometry, path) - 1).clip(0)
    if not has_z and "box" not in keys and _FIJI_HEADINGS & keys:
        coordinates[:, 1:] = _convert_fiji_units(coordinates[:, 1:], rows, geometry, path)
    elif "color" in keys or (not has_z and "class" in keys):
        coordinates[:, 1:] -= 0.5  # the origin in QuPath is the first pixel's corner
    return coordinates


def _read_table_points(path: Path, geometry: ImageGeometry) -> PointFile:
    rows = read_table(
        path,
        _HEADING_ALIASES,
        lambda keys: {"y", "x"} <= keys or {"axis0", "axis1"} <= keys,
        "the columns z, y and x",
    )
    if not rows:
        return PointFile(np.zeros((0, 3)))
    keys = rows[0].cells.keys()
    if {"y", "x"} <= keys:
        coordinates = _parse_named_columns(rows, geometry, path)
    else:
        values = _parse_columns(rows, [key for key in _NAPARI_KEYS if key in keys], path)
        planes = _select_napari_planes(values[:, :-2], geometry)
        coordinates = np.column_stack([planes, values[:, -2:]])
    coordinates[np.isnan(coordinates[:, 0]) & ~np.isnan(coordinates[:, 1]), 0] = 0
    for row, is_blank in zip(rows, ~np.isfinite(coordinates), strict=True):
        if is_blank[1] != is_blank[2]:
            raise RancaError(f"{path} line {row.line} has only one of y and x: fill in both")
    return PointFile(coordinates, [row.cells["box"] for row in rows] if "box" in keys else None)


def _read_annotation_points(path: Path, geometry: ImageGeometry) -> PointFile:
    """Read the points in an ImageJ ROI file or a GeoJSON file."""
    from ranca_jax.io.read.outlines import get_roi_plane, read_features, read_rois

    points: list[tuple[float, float, float]] = []
    if path.suffix.lower() in (".zip", ".roi"):
        for roi in (roi for roi in read_rois(path) if roi.roitype.name == "POINT"):
            for index, (x, y) in enumerate(np.asarray(roi.coordinates()).tolist()):
                position = 0 if roi.counter_positions is None else int(roi.counter_positions[index])
                z = geometry.get_plane(position) if position else get_roi_plane(roi) or 0
                points.append((z, y, x))
    else:
        for geojson in (feature.get("geometry") or feature for feature in read_features(path)):
            if geojson["type"].endswith("Point"):
                z = geojson.get("plane", {}).get("z", 0)
                points += [
                    (z, y - 0.5, x - 0.5) for x, y, *_ in np.atleast_2d(geojson["coordinates"])
                ]
    return PointFile(np.array(points, float).reshape(-1, 3))


def read_points(path: Path, geometry: ImageGeometry = UNKNOWN_GEOMETRY) -> PointFile:
    """Read the points in a table, an ImageJ ROI file or a GeoJSON file.

    Args:
        path: The file.
        geometry: That of the image on which the points were marked. Without it, Fiji's points are
            taken to be in pixels, on an image with one channel.
    """
    with wrap_read_errors(path):
        if path.suffix.lower() in POINT_SUFFIXES:
            return _read_table_points(path, geometry)
        return _read_annotation_points(path, geometry)


def read_centres(
    path: Path, shape: tuple[int, ...], geometry: ImageGeometry = UNKNOWN_GEOMETRY
) -> Float[np.ndarray, "point 3"]:
    """Read nucleus centres, and check that they lie inside their image.

    Args:
        path: A file that `read_points` accepts.
        shape: The image's (z, y, x) shape in voxels.
        geometry: As in `read_points`.

    Returns:
        The (z, y, x) coordinates in voxels, without blank rows.
    """
    centres = read_points(path, geometry).coordinates
    centres = centres[~np.isnan(centres[:, 1])]
    if len(outside := centres[((centres < -1) | (centres > shape)).any(1)]):
        raise RancaError(
            f"{path} has the point {outside[0].tolist()} outside its image of shape {shape}: "
            "give z, y and x in voxels"
        )
    return centres
