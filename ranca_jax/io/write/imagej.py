"""Write outlines as an ImageJ ROI set."""

import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.contours import OUTLINES_PER_BATCH, Outline, get_single_rings, trace_outlines
from ranca_jax.io.write.output import ImageResults, Output, OutputRequest, WriteContext
from ranca_jax.options import FILTER_OPTIONS

MAX_COORDINATE_PX = 60_000  # the ROI format stores coordinates in 16 bits

# The segment types in the path of a composite ROI.
_MOVE_TO = 0
_LINE_TO = 1
_CLOSE_PATH = 4

# The two headers of a polygon ROI, as in ImageJ's RoiDecoder, with the unused fields as padding.
# Signature, version, type, top, left, bottom, right, vertex count, options, position, offset of
# the second header:
_FIRST_HEADER = struct.Struct(">4shBx5H32xH4xii")
_SECOND_HEADER = struct.Struct(">8x4i40x")  # z position, t position, name offset, name length
_MAX_HEADER_VERTEX_COUNT = 2**16 - 1


def _get_roi_name(outline: Outline) -> str:
    return f"{outline.name}-z{outline.z}"


def _get_positions(outline: Outline, time_index: int | None, is_2d: bool) -> tuple[int, int, int]:
    """Return the stack position, z position and t position, each from 1, or 0 if it is unset."""
    if time_index is None:
        return outline.z + 1, 0, 0
    # A TYX image is no hyperstack to the ROI Manager, which then ignores the t position.
    return (time_index + 1, 0, 0) if is_2d else (0, outline.z + 1, time_index + 1)


def _create_roi(outline: Outline, time_index: int | None, is_2d: bool) -> Any:
    """Return a polygon ROI, or a composite ROI if `outline` has holes or several components."""
    import roifile
    import shapely

    rings = [
        shapely.get_coordinates(ring)[:-1]
        for ring in shapely.get_rings(shapely.get_parts(outline.geometry))
    ]
    vertices = np.concatenate(rings).astype(np.int32)
    roi = roifile.ImagejRoi.frompoints(vertices, name=_get_roi_name(outline))
    roi.roitype = roifile.ROI_TYPE.POLYGON
    roi.right, roi.bottom = vertices.max(0).tolist()
    roi.position, roi.z_position, roi.t_position = _get_positions(outline, time_index, is_2d)
    if len(rings) > 1:
        paths = [
            [_MOVE_TO, *ring[0], *np.insert(ring[1:], 0, _LINE_TO, axis=1).ravel(), _CLOSE_PATH]
            for ring in rings
        ]
        roi.multi_coordinates = np.concatenate(paths).astype(np.float32)
        roi.roitype = roifile.ROI_TYPE.RECT
        roi.shape_roi_size = len(roi.multi_coordinates)
        roi.n_coordinates = 0
        roi.integer_coordinates = None
    return roi


def _encode_rois(
    outlines: Sequence[Outline], time_index: int | None, is_2d: bool
) -> Iterator[bytes]:
    """Yield the bytes of each outline's `_create_roi`, packing plain polygons many times faster."""
    import roifile

    template = roifile.ImagejRoi.frompoints([[0, 0]], name="")
    signature = (b"Iout", template.version, roifile.ROI_TYPE.POLYGON.value)
    options = template.options.value
    vertices, offsets = get_single_rings(outlines)
    vertex_counts = np.diff(offsets)
    has_ring = vertex_counts > 0
    bounds = np.zeros((len(outlines), 4), np.int64)
    bounds[has_ring, :2] = np.minimum.reduceat(vertices, offsets[:-1][has_ring])
    bounds[has_ring, 2:] = np.maximum.reduceat(vertices, offsets[:-1][has_ring])
    relative_vertices = (vertices - bounds[:, :2].repeat(vertex_counts, axis=0)).astype(">u2")
    for outline, start, vertex_count, (left, top, right, bottom) in zip(
        outlines, offsets[:-1].tolist(), (vertex_counts - 1).tolist(), bounds.tolist(), strict=True
    ):
        if not 0 < vertex_count <= _MAX_HEADER_VERTEX_COUNT:
            yield _create_roi(outline, time_index, is_2d).tobytes()
            continue
        name = _get_roi_name(outline)
        position, *hyperstack_position = _get_positions(outline, time_index, is_2d)
        coordinates = relative_vertices[start : start + vertex_count].tobytes(order="F")
        offset = _FIRST_HEADER.size + len(coordinates)
        fields = (top, left, bottom, right, vertex_count, options, position, offset)
        yield (
            _FIRST_HEADER.pack(*signature, *fields)
            + coordinates
            + _SECOND_HEADER.pack(*hyperstack_position, offset + _SECOND_HEADER.size, len(name))
            + name.encode("utf-16-be")
        )


def write_rois(
    path: Path, outlines: Iterable[Outline], time_index: int | None = None, is_2d: bool = False
) -> None:
    """Write a ZIP archive that ImageJ's ROI Manager can open.

    Args:
        path: The file to write.
        outlines: One outline for each ROI, with coordinates of at most `MAX_COORDINATE_PX`.
        time_index: The zero-based time point, or None if the image has no time axis.
        is_2d: Whether the image has a single plane at each time point.
    """
    with zipfile.ZipFile(path, "w") as archive:
        for batch in batched(outlines, OUTLINES_PER_BATCH, strict=False):
            for outline, content in zip(batch, _encode_rois(batch, time_index, is_2d), strict=True):
                archive.writestr(zipfile.ZipInfo(f"{_get_roi_name(outline)}.roi"), content)


def _is_requested(request: OutputRequest) -> bool:
    is_requested = "imagej" in request.options.outlines
    if is_requested and (length_px := max(request.shape[1:])) > MAX_COORDINATE_PX:
        raise RancaError(
            f"--outlines imagej supports images up to {MAX_COORDINATE_PX:,} pixels across, but "
            f"this image is {length_px:,} pixels across: use --outlines qupath"
        )
    return is_requested


def _write_nucleus_rois(path: Path, results: ImageResults, context: WriteContext) -> None:
    block_outlines = (trace_outlines(runs) for _, runs in results.iter_tables_with_runs())
    is_2d = "z_px" not in next(results.iter_tables())
    write_rois(path, chain.from_iterable(block_outlines), context.time_index, is_2d)


OUTPUTS = [Output("_rois.zip", _is_requested, _write_nucleus_rois, {*FILTER_OPTIONS})]
