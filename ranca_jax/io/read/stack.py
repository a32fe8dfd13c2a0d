"""Assembly of a directory of planes into one volume, by the numbers in the file names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import ImageSource, stack_sources
from ranca_jax.io.read.formats import read_image_sources

_NUMBER_PATTERN = re.compile(r"(\d+)")
_CHANNEL_PREFIX_PATTERN = re.compile(r"(?<![a-z])(c|ch|channel|w)[ _-]?$|filter$", re.IGNORECASE)
_TERASTITCHER_PATTERN = re.compile(r"\d{6}_\d{6}_\d{6}")  # the stage position, in units of 0.1 um
# Some microscopes number planes by their rounded position. Steps of at least this size may
# therefore vary by 1 without a plane being missing.
_MIN_ROUNDED_STEP = 3


def parse_file_numbers(paths: Sequence[Path]) -> tuple[list[int], list[int]]:
    """Return the channel number of each file, and the plane number of each file."""
    # Even indices hold text, and odd indices hold digits.
    split_names = [_NUMBER_PATTERN.split(path.stem) for path in paths]
    first_tokens = split_names[0]
    for path, tokens in zip(paths, split_names, strict=True):
        if tokens[::2] != first_tokens[::2]:
            raise RancaError(
                f"{path} is not named like {paths[0].name}: with --stack, file names may differ "
                "only in their numbers; move other files out of the directory"
            )
    varying_numbers = {
        index: numbers
        for index in range(1, len(first_tokens), 2)
        if len(set(numbers := tuple(int(tokens[index]) for tokens in split_names))) > 1
    }
    channel_series = {
        numbers
        for index, numbers in varying_numbers.items()
        if _CHANNEL_PREFIX_PATTERN.search(first_tokens[index - 1])
    }
    plane_series = set(varying_numbers.values()) - channel_series
    if len(channel_series) > 1 or len(plane_series) > 1:
        raise RancaError(
            f"several numbers vary in names such as {paths[0]}: a stack may vary only in z and in "
            "a channel with the prefix C or ch; describe tiles or time points with --pattern, "
            "or give each a directory"
        )
    zeros = (0,) * len(paths)
    return list(next(iter(channel_series), zeros)), list(next(iter(plane_series), zeros))


def read_plane(path: Path) -> ImageSource:
    """Open the file at `path`. Raise RancaError unless it contains exactly one plane."""
    source, *other_sources = read_image_sources(path)
    axis_lengths = zip(source.axes, source.array.shape, strict=True)
    if other_sources or any(length > 1 and axis not in "YXSC" for axis, length in axis_lengths):
        raise RancaError(f"{path} has more than one plane, but --stack requires one plane per file")
    return replace(source, axes=source.axes.replace("Z", "?").replace("T", "?"))


def find_missing_plane(plane_numbers: Sequence[int]) -> int | None:
    """Return the first gap in the sorted `plane_numbers`, or None if they are evenly spaced."""
    if not len(steps := np.diff(plane_numbers)):
        return None
    min_step = int(steps.min())
    gaps = np.flatnonzero(steps > min_step + (min_step >= _MIN_ROUNDED_STEP))
    return plane_numbers[gaps[0]] + min_step if len(gaps) else None


def add_position_z_step(
    source: ImageSource, path: Path, plane_numbers: Sequence[int]
) -> ImageSource:
    """Give `source` the z step of `plane_numbers`, if `path` is named by its stage position."""
    is_position = _TERASTITCHER_PATTERN.fullmatch(path.stem)
    if source.voxel_um[0] or len(plane_numbers) < 2 or not is_position:
        return source
    if int(path.stem[-6:]) not in plane_numbers:  # a manifest has renumbered the planes
        return source
    step_um = (plane_numbers[-1] - plane_numbers[0]) / (len(plane_numbers) - 1) / 10
    return replace(source, voxel_um=(step_um, *source.voxel_um[1:]))


def check_series_complete(
    directory: Path, sources: Iterable[ImageSource], plane_numbers: Sequence[int]
) -> None:
    """Raise RancaError if the metadata of `sources` declares more planes than `plane_numbers`."""
    declared_count = max(source.series_plane_count for source in sources)
    if declared_count > len(plane_numbers):
        missing_number = plane_numbers[0] - 1 if plane_numbers[0] > 1 else plane_numbers[-1] + 1
        raise RancaError(
            f"{directory}: plane {missing_number} is missing; the metadata declares "
            f"{declared_count} planes, but only {len(plane_numbers)} exist"
        )


def read_stack(directory: Path, paths: Sequence[Path]) -> ImageSource:
    """Combine single-plane files into a lazy volume.

    Args:
        directory: The files' directory, for error messages.
        paths: The files, whose names differ only in a plane number and a channel number.

    Returns:
        A source with a Z axis, and with a C axis if the names have several channel numbers.
    """
    file_channels, file_planes = parse_file_numbers(paths)
    path_by_key = dict(zip(zip(file_channels, file_planes, strict=True), paths, strict=True))
    if len(path_by_key) < len(paths):
        duplicate = next(path for path in paths if path not in set(path_by_key.values()))
        raise RancaError(f"{duplicate} has the same plane number as another file: remove one")
    plane_numbers = sorted(set(file_planes))
    channel_numbers = sorted(set(file_channels))
    if (missing_number := find_missing_plane(plane_numbers)) is not None:
        raise RancaError(f"{directory}: plane {missing_number} is missing")
    for channel, z in product(channel_numbers, plane_numbers):
        if (channel, z) not in path_by_key:
            channel_text = f" of channel {channel}" if len(channel_numbers) > 1 else ""
            raise RancaError(f"{directory}: plane {z}{channel_text} is missing")
    sources = {key: read_plane(path) for key, path in path_by_key.items()}
    first_array = sources[channel_numbers[0], plane_numbers[0]].array
    for key, source in sources.items():
        if (source.array.shape, source.array.dtype) != (first_array.shape, first_array.dtype):
            raise RancaError(
                f"{path_by_key[key]} is {source.array.shape} {source.array.dtype}, but the stack's "
                f"first plane is {first_array.shape} {first_array.dtype}: all planes must match"
            )
    check_series_complete(directory, sources.values(), plane_numbers)
    volumes = [
        stack_sources([sources[channel, z] for z in plane_numbers], "Z")
        for channel in channel_numbers
    ]
    names = tuple(f"C{channel:02}" for channel in channel_numbers)
    stack = (
        volumes[0] if len(volumes) == 1 else replace(stack_sources(volumes, "C"), channels=names)
    )
    return add_position_z_step(stack, paths[0], plane_numbers)
