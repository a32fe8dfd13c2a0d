"""Readers for Zeiss CZI, Nikon ND2 and Leica LIF, which require the optional `vendor` extra."""

import importlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import (
    UNKNOWN_VOXEL_SIZE,
    ArrayKey,
    ImageSource,
    check_size,
    create_file_array,
    read_by_planes,
    to_micrometres,
    to_seconds,
)
from ranca_jax.io.read.handles import open_cached

_LIF_AXIS_LETTERS = {"λ": "C", "Λ": "C", "M": "P"}  # a spectral scan's wavelengths are channels
_CZI_DIMENSIONS_XPATH = ".//Information/Image/Dimensions"
_FILE_CLASSES = {  # the module and class name, by suffix
    ".czi": ("czifile", "CziFile"),
    ".nd2": ("nd2", "ND2File"),
    ".lif": ("liffile", "LifFile"),
}


def _open_vendor_file(path: Path) -> AbstractContextManager[Any]:
    module_name, class_name = _FILE_CLASSES[path.suffix.lower()]
    try:
        return open_cached(path, getattr(importlib.import_module(module_name), class_name))
    except ImportError:
        raise RancaError(
            f'{path} requires the "vendor" extra: in the ranca-jax directory, '
            'run pip install ".[vendor]"'
        ) from None


def _get_axis_letters(axis_names: Iterable[str]) -> str:
    return "".join(name if name in tuple("TCZYXSP") else "?" for name in axis_names)


def _index_czi_tiles(scene: Any) -> tuple[list[str], dict[tuple[int, ...], list[int]]]:
    """Return the axes that select a plane, and the tile indices by plane coordinates.

    Without this index, czifile would search all the tiles on every read.
    """
    axes = sorted({axis for tile in scene.directory_entries for axis in tile.dims} - set("YXS"))
    tiles_by_plane = defaultdict(list)
    for tile_index, tile in enumerate(scene.directory_entries):
        spans = zip(tile.dims, tile.start, tile.shape, strict=True)
        axis_ranges = {axis: range(start, start + length) for axis, start, length in spans}
        for coordinates in product(*(axis_ranges.get(axis, [0]) for axis in axes)):
            tiles_by_plane[coordinates].append(tile_index)
    return axes, dict(tiles_by_plane)


@dataclass(frozen=True)
class _CziSceneReader:
    """Reads the tiles of a scene as one mosaic, each at its recorded position."""

    path: Path
    scene_index: int
    bounding_box: tuple[int, int, int, int]  # x, y, width, height
    axis_coordinates: dict[str, list[int]]  # the coordinates that occur along each axis
    tiles_by_plane: dict[tuple[int, ...], list[int]]
    is_color: bool

    def read_plane(self, plane_index: tuple[int, ...], key: ArrayKey) -> np.ndarray:
        left, top, scene_width, scene_height = self.bounding_box
        rows = range(*key[0].indices(scene_height))
        columns = range(*key[1].indices(scene_width))
        width = columns[-1] + 1 - columns[0]
        height = rows[-1] + 1 - rows[0]
        roi = (left + columns[0], top + rows[0], width, height)
        coordinates = {
            axis: values[index]
            for (axis, values), index in zip(
                self.axis_coordinates.items(), plane_index, strict=True
            )
        }
        tile_indices = self.tiles_by_plane.get(tuple(coordinates.values()), [])
        with _open_vendor_file(self.path) as file:
            scene = file.scenes[self.scene_index]
            if tiles := tuple(scene.directory_entries[index] for index in tile_indices):
                pixels = type(scene)(file, tiles)(roi=roi, **coordinates).asarray()
            else:  # an aborted acquisition lacks its last planes
                pixels = np.zeros((height, width, 3), np.uint8)
        pixels = pixels.reshape(height, width, -1)[:: rows.step, :: columns.step]
        return np.asarray(pixels[..., :3][..., key[2]] if self.is_color else pixels.max(2))


def _create_czi_source(path: Path, scene_index: int, scene: Any, xml: Element) -> ImageSource:
    pixel_types = {tile.pixel_type for tile in scene.directory_entries}
    dtype = np.result_type(*(pixel_type.dtype for pixel_type in pixel_types))
    is_color = all(pixel_type.samples > 1 for pixel_type in pixel_types)
    axes, tiles_by_plane = _index_czi_tiles(scene)
    axis_coordinates = {
        axis: sorted({coordinates[index] for coordinates in tiles_by_plane})
        for index, axis in enumerate(axes)
    }
    *_, width, height = scene.bbox
    shape = (*map(len, axis_coordinates.values()), height, width, *[3] * is_color)
    check_size(path, shape)
    reader = _CziSceneReader(
        path, scene_index, scene.bbox, axis_coordinates, tiles_by_plane, is_color
    )
    read = partial(read_by_planes, shape, len(axes), reader.read_plane)
    steps_m = (xml.findtext(f'.//Scaling/Items/Distance[@Id="{axis}"]/Value') for axis in "ZYX")
    z, y, x = (to_micrometres(step_m, "m") for step_m in steps_m)
    channel_elements = xml.findall(f"{_CZI_DIMENSIONS_XPATH}/Channels/Channel")
    scene_elements = xml.findall(f'{_CZI_DIMENSIONS_XPATH}/S/Scenes/Scene[@Index="{scene_index}"]')
    return ImageSource(
        create_file_array(path, shape, dtype, read),
        _get_axis_letters(axes) + "YX" + "S" * is_color,
        voxel_um=(z, y, x),
        channels=tuple(
            channel_elements[index].get("Name", "")
            for index in axis_coordinates.get("C", [0])
            if index < len(channel_elements)
        ),
        scene="".join(element.get("Name", "") for element in scene_elements),
    )


def read_czi(path: Path) -> list[ImageSource]:
    """Return a source for each scene of the CZI file at `path`."""
    with _open_vendor_file(path) as file:
        xml = Element("") if file.xml_element is None else file.xml_element
        return [_create_czi_source(path, index, scene, xml) for index, scene in file.scenes.items()]


def _read_nd2_frame(
    path: Path, loop_sizes: dict[str, int], position: int, index: tuple[int, ...], key: ArrayKey
) -> np.ndarray:
    """Read a frame at `position`. `index` has an entry for each acquisition loop except P."""
    remaining_indices = iter(index)
    indices = [position if axis == "P" else next(remaining_indices) for axis in loop_sizes]
    frame_index = int(np.ravel_multi_index(indices, tuple(loop_sizes.values()))) if indices else 0
    with _open_vendor_file(path) as file:
        return np.array(file.read_frame(frame_index)[key])


def read_nd2(path: Path) -> list[ImageSource]:
    """Return a source for each stage position of the ND2 file at `path`.

    Positions are identified by index, because their names need not be unique.
    """
    with _open_vendor_file(path) as file:
        sizes = dict(file.sizes)
        dtype = file.dtype
        channels = [] if file.is_legacy else file.metadata.channels or []
        position_loops = [loop for loop in file.experiment if loop.type == "XYPosLoop"]
        time_loops = [loop.parameters for loop in file.experiment if loop.type == "TimeLoop"]
    period_ms = next((loop.periodDiff.avg or loop.periodMs for loop in time_loops), None)
    voxel_um = UNKNOWN_VOXEL_SIZE
    if channels:
        volume = channels[0].volume
        calibrations = zip(volume.axesCalibration, volume.axesCalibrated, strict=True)
        x, y, z = (to_micrometres(size * is_valid, "um") for size, is_valid in calibrations)
        voxel_um = (z, y, x)
    points = [point for loop in position_loops for point in loop.parameters.points]
    loop_sizes = {axis: size for axis, size in sizes.items() if axis not in "CYXS"}
    position_count = sizes.pop("P", 1)
    shape = tuple(sizes.values())
    check_size(path, shape, sizes["Y"] * sizes["X"] * dtype.itemsize)

    def create_source(position: int) -> ImageSource:
        point = points[position] if position < len(points) else None
        read_frame = partial(_read_nd2_frame, path, loop_sizes, position)
        read = partial(read_by_planes, shape, len(loop_sizes.keys() - {"P"}), read_frame)
        return ImageSource(
            create_file_array(path, shape, dtype, read),
            _get_axis_letters(sizes),
            voxel_um,
            channels=tuple(channel.channel.name for channel in channels),
            scene=(point and point.name) or "",
            decodes_full_planes=True,
            stage_position_um=point and tuple(point.stagePositionUm)[::-1],
            time_step_s=to_seconds(period_ms, "ms"),
        )

    return [create_source(position) for position in range(position_count)]


def _read_lif_image(path: Path, image_index: int, key: ArrayKey) -> np.ndarray:
    with _open_vendor_file(path) as file:
        return np.array(file.images[image_index].asarray(out="memmap")[key])


def read_lif(path: Path) -> list[ImageSource]:
    """Return a source for each image of the LIF file at `path`."""
    sources = []
    with _open_vendor_file(path) as file:
        for image_index, image in enumerate(file.images):
            check_size(path, image.shape)
            steps_m = {
                axis: abs(coordinates[1] - coordinates[0])
                for axis, coordinates in image.coords.items()
                if axis in "ZYX"
            }
            z, y, x = (to_micrometres(steps_m.get(axis), "m") for axis in "ZYX")
            read = partial(_read_lif_image, path, image_index)
            array = create_file_array(path, image.shape, image.dtype, read)
            axes = _get_axis_letters(_LIF_AXIS_LETTERS.get(axis, axis) for axis in image.dims)
            channels = tuple(map(str, image.coords.get("C", ())))
            times_s = image.coords.get("T", ())
            step_s = to_seconds(float(times_s[1] - times_s[0]), "s") if len(times_s) > 1 else None
            sources.append(
                ImageSource(array, axes, (z, y, x), channels, image.name, time_step_s=step_s)
            )
    return sources
