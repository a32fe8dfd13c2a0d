"""Render `verify.html`, and export its boxes for napari, Fiji and QuPath."""

import base64
import gzip
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ranca_jax.analysis.verification import (
    MIN_CHECKED_BOX_COUNT,
    Crop,
    SampledImage,
    SamplingDesign,
)
from ranca_jax.io.contours import Outline
from ranca_jax.io.text import encode_csv
from ranca_jax.io.write.imagej import MAX_COORDINATE_PX, write_rois
from ranca_jax.io.write.qupath import write_geojson
from ranca_jax.report.page import render_template

# A box's display range is at least this fraction of the typical range in its image, so that an
# empty box is not displayed as bright noise.
_MIN_DISPLAY_RANGE_FRACTION = 0.35


def _encode_array(array: np.ndarray) -> str:
    """Return the array's bytes, gzip-compressed and base64-encoded, for verify.js to decode."""
    return base64.b64encode(gzip.compress(array.tobytes(), 4, mtime=0)).decode()


def render_verification_page(
    design: SamplingDesign, crops: Mapping[str, Crop], storage_key: str, blind: bool
) -> bytes:
    """Render the page on which a person marks the nuclei of each box.

    Args:
        design: The sampled boxes.
        crops: The voxels and labels around each box, by box id.
        storage_key: Identifies this sample in the browser's local storage.
        blind: Whether the page starts with the predicted nuclei hidden.

    Returns:
        The page, encoded as UTF-8.
    """
    quantiles = {
        box_id: np.quantile(crop.image, [0.005, 0.998, 1]) for box_id, crop in crops.items()
    }
    ranges_by_image = defaultdict(list)
    for box_id, (low, high, _) in quantiles.items():
        ranges_by_image[design.boxes[box_id].image].append(high - low)
    boxes: list[dict[str, Any]] = []
    for box_id, box in design.boxes.items():
        low, high, maximum = quantiles[box_id]
        voxels, labels = crops[box_id]
        image = design.images[box.image]
        full_range = max(maximum - low, 1e-30)
        typical_range = np.quantile(ranges_by_image[box.image], 0.75)
        display_range = max(high - low, _MIN_DISPLAY_RANGE_FRACTION * typical_range, 1e-30)
        # With square-root encoding, 256 levels resolve dim nuclei next to bright ones.
        levels = np.round(255 * np.sqrt(np.clip((voxels - low) / full_range, 0, 1)))
        boxes.append(
            box.model_dump(include={"start", "stop", "origin", "steps", "centres"})
            | {
                "id": box_id,
                "imageName": image.name,
                "nucleusExtent": image.extent,
                "shape": voxels.shape,
                "whiteLevel": display_range / full_range,
                "voxels": _encode_array(levels.astype(np.uint8)),
                "labels": _encode_array(labels.astype("<u2")),
            }
        )
    data = {
        "storageKey": storage_key,
        "blind": blind,
        "boxes": boxes,
        "minCheckedCount": min(MIN_CHECKED_BOX_COUNT, len(boxes)),
    }
    return render_template("verify.html", data=data)


def _list_napari_planes(z: int, image: SampledImage) -> list[tuple[int, ...]]:
    """Return the indices before (y, x) at which napari shows plane `z`, one for each channel."""
    sizes = image.geometry.leading_axis_sizes
    if sizes.keys() - {"Z"} != {"C"}:
        return [() if image.is_2d else (z,)]
    return list(product(*([z] if axis == "Z" else range(size) for axis, size in sizes.items())))


def _encode_napari_shapes(rectangles: Sequence[Outline], image: SampledImage) -> bytes:
    """Return the CSV file of a napari shapes layer, whose integer coordinates are pixel centres."""
    shapes = [
        (plane_indices, shapely.get_coordinates(rectangle.geometry)[:4].tolist())
        for rectangle in rectangles
        for plane_indices in _list_napari_planes(rectangle.z, image)
    ]
    rows = []
    for index, (plane_indices, vertices) in enumerate(shapes):
        for vertex_index, (x, y) in enumerate(vertices):
            coordinates = (*plane_indices, y - 0.5, x - 0.5)
            rows.append(
                {"index": index, "shape-type": "rectangle", "vertex-index": vertex_index}
                | {f"axis-{axis}": coordinate for axis, coordinate in enumerate(coordinates)}
            )
    return encode_csv(rows)


def export_box_outlines(design: SamplingDesign) -> dict[str, bytes]:
    """Export a rectangle for each plane of each box of `design`, in each viewer's format.

    Returns:
        The content of each file, by its path relative to the output directory.
    """
    rectangles_by_image: dict[str, list[Outline]] = defaultdict(list)
    for box_id, box in design.boxes.items():
        geometry = shapely.box(box.start[2], box.start[1], box.stop[2], box.stop[1])
        rectangles_by_image[box.image] += [
            Outline(int(box_id), z, geometry, "box") for z in range(box.start[0], box.stop[0])
        ]
    files = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "frames")
        for name, rectangles in rectangles_by_image.items():
            write_geojson(path, [(outline, {"objectType": "annotation"}) for outline in rectangles])
            files[f"frames/{name}.geojson"] = path.read_bytes()
            if max(max(outline.geometry.bounds) for outline in rectangles) <= MAX_COORDINATE_PX:
                write_rois(path, rectangles)
                files[f"frames/{name}.zip"] = path.read_bytes()
            files[f"frames/{name}.csv"] = _encode_napari_shapes(rectangles, design.images[name])
    return files
