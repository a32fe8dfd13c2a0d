"""Segmenting an image layer, or the part of it that is in view, into a result directory."""

import math
import re
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ranca_jax
from ranca_jax.blockwise.input_image import IN_MEMORY_VOXELS
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box, get_box_origin, get_box_shape
from ranca_jax.napari_plugin.layers import LayerData, build_nuclei_layer, open_image, open_session
from ranca_jax.progress import ProgressCallback
from ranca_jax.results.directory import ResultDirectory

_VIEW_DEPTH = 48  # in planes
_MAX_BYTES = 2**28  # a result directory keeps a copy of an array up to this size


class Scope(Enum):
    LAYER = "Whole layer"
    VIEW = "View"
    PLANE = "View, this plane only"


class Selection(NamedTuple):
    """A box of a layer's full resolution, with what is needed to place its labels."""

    name: str
    array: Any
    box: Box  # with a slice for each axis of the layer
    voxel_um: tuple[float, ...] | None
    transform: dict[str, Any]


def _select_box(layer: Any, dims: Any, scope: Scope) -> Box:
    """Return the box in `scope`. Axes before the last three keep their current index."""
    shape = np.array(layer.level_shapes[0][: layer.ndim])
    current = np.rint(layer.world_to_data(dims.point)).astype(int).clip(0, shape - 1)
    starts = current.copy()
    stops = current + 1
    if scope is Scope.LAYER or dims.ndisplay == 3:
        starts[-3:] = 0
        stops[-3:] = shape[-3:]
    else:
        if scope is Scope.VIEW:
            starts[-3:] -= _VIEW_DEPTH // 2
            stops[-3:] += _VIEW_DEPTH // 2 - 1
        axes = [axis - (dims.ndim - layer.ndim) for axis in dims.displayed]
        factors = layer.downsample_factors[layer.data_level][: layer.ndim]
        starts[axes] = (layer.corner_pixels[0] * factors)[axes]
        stops[axes] = np.ceil((layer.corner_pixels[1] + 1) * factors)[axes]
    return tuple(
        map(slice, starts.clip(0).tolist(), np.minimum(stops, shape).tolist(), strict=True)
    )


def _get_voxel_size(layer: Any, ndim: int) -> tuple[float, ...] | None:
    """Return the scale in micrometres. A scale without a unit of length is taken to be in them."""
    sizes = [abs(step) * unit for step, unit in zip(layer.scale, layer.units, strict=True)][-ndim:]
    if all(size.check("[length]") for size in sizes):
        return tuple(float(size.m_as("um")) for size in sizes)
    magnitudes = tuple(float(size.magnitude) for size in sizes)
    return None if set(magnitudes) == {1} else magnitudes


def select_voxels(layer: Any, dims: Any, scope: Scope) -> Selection:
    """Return the part of the image `layer` that `scope` names, given the viewer's `dims`."""
    box = _select_box(layer, dims, scope)
    shape = get_box_shape(box)
    if layer.rgb or min(shape[-2:]) < 2 or math.prod(shape[:-3]) > 1:
        raise RancaError(
            f"cannot segment the box of shape {shape} of {layer.name}: select a layer with one "
            "channel, and bring its last two axes into view"
        )
    max_voxel_count = min(_MAX_BYTES // np.dtype(layer.dtype).itemsize, IN_MEMORY_VOXELS)
    if math.prod(shape) > max_voxel_count:
        raise RancaError(
            f"{math.prod(shape):,} voxels of {layer.name} exceed the limit of "
            f"{max_voxel_count:,}: zoom in and segment the view, or run `ranca segment`"
        )
    origin = get_box_origin(box)
    transform = {
        name: getattr(layer, name) for name in ("scale", "rotate", "shear", "units", "axis_labels")
    }
    transform |= {
        "affine": layer.affine.affine_matrix,
        "translate": layer.affine.inverse(layer.data_to_world(origin)),
    }
    name = re.sub(r"[^\w-]+", "_", layer.name) + ("" if scope is Scope.LAYER else "_view")
    voxel_um = _get_voxel_size(layer, 3 if math.prod(shape[:-2]) > 1 else 2)
    return Selection(
        name, layer.data[0] if layer.multiscale else layer.data, box, voxel_um, transform
    )


def segment_selection(
    selection: Selection, output_directory: Path, progress: ProgressCallback, **options: Any
) -> LayerData:
    """Add `selection` to a result directory under an unused name, and return its labels layer.

    `options` are further arguments of `segment_files`.
    """
    voxels = np.asarray(selection.array[selection.box])
    voxels = voxels.reshape(voxels.shape[-3 if math.prod(voxels.shape[:-2]) > 1 else -2 :])
    directory = ResultDirectory(output_directory)
    names = (selection.name + (f"_{number}" if number > 1 else "") for number in count(1))
    name = next(name for name in names if not directory.get_record_path(name).exists())
    [row] = ranca_jax.segment_files(
        {name: voxels}, directory.path, voxel_size=selection.voxel_um, progress=progress, **options
    )
    image = open_image(directory.path, row["name"])
    return build_nuclei_layer(open_session(image, selection.transform))
