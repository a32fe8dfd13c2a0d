"""Write the label images of a time series as one TYX or TZYX stack, without holding them all."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.geometry import drop_z_if_2d
from ranca_jax.io.image_source import FULL_BOX, CoordinateTransform, Volume
from ranca_jax.io.write.tiff_images import write_tiff_planes
from ranca_jax.io.write.zarr_images import create_time_series_array
from ranca_jax.measurement.nuclei import Spacing

_MAX_TIFF_VOXELS = 2**30  # an ImageJ TIFF holds 4 GB


def select_stack_suffix(volumes: Sequence[Volume]) -> str:
    """Return the end of the file name for a stack of `volumes`, which depends on its size."""
    is_tiff = len(volumes) * math.prod(volumes[0].shape) <= _MAX_TIFF_VOXELS
    return "_label_stack.tif" if is_tiff else "_label_stack.ome.zarr"


def write_label_stack(
    path: Path, volumes: Sequence[Volume], voxel_um: Spacing | None, time_step_s: float | None
) -> None:
    """Write a stack in which each nucleus has the id that it has in its time point's table.

    Args:
        path: The file to write. Its suffix is ".tif" or ".zarr".
        volumes: The labels of each time point.
        voxel_um: The (z, y, x) voxel size in micrometres, or None if it is unknown.
        time_step_s: The interval between time points in seconds, or None if it is unknown.
    """
    first = volumes[0]
    for volume in volumes:
        if volume.shape != first.shape:
            raise RancaError(
                f"{volume.name} has shape {volume.shape}, but {first.name} has {first.shape}: "
                "save the labels of all time points with the image's shape"
            )
    dtype = np.result_type(*(volume.dtype for volume in volumes))
    if path.suffix == ".tif":
        is_2d = first.shape[0] == 1
        shape = (len(volumes), *drop_z_if_2d(first.shape, is_2d))
        sizes = dict(zip("TYX" if is_2d else "TZYX", shape, strict=True))
        planes = (plane.astype(dtype) for volume in volumes for plane in volume[FULL_BOX])
        write_tiff_planes(path, planes, sizes, dtype, voxel_um, True, time_step_s)
        return
    unit = "micrometer" if voxel_um else None
    transform = first.source.placement or CoordinateTransform(
        voxel_um or (1.0,) * 3, (0.0,) * 3, (unit,) * 3
    )
    array = create_time_series_array(path, len(volumes), first.shape, dtype, transform, time_step_s)
    # The planes of a TIFF are decoded whole, so copy them whole.
    steps = (
        array.chunks[1],
        *(first.shape if first.source.decodes_full_planes else array.chunks)[-2:],
    )
    spans = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(first.shape, steps, strict=True)
    ]
    for (time, volume), box in product(enumerate(volumes), product(*spans)):
        array[time, *box] = volume[box]
