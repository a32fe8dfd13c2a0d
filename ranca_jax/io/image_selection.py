"""Selection of the volumes to segment from a file's sources: axes, time point and channel."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.colors import COLOR_NAMES, extract_single_stain
from ranca_jax.io.image_source import ImageSource, Volume, check_size
from ranca_jax.io.integer_overflow import correct_overflow
from ranca_jax.io.names import NUCLEAR_STAIN_REGEX

_NUCLEAR_STAIN_PATTERN = re.compile(NUCLEAR_STAIN_REGEX, re.IGNORECASE)
_OVERFLOW_NOTE = (
    "the brightest values had wrapped round to negative numbers in int16, "
    "so the image was read as uint16"
)


@dataclass(frozen=True)
class ImageItem:
    """One scene at one time point and position, with all its channels."""

    source: ImageSource
    fixed_indices: dict[str, int]  # along the P and T axes
    source_name: str  # the file's path or the array's name
    suffix: str = ""  # distinguishes the output name from those of the file's other items

    @property
    def _channel_axis(self) -> str:
        sizes = self.source.axis_sizes
        return "S" if sizes.get("C", 1) == 1 and sizes.get("S", 1) > 2 else "C"

    @property
    def shape(self) -> tuple[int, ...]:
        """The (z, y, x) shape in voxels."""
        return Volume(self.source).shape

    @property
    def time_s(self) -> float | None:
        """The seconds since the first time point, or None if the interval is unknown."""
        step_s = self.source.time_step_s
        time = self.fixed_indices.get("T")
        return None if step_s is None or time is None else round(time * step_s, 6)

    @property
    def channels(self) -> tuple[str, ...]:
        """The name of each channel, or "" if it has none. An alpha channel is omitted."""
        if self._channel_axis == "S":
            return COLOR_NAMES
        channel_count = self.source.axis_sizes.get("C", 1)
        return (*self.source.channels, *[""] * channel_count)[:channel_count]

    def _find_channels(self, is_match: Callable[[str], object]) -> list[int]:
        """Return the channels whose name matches, or if there are none, whose stain matches."""
        by_name, by_stain = (
            [index for index, name in enumerate(names) if is_match(name)]
            for names in (self.channels, self.source.stains)
        )
        return by_name or by_stain

    def format_channels(self) -> str:
        """Return the channels' indices and names as text."""
        names = [
            f"{index} ({name})" if name else str(index) for index, name in enumerate(self.channels)
        ]
        return ", ".join(names if len(names) < 9 else [*names[:3], "...", names[-1]])

    def get_channel(self, channel: int | str) -> Volume:
        """Return the volume of `channel`: an index from 0, or a case-insensitive name."""
        requested = str(channel).strip().casefold()
        matches = [index for index in range(len(self.channels)) if str(index) == requested]
        matches = matches or self._find_channels(lambda name: name.casefold() == requested)
        if len(matches) != 1:
            raise RancaError(
                f"{self.source_name} has {len(matches) or 'no'} channels that match {channel!r}: "
                f"pass one of {self.format_channels()}"
            )
        fixed_indices = self.fixed_indices | {self._channel_axis: matches[0]}
        return Volume(self.source, fixed_indices, self.source_name)

    def select_nuclear_channel(self, channel: int | str | None) -> tuple[Volume, list[str]]:
        """Select the channel to segment.

        Args:
            channel: An index from 0 or a name. None infers it from the channel names or colors.

        Returns:
            The channel's volume, and notes for the summary on what was inferred.
        """
        volume, notes = self._find_nuclear_channel(channel)
        volume = correct_overflow(volume)
        return volume, [*notes, _OVERFLOW_NOTE] if volume.is_unsigned else notes

    def _find_nuclear_channel(self, channel: int | str | None) -> tuple[Volume, list[str]]:
        if self._channel_axis == "S":
            return self._select_stain_color(channel), []
        if channel is not None or len(self.channels) == 1:
            return self.get_channel(channel or 0), []
        matches = self._find_channels(_NUCLEAR_STAIN_PATTERN.search)
        if len(matches) == 1:
            note = f"took channel {self.channels[matches[0]]} as nuclear"
            return self.get_channel(matches[0]), [note]
        raise RancaError(
            f"{self.source_name} has channels {self.format_channels()}: "
            "select the nuclear channel with --channel"
        )

    def _select_stain_color(self, channel: int | str | None) -> Volume:
        """Return an RGB image's single stain, unless `channel` requests a different color."""
        requested = None if channel is None else self.get_channel(channel)
        color_volumes = [self.get_channel(index) for index in range(3)]
        try:
            stain = extract_single_stain(color_volumes, self.source_name)
        except RancaError:
            if requested is None:
                raise
            return requested
        if stain and (requested is None or requested.fixed_indices == stain.fixed_indices):
            return stain
        if requested is None:
            raise RancaError(
                f"{self.source_name} has more than one stain in {self.format_channels()}: "
                "select the nuclear channel with --channel"
            )
        return requested


def resolve_axes(source: ImageSource, axes: str | None, source_name: str) -> ImageSource:
    """Validate `source`, and return it with the user's `axes` or else those of its metadata."""
    shape = tuple(source.array.shape)
    check_size(source_name, shape)
    if source.is_mosaic:
        return source
    if np.dtype(source.array.dtype).kind not in "buif":
        raise RancaError(
            f"{source_name} has dtype {source.array.dtype}: intensities must be integers or floats"
        )
    # An axis of length 1 needs no letter.
    required_indices = [
        index for index, axis in enumerate(source.axes) if shape[index] > 1 or axis in "YX"
    ]
    squeezed_shape = tuple(shape[index] for index in required_indices)
    if axes is not None:
        indices = range(len(shape)) if len(axes) == len(shape) else required_indices
        if len(axes) != len(indices):
            raise RancaError(
                f"--axes {axes} does not fit {source_name}, whose shape is {squeezed_shape}: "
                "pass one letter for each axis"
            )
        letter_by_index = dict(zip(indices, axes, strict=True))
    else:
        letter_by_index = {index: source.axes[index] for index in required_indices}
    letters = "".join(letter_by_index.values())
    if not {"Y", "X"} <= set(letters) and "?" not in letters:
        raise RancaError(
            f"{source_name} has the axes {letters}, but segmentation requires both Y and X"
        )
    if "?" in letters or len(set(letters)) < len(letters):
        raise RancaError(
            f"{source_name} has shape {squeezed_shape} and ambiguous axes ({letters}): "
            "pass --axes, such as ZYX for planes, CYX for channels or TYX for time points"
        )
    return replace(
        source, axes="".join(letter_by_index.get(index, "?") for index in range(len(shape)))
    )


def iter_items_and_errors(
    sources: Sequence[ImageSource], axes: str | None, source_name: str
) -> Iterator[ImageItem | RancaError]:
    """Split a file's scenes by position and time point.

    Args:
        sources: The scenes of one file.
        axes: Axis letters that override the metadata, or None.
        source_name: The file's path or the array's name, for error messages.

    Yields:
        Each item. An invalid scene yields its error, so that the other scenes remain usable.
    """
    for scene_index, source in enumerate(sources):
        scene_text = f", scene {source.scene or scene_index}," if len(sources) > 1 else ""
        try:
            source = resolve_axes(source, axes, source_name + scene_text)
        except RancaError as error:
            yield error
            continue
        split_axes = [axis for axis in "PT" if source.axis_sizes.get(axis, 1) > 1]
        for indices in product(*(range(source.axis_sizes[axis]) for axis in split_axes)):
            fixed_indices = dict(zip(split_axes, indices, strict=True))
            suffix_indices = ({"S": scene_index} if len(sources) > 1 else {}) | fixed_indices
            suffix = "".join(f"_{axis.lower()}{index}" for axis, index in suffix_indices.items())
            yield ImageItem(source, fixed_indices, source_name, suffix)


def iter_items(
    sources: Sequence[ImageSource], axes: str | None, source_name: str
) -> Iterator[ImageItem]:
    """Yield the items of `iter_items_and_errors`, and raise its first error."""
    for item in iter_items_and_errors(sources, axes, source_name):
        if isinstance(item, RancaError):
            raise item
        yield item


def get_single_item(
    sources: Sequence[ImageSource], axes: str | None, source_name: str
) -> ImageItem:
    """Return the only item of `iter_items`. Raise RancaError if there are several."""
    item, *other_items = islice(iter_items(sources, axes, source_name), 2)
    if other_items:
        raise RancaError(
            f"{source_name} has several scenes or time points: "
            "pass a single image, or use segment_files"
        )
    return item
