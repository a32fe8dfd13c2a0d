"""Assembly of a field of view that is stored as one file per channel, plane and time point."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import (
    Array,
    ArrayKey,
    FileArray,
    ImageSource,
    create_file_array,
    stack_sources,
)
from ranca_jax.io.names import NO_CHANNEL, Channel
from ranca_jax.io.read.formats import read_image_sources
from ranca_jax.io.read.stack import add_position_z_step, check_series_complete, find_missing_plane

_NO_GROUP_HINT = "to process each file separately, pass --no-group"


class FieldFile(NamedTuple):
    """One file of a field of view."""

    path: Path
    channel: Channel
    z: int
    time: int


def _read_max_color(array: Array, color_axis: int, key: ArrayKey) -> np.ndarray:
    """Read the maximum of red, green and blue, or the gray value. Alpha is ignored."""
    colors = [
        array[(*key[:color_axis], index, *key[color_axis:])]
        for index in range(min(array.shape[color_axis], 3))
    ]
    return np.max(colors, axis=0) if len(colors) > 2 else colors[0]


def _read_field_file(file: FieldFile) -> ImageSource:
    """Open one file of a field as grayscale, since any color is only a display tint."""
    path = file.path
    source, *other_sources = read_image_sources(path)
    if other_sources or (file.channel != NO_CHANNEL and source.axis_sizes.get("C", 1) > 1):
        raise RancaError(
            f"{path} is named like one channel of a field, but has several channels or scenes: "
            f"{_NO_GROUP_HINT}"
        )
    if "S" in source.axes:
        color_axis = source.axes.index("S")
        array = source.array
        shape = array.shape[:color_axis] + array.shape[color_axis + 1 :]
        read = partial(_read_max_color, array, color_axis)
        gray_array = create_file_array(path, shape, array.dtype, read)
        source = replace(source, array=gray_array, axes=source.axes.replace("S", ""))
    axis_lengths = zip(source.axes, source.array.shape, strict=True)
    axes = "".join(axis if length > 1 or axis in "YX" else "?" for axis, length in axis_lengths)
    return replace(source, axes=axes)


def _raise_missing_file(message: str, key: ArrayKey) -> np.ndarray:
    raise RancaError(message)


def _list_no_files(key: ArrayKey) -> list[Path]:
    return []


def _stack_if_several(sources: list[ImageSource], axis: str) -> ImageSource:
    return stack_sources(sources, axis) if len(sources) > 1 else sources[0]


def _infer_plane_numbers(files: Sequence[FieldFile]) -> list[int]:
    """Return the evenly spaced plane numbers that `files` span, including missing ones."""
    numbers = sorted({file.z for file in files})
    if find_missing_plane(numbers) is None:
        return numbers
    step = int(np.gcd.reduce(np.diff(numbers)))
    return list(range(numbers[0], numbers[-1] + 1, step)[: len(files) + 1])


def read_field(
    field_path: Path, files: Sequence[FieldFile], channels: Sequence[Channel]
) -> ImageSource:
    """Combine the files of one field into a lazy source.

    A missing file raises RancaError only when it is read, because a bright-field channel is often
    acquired in one plane only.

    Args:
        field_path: The field's directory joined with its name, for error messages.
        files: The field's files.
        channels: The channels of all the fields in the directory, so that a channel has the same
            index in every field.

    Returns:
        A source with T, C and Z axes where there are several time points, channels or planes.
    """
    sources = {(file.time, file.channel, file.z): _read_field_file(file) for file in files}
    first = next(iter(sources.values()))
    for file, source in zip(files, sources.values(), strict=True):
        if (source.axes, source.array.shape) != (first.axes, first.array.shape):
            raise RancaError(
                f"{file.path} has shape {source.array.shape}, but {files[0].path.name} has "
                f"{first.array.shape}: {_NO_GROUP_HINT}"
            )
    times = sorted({file.time for file in files})
    plane_numbers = _infer_plane_numbers(files)
    check_series_complete(field_path.parent, sources.values(), plane_numbers)

    def get_plane(time: int, channel: Channel, z: int) -> ImageSource:
        position = f"plane {z} " * (len(plane_numbers) > 1) + f"time {time} " * (len(times) > 1)
        channel_text = f"channel {channel[1]}" if channel[1] else "of the series"
        message = f"{field_path}: the file for {position}{channel_text} is missing"
        read = partial(_raise_missing_file, message)
        return sources.get((time, channel, z)) or replace(
            first, array=FileArray(first.array.shape, first.array.dtype, read, _list_no_files)
        )

    def stack_time_point(time: int) -> ImageSource:
        volumes = [
            _stack_if_several([get_plane(time, channel, z) for z in plane_numbers], "Z")
            for channel in channels
        ]
        return _stack_if_several(volumes, "C")

    field = _stack_if_several([stack_time_point(time) for time in times], "T")
    field = add_position_z_step(field, files[0].path, plane_numbers)
    if not channels[0][1]:
        return field
    stains = {channel: "".join(source.channels) for (_, channel, _), source in sources.items()}
    return replace(
        field,
        channels=tuple(name for _, name in channels),
        stains=tuple(stains.get(channel, "") for channel in channels),
    )
