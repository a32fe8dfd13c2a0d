"""Image sources for arrays: NumPy, Zarr, Dask and xarray."""

import re
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import Array, ImageSource, to_micrometres
from ranca_jax.io.read.zarr_stores import wrap_zarr_array

_AXIS_LETTERS = {
    **dict.fromkeys(["p", "position", "scene", "site", "fov"], "P"),
    **dict.fromkeys(["t", "time", "frame"], "T"),
    **dict.fromkeys(["c", "ch", "channel", "channels"], "C"),
    **dict.fromkeys(["z", "plane", "depth"], "Z"),
    **dict.fromkeys(["y", "row"], "Y"),
    **dict.fromkeys(["x", "col", "column"], "X"),
    **dict.fromkeys(["s", "rgb"], "S"),
}


def _get_step_um(coordinate: Any) -> float | None:
    """Return the step of evenly spaced xarray coordinates, in their `units` or else in um.

    A step of 1 without a unit counts pixels, so it gives None.
    """
    if coordinate is None or coordinate.size < 2 or coordinate.dtype.kind not in "iuf":
        return None
    steps = np.diff(coordinate.values.astype(float))
    step = abs(float(f"{steps.mean():.9g}"))
    unit = coordinate.attrs.get("units") or coordinate.attrs.get("unit")
    if not np.allclose(steps, steps.mean(), rtol=0.01, atol=0) or (step == 1 and not unit):
        return None
    return to_micrometres(step, unit or "um")


def _create_xarray_source(array: Any) -> ImageSource:
    letters = [_AXIS_LETTERS.get(str(name).lower(), "?") for name in array.dims]
    coordinates = {
        letter: array.coords[name]
        for letter, name in zip(letters, array.dims, strict=True)
        if name in array.coords
    }
    z, y, x = (_get_step_um(coordinates.get(letter)) for letter in "ZYX")
    channels = tuple(map(str, coordinates["C"].values)) if "C" in coordinates else ()
    return ImageSource(array.variable, "".join(letters), (z, y, x), channels)


def create_array_source(array: Array) -> ImageSource:
    """Wrap `array`, without reading it.

    An xarray's named dimensions, channel names and coordinates are used. Any other array is
    (y, x) or (z, y, x), unless an axis is short enough to be channels.
    """
    shape = array.shape
    if len(shape) < 2:
        raise RancaError(f"an image needs at least 2 dimensions, but the array has shape {shape}")
    dimension_names = getattr(array, "dims", ()) if hasattr(array, "coords") else ()
    if not all(re.fullmatch(r"dim_\d+", str(name)) for name in dimension_names):
        return _create_xarray_source(array)
    is_3d = len(shape) == 3 and min(shape) > 4
    return ImageSource(wrap_zarr_array(array), "ZYX" if is_3d else "?" * (len(shape) - 2) + "YX")
