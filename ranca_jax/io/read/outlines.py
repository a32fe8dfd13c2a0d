"""Readers for ImageJ ROIs and QuPath GeoJSON, as nucleus labels or as regions."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import roifile
import shapely

from ranca_jax.errors import RancaError, wrap_read_errors

IGNORED = -1  # the label of pixels that are excluded from the training loss
_EXPORTED_NAME_PATTERN = re.compile(r"nucleus-(\d+)(?:-z\d+)?")  # as this package names outlines
_IMAGEJ_STACK_NAME_PATTERN = re.compile(r"(\d{4,5})-\d{4,5}-\d{4,5}(?:-\d+)?")  # slice-y-x
_DETECTION_TYPES = ("detection", "cell", "pathdetectionobject", "pathcellobject")
_SKIPPED_TYPES = ("tile", "tmacore", "root", "pathtileobject", "tmacoreobject", "pathrootobject")
# An annotation with more than this multiple of the median area is too large to be a nucleus.
_MAX_NUCLEUS_AREA_RATIO = 10


class _Outline(NamedTuple):
    geometry: shapely.Geometry
    z: int | None  # None if it applies to every plane
    name: str
    class_name: str = ""
    is_detection: bool = False

    @property
    def label_id(self) -> int:
        """The id in the name, IGNORED for an ignored region, or else 0."""
        if self.name.lower().startswith("ignore") or self.class_name.lower().startswith("ignore"):
            return IGNORED
        match = _EXPORTED_NAME_PATTERN.fullmatch(self.name)
        return int(match[1]) if match else 0


def _build_roi_geometry(roi: roifile.ImagejRoi) -> shapely.Geometry:
    types = roifile.ROI_TYPE
    if roi.roitype in (types.LINE, types.POLYLINE, types.FREELINE, types.POINT, types.ANGLE):
        raise ValueError(f"ROI {roi.name} is a line or a point, not a closed outline")
    if roi.roitype == types.OVAL:
        radii = np.array([roi.right - roi.left, roi.bottom - roi.top]) / 2
        circle = shapely.Point(1, 1).buffer(1)
        return shapely.transform(circle, lambda points: points * radii + [roi.left, roi.top])
    if roi.roitype == types.RECT and not roi.composite:
        return shapely.box(roi.left, roi.top, roi.right, roi.bottom)
    geometry = shapely.Polygon()
    for ring in roi.coordinates(multi=True):
        geometry ^= shapely.make_valid(shapely.Polygon(ring))
    return geometry


def read_rois(path: Path) -> list[roifile.ImagejRoi]:
    """Return the ROIs in the ImageJ .roi or .zip file at `path`."""
    rois = roifile.roiread(path)
    return rois if isinstance(rois, list) else [rois]


def get_roi_plane(roi: roifile.ImagejRoi) -> int | None:
    """Return the z index of `roi`, from 0, or None if it is not assigned to a plane."""
    if roi.z_position or roi.t_position or roi.c_position:  # in a hyperstack
        position = roi.z_position
    else:
        match = _IMAGEJ_STACK_NAME_PATTERN.fullmatch(roi.name)
        position = roi.position or (int(match[1]) if match else 0)
    return position - 1 if position else None


def _flatten_hierarchy(features: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each feature, followed by the child objects that QuPath nests in its properties."""
    for feature in features:
        yield feature
        yield from _flatten_hierarchy((feature.get("properties") or {}).get("childObjects", []))


def read_features(path: Path) -> list[dict[str, Any]]:
    """Return the features in a GeoJSON file: a collection, a list or a single feature."""
    content = json.loads(path.read_bytes())
    features = content if isinstance(content, list) else content.get("features", [content])
    return list(_flatten_hierarchy(features))


def _parse_feature(feature: dict[str, Any]) -> _Outline | None:
    """Convert a QuPath feature. Return None for tiles, TMA cores and the root object."""
    properties = feature.get("properties") or {}
    object_type = str(
        properties.get("objectType") or properties.get("object_type") or feature.get("id")
    ).lower()
    if object_type in _SKIPPED_TYPES:
        return None
    geojson = feature.get("nucleusGeometry") or feature.get("geometry") or feature
    if "Polygon" not in geojson["type"]:
        raise ValueError(f"a geometry of type {geojson['type']} is not a closed outline")
    classification = properties.get("classification") or {}
    class_name = (
        classification
        if isinstance(classification, str)
        else classification.get("name") or ": ".join(classification.get("names", ()))
    )
    geometry = shapely.from_geojson(json.dumps(geojson))
    return _Outline(
        geometry if geometry.is_valid else shapely.make_valid(geometry, method="structure"),
        z=geojson.get("plane", {}).get("z", 0),
        name=str(properties.get("name") or ""),
        class_name=class_name,
        is_detection=object_type in _DETECTION_TYPES,
    )


def _read_outline_file(path: Path) -> list[_Outline]:
    with wrap_read_errors(path):
        if path.suffix.lower() in (".zip", ".roi"):
            return [
                _Outline(_build_roi_geometry(roi), get_roi_plane(roi), roi.name)
                for roi in read_rois(path)
            ]
        return [outline for outline in map(_parse_feature, read_features(path)) if outline]


def _select_nuclei(outlines: list[_Outline]) -> list[_Outline]:
    """Remove parent annotations, and the classes that QuPath ignores (with a trailing *)."""
    outlines = [
        outline
        for outline in outlines
        if outline.label_id == IGNORED or not outline.class_name.endswith("*")
    ]
    if not outlines:
        return []
    geometries = np.array([outline.geometry for outline in outlines], object)
    detection_areas = [outline.geometry.area for outline in outlines if outline.is_detection]
    median_area = np.median(detection_areas or shapely.area(geometries))
    tree = shapely.STRtree(shapely.point_on_surface(geometries))
    child_counts = np.bincount(
        [
            parent
            for parent, child in zip(*tree.query(geometries, "contains"), strict=True)
            if outlines[parent].z == outlines[child].z
            and geometries[parent].area > 3 * geometries[child].area
        ],
        minlength=len(outlines),
    )

    def is_parent(outline: _Outline, child_count: int) -> bool:
        if outline.is_detection or outline.label_id:
            return False
        is_large = outline.geometry.area > _MAX_NUCLEUS_AREA_RATIO * median_area
        if detection_areas:
            return is_large or child_count > 0
        return child_count > (0 if is_large else 1)

    return [
        outline
        for outline, child_count in zip(outlines, child_counts.tolist(), strict=True)
        if not is_parent(outline, child_count)
    ]


def read_outlines(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Rasterize nucleus outlines. A pixel belongs to an outline that contains its centre.

    Args:
        path: An ImageJ .roi or .zip file, or a GeoJSON file.
        shape: The image's (z, y, x) shape in voxels.

    Returns:
        int32 labels of that shape, with IGNORED in regions whose name or class is "ignore".
    """
    outlines = _select_nuclei(_read_outline_file(path))
    is_roi_file = path.suffix.lower() in (".zip", ".roi")
    if is_roi_file and shape[0] == 1 and len({outline.z for outline in outlines}) == 1:
        # On a 2D image, ImageJ's stack position is the time point or the channel.
        outlines = [outline._replace(z=0) for outline in outlines]
    labels = np.zeros(shape, np.int32)
    used_ids = set()  # of (label id, z)
    next_id = max([0, *(outline.label_id for outline in outlines)]) + 1
    # Ignored regions are rasterized first, so that nuclei can be drawn inside them.
    for outline in sorted(outlines, key=lambda outline: outline.label_id != IGNORED):
        label_id = outline.label_id
        z = outline.z
        if not label_id or (label_id > 0 and (label_id, z) in used_ids):  # a new or split nucleus
            label_id = next_id
            next_id += 1
        used_ids.add((label_id, z))
        left, top, right, bottom = outline.geometry.bounds
        if not ((z or 0) < shape[0] and top < shape[1] and left < shape[2]):
            raise RancaError(
                f"{path} has an outline at (z, y, x) = ({z or 0}, {top:g}, {left:g}), outside its "
                f"image of shape {shape}: check that the file belongs to this image"
            )
        rows = np.arange(max(int(top), 0), min(int(bottom) + 1, shape[1]))
        columns = np.arange(max(int(left), 0), min(int(right) + 1, shape[2]))
        y, x = np.nonzero(shapely.contains_xy(outline.geometry, columns + 0.5, rows[:, None] + 0.5))
        labels[slice(None) if z is None else z, rows[y], columns[x]] = label_id
    return labels


def read_drawn_regions(path: Path, shape: tuple[int, ...]) -> dict[str, shapely.Geometry]:
    """Read annotations as regions.

    Args:
        path: An ImageJ .roi or .zip file, or a GeoJSON file.
        shape: The image's (z, y, x) shape in voxels.

    Returns:
        Geometries in (x, y) pixels, by name or else by class. Those with equal keys are merged.
    """
    outlines = [outline for outline in _read_outline_file(path) if not outline.is_detection]
    if not outlines:
        raise RancaError(f"{path} contains no annotation to use as a region")
    if shape[0] > 1 and len({outline.z for outline in outlines} - {None}) > 1:
        raise RancaError(f"{path} has regions on several planes: pass them as a label image")
    geometries_by_name = defaultdict(list)
    for number, outline in enumerate(outlines, 1):
        name = outline.name or outline.class_name or f"region {number}"
        geometries_by_name[name].append(outline.geometry)
    regions = {name: shapely.union_all(parts) for name, parts in geometries_by_name.items()}
    image_bounds = shapely.box(0, 0, shape[2], shape[1])
    if not any(region.intersects(image_bounds) for region in regions.values()):
        raise RancaError(
            f"every region of {path} lies outside the image of shape {shape}: "
            "check that the file belongs to this image"
        )
    return regions
