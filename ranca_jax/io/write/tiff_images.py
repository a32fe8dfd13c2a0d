"""Write nucleus labels, cell labels and probabilities as TIFF."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from ranca_jax.io.read.tiff import RESULT_SOFTWARE_TAG
from ranca_jax.io.write.output import ImageResults, Output, WriteContext, assemble_probabilities
from ranca_jax.measurement.nuclei import Spacing
from ranca_jax.options import FILTER_OPTIONS

_MIN_VOXELS_FOR_THREADS = 2**22


def write_tiff_planes(
    path: Path | IO[bytes],
    planes: np.ndarray | Iterator[np.ndarray],
    axis_sizes: Mapping[str, int],
    dtype: np.dtype,
    voxel_um: Spacing | None,
    is_result: bool,
    time_step_s: float | None = None,
) -> None:
    """Write an ImageJ TIFF, or an OME-TIFF if ImageJ lacks the dtype, as for 32-bit label ids.

    Args:
        path, voxel_um, is_result: As for `write_tiff`.
        planes: The full array, or an iterator over its (y, x) planes.
        axis_sizes: The length of each axis by its letter, in the order TZCYX.
        dtype: The type of the planes.
        time_step_s: The interval between time points in seconds, or None if it is unknown.
    """
    is_imagej = dtype.char in "BHhf"
    is_ome = not is_imagej and (dtype.itemsize < 8 or dtype.kind == "f")
    metadata: dict[str, Any] = {"axes": "".join(axis_sizes)}
    tags: dict[str, Any] = {"software": RESULT_SOFTWARE_TAG} if is_result else {}
    if voxel_um and is_ome:
        metadata |= {
            f"PhysicalSize{axis}": size_um for axis, size_um in zip("ZYX", voxel_um, strict=True)
        }
    elif voxel_um:
        metadata |= {"unit": "um", "spacing": voxel_um[0]}
        tags |= {"resolution": (1 / voxel_um[2], 1 / voxel_um[1])}
    if time_step_s:
        metadata["TimeIncrement" if is_ome else "finterval"] = time_step_s
    tifffile.imwrite(
        path,
        planes,
        shape=tuple(axis_sizes.values()),
        dtype=dtype,
        imagej=is_imagej,
        ome=is_ome,
        photometric="minisblack",
        metadata=metadata,
        compression="zlib",
        compressionargs={"level": 1},
        maxworkers=1 if math.prod(axis_sizes.values()) < _MIN_VOXELS_FOR_THREADS else None,
        **tags,
    )


def write_tiff(
    path: Path | IO[bytes], volume: np.ndarray, voxel_um: Spacing | None, is_result: bool = False
) -> None:
    """Write `volume` as a TIFF, in 16 bits if its values are integers that fit.

    Args:
        path: The file or binary stream to write.
        volume: A (z, y, x) or (z, channel, y, x) array. A z axis of length 1 is dropped.
        voxel_um: The (z, y, x) voxel size in micrometres, or None if it is unknown.
        is_result: Whether to tag the file as an output, so that no run takes it for an input.
    """
    if (
        volume.dtype.kind == "i"
        and volume.itemsize > 2
        and 0 <= volume.min() <= volume.max() < 2**16
    ):
        volume = volume.astype(np.uint16)
    sizes = dict(zip("ZYX" if volume.ndim == 3 else "ZCYX", volume.shape, strict=True))
    if len(volume) == 1:
        volume = volume[0]
        del sizes["Z"]
    write_tiff_planes(path, volume, sizes, volume.dtype, voxel_um, is_result)


def _write_nucleus_labels(path: Path, results: ImageResults, context: WriteContext) -> None:
    write_tiff(path, results.nuclei.rasterize(), context.voxel_um, is_result=True)


def _write_cell_labels(path: Path, results: ImageResults, context: WriteContext) -> None:
    write_tiff(path, results.cells.rasterize(), context.voxel_um, is_result=True)


def _write_probabilities(path: Path, results: ImageResults, context: WriteContext) -> None:
    probabilities = assemble_probabilities(results.probabilities, results.nuclei.shape)
    write_tiff(path, probabilities.swapaxes(0, 1), context.voxel_um, is_result=True)


LABELS = Output(
    "_labels.tif",
    lambda request: request.fits_in_memory and request.options.labels,
    _write_nucleus_labels,
    {*FILTER_OPTIONS},
)
OUTPUTS = [
    LABELS,
    Output(
        "_cells.tif",
        lambda request: request.fits_in_memory and request.options.expand,
        _write_cell_labels,
        {*FILTER_OPTIONS, "expand"},
    ),
    Output(
        "_probabilities.tif",
        lambda request: request.fits_in_memory and request.options.probabilities,
        _write_probabilities,
        set(),
    ),
]
