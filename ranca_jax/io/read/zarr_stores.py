"""The reader for OME-Zarr 0.4 and 0.5, and for plain Zarr arrays."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import (
    CoordinateTransform,
    ImageSource,
    check_size,
    stack_sources,
    to_micrometres,
    to_seconds,
)
from ranca_jax.io.names import MESOSPIM_REGEX, Channel, sort_channels
from ranca_jax.io.read.zarr_chunks import is_zarr, wrap_zarr_array
from ranca_jax.io.urls import RemotePath

__all__ = ["is_zarr", "read_zarr", "wrap_zarr_array"]

_MAX_CHUNK_WIDTH_PX = 4096  # with wider chunks, reading a crop decodes too much unused data


def _get_axis_letters(axis_names: Iterable[object]) -> str:
    upper_names = (str(name).upper() for name in axis_names)
    return "".join(name if name in tuple("TCZYX") else "?" for name in upper_names)


def _get_ome_axis_letters(axes: list[Any]) -> str:
    """Map OME axes to letters by type. Spatial axes not named z, y and x are mapped by order."""
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
    letters = list(_get_axis_letters(axis["name"] for axis in axes))
    spatial_indices = [index for index, axis in enumerate(axes) if axis.get("type") == "space"]
    if any(letters[index] not in "ZYX" for index in spatial_indices):
        for index, letter in zip(spatial_indices[::-1], "XYZ", strict=False):
            letters[index] = letter
    letter_by_type = {"channel": "C", "time": "T"}
    return "".join(
        letter_by_type.get(axis.get("type"), letter)
        for axis, letter in zip(axes, letters, strict=True)
    )


def _create_source(
    path: Path, array: Any, axes: str, coarse_levels: Sequence[Any] = (), **metadata: Any
) -> ImageSource:
    check_size(path, array.shape, math.prod(array.chunks) * array.dtype.itemsize)
    has_wide_chunks = "X" in axes and array.chunks[axes.index("X")] > _MAX_CHUNK_WIDTH_PX
    return ImageSource(
        wrap_zarr_array(array, coarse_levels), axes, decodes_full_planes=has_wide_chunks, **metadata
    )


def _compose_transforms(multiscale: dict[str, Any], axes: str) -> dict[str, tuple[Any, ...]]:
    """Return the scale, translation and unit of each axis of the full-resolution level."""
    scale = np.ones(len(axes))
    translation = np.zeros(len(axes))
    level_steps = multiscale["datasets"][0]["coordinateTransformations"]
    for step in level_steps + multiscale.get("coordinateTransformations", []):
        scale *= step.get("scale", 1)
        translation = translation * step.get("scale", 1) + step.get("translation", 0)
    units = [axis.get("unit") for axis in multiscale["axes"]]
    axis_values = zip(scale.tolist(), translation.tolist(), units, strict=True)
    return dict(zip(axes, axis_values, strict=True))


def _create_ome_source(path: Path, group: Any) -> ImageSource:
    attributes = group.attrs.get("ome", group.attrs)
    multiscale = attributes["multiscales"][0]
    axes = _get_ome_axis_letters(multiscale["axes"])
    values_by_axis = _compose_transforms(multiscale, axes)
    (time_step, _, time_unit), *spatial_values = (
        values_by_axis.get(axis, (1.0, 0.0, None)) for axis in "TZYX"
    )
    transform = CoordinateTransform(*zip(*spatial_values, strict=True))
    full_level, *coarse_levels = multiscale["datasets"]
    coarse_arrays = (group.get(level["path"]) for level in coarse_levels)
    channels = attributes.get("omero", {}).get("channels", [])
    return _create_source(
        path,
        group[full_level["path"]],
        axes,
        [array for array in coarse_arrays if array is not None],
        voxel_um=tuple(map(to_micrometres, transform.scale, transform.units, strict=True)),
        channels=tuple(channel.get("label", "") for channel in channels),
        scene=group.path,
        placement=transform,
        is_result="ranca-jax" in group.attrs,
        time_step_s=to_seconds(time_step, time_unit),
    )


def _iter_declared_members(group: Any) -> Iterator[tuple[str, Any]]:
    """Yield the subgroups that the metadata of `group` names: a web server cannot list them."""
    attributes = group.attrs.get("ome", group.attrs)
    wells = attributes.get("plate", {}).get("wells", [])
    entries = wells or attributes.get("well", {}).get("images", [])
    yield from ((entry["path"], group[entry["path"]]) for entry in entries)
    if not entries and "bioformats2raw.layout" in attributes:
        for name in map(str, count()):
            if (member := group.get(name)) is None:
                break
            yield name, member


def _find_image_groups(group: Any) -> list[Any]:
    """Return `group` if it is an image, or else its nested images, such as a plate's fields."""
    if "multiscales" in group.attrs.get("ome", group.attrs):
        return [group]
    members = sorted(
        group.groups() if group.store.supports_listing else _iter_declared_members(group),
        key=lambda member: [(len(name), name) for name in member[0].split("/")],
    )
    return [image_group for _, member in members for image_group in _find_image_groups(member)]


def _merge_mesospim_channels(sources: list[ImageSource]) -> list[ImageSource]:
    """Stack the channels of each tile, which a mesoSPIM writes as separate images."""
    tiles: dict[str, dict[Channel, ImageSource]] = defaultdict(dict)
    for source in sources:
        match = re.fullmatch(MESOSPIM_REGEX, source.scene.removesuffix(".ome.zarr"))
        if not match or "C" in source.axes:
            return sources
        tiles[match["name"] + match["name_suffix"]][int(match["number"]), match["channel"]] = source
    merged = []
    for name, sources_by_channel in tiles.items():
        if len({source.array.shape for source in sources_by_channel.values()}) > 1:
            return sources
        channels = sort_channels(sources_by_channel)
        tile = stack_sources([sources_by_channel[channel] for channel in channels], "C")
        merged.append(replace(tile, channels=tuple(text for _, text in channels), scene=name))
    return merged


def _open_remote_node(url: RemotePath) -> Any:
    import zarr

    from ranca_jax.io.read.remote_stores import RemoteStore

    store = RemoteStore(url)
    try:
        return zarr.open(store, mode="r")
    except FileNotFoundError, zarr.errors.NodeNotFoundError:
        if store.denied_errors:
            raise min(store.denied_errors, key=str) from None
        raise RancaError(
            f"{url} is not a Zarr store: check the URL, or download an image of any other format"
        ) from None


def read_zarr(path: Path) -> list[ImageSource]:
    """Return a source for the Zarr array at `path`, or for each OME image in the group there."""
    import zarr

    node: Any = (
        _open_remote_node(path)
        if isinstance(path, RemotePath)
        else zarr.open(path.resolve(), mode="r")
    )
    if isinstance(node, zarr.Array):
        axis_names: Any = getattr(node.metadata, "dimension_names", None)
        axis_names = axis_names or node.attrs.get("_ARRAY_DIMENSIONS")
        axes = _get_axis_letters(axis_names) if axis_names else "?" * (node.ndim - 2) + "YX"
        return [_create_source(path, node, axes)]
    if not (image_groups := _find_image_groups(node)):
        raise RancaError(
            f"{path} is a Zarr group with no OME image: pass the path of an array in it"
        )
    return _merge_mesospim_channels([_create_ome_source(path, group) for group in image_groups])
