"""Readers for HDF5 volumes: Imaris, and BigDataViewer with its XML file."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import (
    UNKNOWN_VOXEL_SIZE,
    ArrayKey,
    ImageSource,
    VoxelSize,
    check_size,
    create_file_array,
    stack_sources,
    to_micrometres,
)


def _open_hdf5(path: Path) -> Any:
    import h5py
    import hdf5plugin  # noqa: F401 - registers LZ4 and other filters

    return h5py.File(path, "r", locking=False)


def _read_dataset(
    path: Path, dataset_name: str, shape: tuple[int, ...], dtype: np.dtype, key: ArrayKey
) -> np.ndarray:
    # Clip the slices to `shape`, because Imaris pads its datasets beyond the image.
    key = tuple(
        slice(*axis_key.indices(length)) if isinstance(axis_key, slice) else axis_key
        for axis_key, length in zip(key, shape, strict=True)
    )
    with _open_hdf5(path) as file:
        return np.asarray(file[dataset_name][key]).astype(dtype, copy=False)


def _create_dataset_source(
    path: Path, dataset: Any, shape: tuple[int, ...], dtype: np.dtype
) -> ImageSource:
    check_size(path, shape, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)
    read = partial(_read_dataset, path, dataset.name, shape, dtype)
    return ImageSource(create_file_array(path, shape, dtype, read), "ZYX")


def _read_text_attribute(node: Any, name: str) -> str:
    return np.asarray(node.attrs.get(name, b"")).tobytes().decode("latin-1").strip("\0")


def _create_imaris_source(path: Path, info_group: Any, level_group: Any) -> ImageSource:
    get_attribute = partial(_read_text_attribute, info_group["Image"])
    shape = tuple(int(get_attribute(axis)) for axis in "ZYX")
    extents = (
        float(get_attribute(f"ExtMax{axis}") or 0) - float(get_attribute(f"ExtMin{axis}") or 0)
        for axis in "210"
    )
    unit = get_attribute("Unit") or "um"
    z, y, x = (
        to_micrometres(abs(extent) / length, unit)
        for extent, length in zip(extents, shape, strict=True)
    )
    channel_keys = [f"Channel {index}" for index in range(len(level_group["TimePoint 0"]))]
    time_points = []
    for time in range(len(level_group)):
        datasets = [level_group[f"TimePoint {time}/{key}/Data"] for key in channel_keys]
        volumes = [_create_dataset_source(path, data, shape, data.dtype) for data in datasets]
        time_points.append(stack_sources(volumes, "C"))
    channel_names = tuple(
        _read_text_attribute(info_group.get(key, info_group), "Name") for key in channel_keys
    )
    return replace(stack_sources(time_points, "T"), voxel_um=(z, y, x), channels=channel_names)


def read_imaris(path: Path) -> list[ImageSource]:
    """Return a full-resolution source for each image in the Imaris file at `path`."""
    with _open_hdf5(path) as file:
        suffixes = sorted(
            (match[1] for name in file if (match := re.fullmatch(r"DataSet(\d*)", name))),
            key=lambda suffix: int(suffix or 0),
        )
        if not suffixes:
            raise RancaError(f"{path} is not an Imaris image: it has no DataSet group")
        return [
            _create_imaris_source(
                path, file[f"DataSetInfo{suffix}"], file[f"DataSet{suffix}/ResolutionLevel 0"]
            )
            for suffix in suffixes
        ]


class ViewSetup(NamedTuple):
    """One channel of one BigDataViewer view."""

    view: str = ""  # the tile, angle and illumination
    channel: str = ""
    voxel_um: VoxelSize = UNKNOWN_VOXEL_SIZE


def parse_view_setups(root: ElementTree.Element) -> dict[int, ViewSetup]:
    """Return the view setups under the `root` of a BigDataViewer XML file, by id."""
    channel_names = {
        element.findtext("id"): element.findtext("name", "")
        for element in root.iterfind(".//Attributes/Channel")
    }
    setups = {}
    for element in root.iterfind(".//ViewSetup"):
        attributes = {child.tag: child.text for child in element.iterfind("attributes/*")}
        sizes = element.findtext("voxelSize/size", "0 0 0").split()
        unit = element.findtext("voxelSize/unit")
        x, y, z = (to_micrometres(float(size), unit) for size in sizes)
        channel = channel_names.get(attributes.pop("channel", None), "")
        view = ", ".join(f"{name} {value}" for name, value in attributes.items())
        setups[int(element.findtext("id", ""))] = ViewSetup(view, channel, (z, y, x))
    return setups


def read_big_data_viewer(path: Path) -> list[ImageSource]:
    """Return a source for each tile, angle and illumination of a BigDataViewer data set.

    `path` is the .h5 file or the .xml file. Without the XML file, every setup is a channel.
    """
    xml_path = path.with_suffix(".xml")
    hdf5_path = path.with_suffix(".h5") if path.suffix == ".xml" else path
    setups_by_id = (
        parse_view_setups(ElementTree.parse(xml_path).getroot()) if xml_path.is_file() else {}
    )
    setups_by_view: dict[str, dict[str, ViewSetup]] = defaultdict(dict)
    with _open_hdf5(hdf5_path) as file:
        time_keys = sorted(key for key in file if re.fullmatch(r"t\d{5}", key))
        if not time_keys:
            raise RancaError(f"{hdf5_path} is not a BigDataViewer file: it has no group t00000")
        for setup_key in sorted(file[time_keys[0]], key=lambda key: int(key[1:])):
            setup = setups_by_id.get(int(setup_key[1:]), ViewSetup())
            setups_by_view[setup.view][setup_key] = setup

        def create_volume(time_key: str, setup_key: str) -> ImageSource:
            dataset = file[f"{time_key}/{setup_key}/0/cells"]
            # Java has no unsigned types, so uint16 intensities are stored as int16.
            dtype = np.dtype("u2") if dataset.dtype == "i2" else dataset.dtype
            return _create_dataset_source(hdf5_path, dataset, dataset.shape, dtype)

        def create_view(view: str, setups: dict[str, ViewSetup]) -> ImageSource:
            time_points = [
                stack_sources([create_volume(time_key, setup_key) for setup_key in setups], "C")
                for time_key in time_keys
            ]
            return replace(
                stack_sources(time_points, "T"),
                voxel_um=next(iter(setups.values())).voxel_um,
                channels=tuple(setup.channel for setup in setups.values()),
                scene=view,
            )

        return [create_view(view, setups) for view, setups in setups_by_view.items()]
