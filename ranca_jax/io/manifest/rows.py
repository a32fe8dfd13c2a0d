"""The manifest's rows, one for each file, and their grouping into images."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ranca_jax.errors import RancaError
from ranca_jax.io.names import NO_CHANNEL, Channel, sort_channels

SERIES_DIRECTORY_PATTERN = re.compile(r"(TimePoint|ZStep)_(\d+)", re.IGNORECASE)
_MAX_NAMED_FILE_COUNT = 5


class Location(NamedTuple):
    """An image's position in its experiment. Each field is "" if it is unknown.

    Attributes:
        plate: The plate's name.
        well: The well, in the form A01.
        site: The field of view within the well.
        tile: The tile within a mosaic.
        acquisition: A name that the images of one plate, movie or slide share.
    """

    plate: str = ""
    well: str = ""
    site: str = ""
    tile: str = ""
    acquisition: str = ""


class ManifestRow(NamedTuple):
    """One file. Rows with equal `directory` and `image` form one image.

    Attributes:
        path: The file.
        directory: The directory that contains all files of the image, at any depth.
        image: The image's name.
        source: What the row was derived from, as a phrase that follows "read".
        channel: The file's channel.
        z: The file's plane number; None if the file contains all planes.
        time: The file's time point; None if the file contains all time points.
        location: The image's position in its experiment.
        skipped: The reason why the file is not counted; "" if it is counted.
    """

    path: Path
    directory: Path
    image: str
    source: str
    channel: Channel = NO_CHANNEL
    z: int | None = None
    time: int | None = None
    location: Location = Location()
    skipped: str = ""

    @property
    def is_partial(self) -> bool:
        """Whether the file is one channel, plane or time point of its image."""
        return self.channel != NO_CHANNEL or self.z is not None or self.time is not None


@dataclass(frozen=True, eq=False)
class ManifestImage:
    """The files of one image.

    Attributes:
        path: The file, or a stack's directory. For a field, its directory joined with its name.
        name: The base name of its outputs.
        kind: Whether it is one file, a directory of planes, or a field of several files.
        rows: Its files.
        channels: For a field, its channels and those that only its sibling fields have.
    """

    path: Path
    name: str
    kind: Literal["file", "stack", "field"]
    rows: Sequence[ManifestRow]
    channels: tuple[Channel, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """The images of a run, and the files that are not counted."""

    images: Sequence[ManifestImage]
    skipped: Sequence[ManifestRow] = ()

    def describe(self, mosaic_count: int | None = None) -> str:
        """Return one line on how the files were read, which names the first skipped files.

        `mosaic_count` is the number of images that the files form as tiles, if they are tiles.
        """
        file_counts = Counter(row.source for image in self.images for row in image.rows)
        sources = ", ".join(
            f"{format_count(count, 'file')} {source}" for source, count in file_counts.items()
        )
        wells = {
            (location.acquisition, location.well)
            for image in self.images
            if (location := image.rows[0].location).well
        }
        image_count = len(self.images) if mosaic_count is None else mosaic_count
        noun = "image" if mosaic_count is None else "tiled image"
        line = f"read {sources}: {format_count(image_count, noun)}"
        line += f" in {format_count(len(wells), 'well')}" if wells else ""
        if not self.skipped:
            return line
        named_rows = self.skipped[:_MAX_NAMED_FILE_COUNT]
        names = ", ".join(f"{row.path.name} ({row.skipped})" for row in named_rows)
        remaining_count = len(self.skipped) - len(named_rows)
        remainder = f" and {remaining_count:,} more, listed in the manifest" * bool(remaining_count)
        return f"{line}; skipped {names}{remainder}"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def reserve_name(stem: str, used_names: set[str]) -> str:
    """Return `stem`, numbered if it is in `used_names`, and add it there. Case is ignored."""
    name = stem
    number = 1
    while name.casefold() in used_names:
        number += 1
        name = f"{stem}-{number}"
    used_names.add(name.casefold())
    return name


def get_file_stem(filename: str) -> str:
    """Return `filename` without its suffix and `.ome`. The file system is not accessed."""
    return (filename.rpartition(".")[0] or filename).removesuffix(".ome")


def create_file_row(path: Path, source: str = "as separate images") -> ManifestRow:
    """Return the row of a file that is an image by itself."""
    return ManifestRow(path, path.parent, get_file_stem(path.name), source)


def strip_series_directories(directory: Path) -> Path:
    """Return `directory` without trailing components such as TimePoint_1 and ZStep_1."""
    while SERIES_DIRECTORY_PATTERN.fullmatch(directory.name):
        directory = directory.parent
    return directory


def find_image_directory(paths: Iterable[Path]) -> Path:
    """Return the `ManifestRow.directory` of an image whose files are `paths`."""
    parents = list({path.parent for path in paths})
    return strip_series_directories(parents[0].with_segments(os.path.commonpath(parents)))


def _check_image_rows(rows: Sequence[ManifestRow]) -> None:
    """Raise RancaError if the rows of one image contradict each other."""
    first = rows[0]
    rows_by_coordinates: dict[tuple[Channel, int, int], ManifestRow] = {}
    for row in rows:
        other = rows_by_coordinates.setdefault((row.channel, row.z or 0, row.time or 0), row)
        if other is not row:
            raise RancaError(
                f"{other.path} and {row.path.name} were read {row.source} as the same channel, "
                f"plane and time point of the image {row.image}: tell them apart with --pattern "
                "or a manifest, or pass --no-group"
            )
        if row.location != first.location or bool(row.channel[1]) != bool(first.channel[1]):
            raise RancaError(
                f"{first.path} and {row.path.name} are both in the image {row.image}: give them "
                "the same plate, well, site, tile and acquisition, and both a channel or neither"
            )


def group_rows(rows: Iterable[ManifestRow]) -> Manifest:
    """Group `rows` into images. A channel gets the same index in all images of a directory."""
    rows_by_image: dict[object, list[ManifestRow]] = defaultdict(list)
    skipped = []
    for row in rows:
        if row.skipped:
            skipped.append(row)
        else:
            rows_by_image[(row.directory, row.image) if row.is_partial else row.path].append(row)
    channel_sets: dict[Path, set[frozenset[Channel]]] = defaultdict(set)
    for image_rows in rows_by_image.values():
        channel_sets[image_rows[0].directory].add(frozenset(row.channel for row in image_rows))
    shared_channels = {
        (directory, channels): sort_channels(
            channels.union(*(other for other in siblings if other & channels))
        )
        for directory, siblings in channel_sets.items()
        for channels in siblings
    }
    images = []
    for image_rows in rows_by_image.values():
        _check_image_rows(image_rows)
        first = image_rows[0]
        channels = shared_channels[first.directory, frozenset(row.channel for row in image_rows)]
        if len(image_rows) > 1 or len(channels) > 1:
            path = first.directory / first.image
            images.append(ManifestImage(path, first.image, "field", image_rows, channels))
        else:
            images.append(ManifestImage(first.path, first.image, "file", image_rows))
    return Manifest(images, skipped)
