"""The inputs of a run: the images of a manifest, or arrays, ready to be opened."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ranca_jax.errors import RancaError
from ranca_jax.io.array_sources import create_array_source
from ranca_jax.io.fingerprints import compute_stat_fingerprint, walk_files
from ranca_jax.io.image_selection import ImageItem, iter_items
from ranca_jax.io.image_source import ImageSource
from ranca_jax.io.manifest.build import build_manifest
from ranca_jax.io.manifest.rows import Location, Manifest, ManifestImage
from ranca_jax.io.names import Channel
from ranca_jax.io.read.fields import FieldFile, read_field
from ranca_jax.io.read.formats import get_stem, list_images, read_image_sources
from ranca_jax.io.read.stack import read_stack
from ranca_jax.io.stack_detection import is_likely_stack
from ranca_jax.io.tiles.layout import MosaicLayout
from ranca_jax.io.tiles.source import create_mosaic_source
from ranca_jax.io.urls import is_url, parse_location

Inputs = str | Path | Iterable[str | Path] | Mapping[str, Any]


@dataclass(frozen=True)
class InputOrigin:
    """The manifest's entry for an input, except for its path. It is stored in records.

    Attributes:
        kind: The type of input.
        parts: For each file of a field, its relative path, channel, z index and time index.
        channels: For a field, the channels of all the fields in its directory.
        location: Its plate, well, site, tile and acquisition.
        tile_inputs: For a mosaic, the relative path and the origin of each input that has tiles.
        mosaic: For a mosaic, the positions of its tiles.
        flags: Quality flags that concern its tiles.
        notes: Notes that concern its tiles.
    """

    kind: Literal["file", "stack", "field", "array", "mosaic"] = "file"
    parts: tuple[tuple[str, Channel, int, int], ...] = ()
    channels: tuple[Channel, ...] = ()
    location: Location = field(default_factory=Location)
    tile_inputs: tuple[tuple[str, InputOrigin], ...] = ()
    mosaic: MosaicLayout | None = None
    flags: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def list_files(self, path: Path) -> list[Path]:
        """Return the files of the field or mosaic at `path`, or `[path]` for any other input."""
        if self.tile_inputs:
            return [
                file
                for relative_path, origin in self.tile_inputs
                for file in origin.list_files(path.parent / relative_path)
            ]
        return [path.parent / relative_path for relative_path, *_ in self.parts] or [path]

    def reassigns_files(self, other: InputOrigin) -> bool:
        """Return whether a file of both has another channel index, plane, time or position."""
        if self.mosaic and other.mosaic:
            other_origins = dict(other.tile_inputs)
            return self.mosaic.list_placements() != other.mosaic.list_placements() or any(
                origin.reassigns_files(other_origins.get(name, origin))
                for name, origin in self.tile_inputs
            )
        first, second = (
            {name: (origin.channels.index(channel), *rest) for name, channel, *rest in origin.parts}
            for origin in (self, other)
        )
        return any(first[name] != second[name] for name in first.keys() & second.keys())


@dataclass(frozen=True, eq=False)
class Input:
    """One file, several files that form one image, or an array.

    Attributes:
        path: The file, or a stack's directory. For a field or a mosaic, its directory joined with
            its name; for an array, only its name.
        name: The base name of its outputs.
        read_sources: Reads the headers, and returns a source for each scene.
        files: The files to read. Empty for an array.
        notes: Notes for its summary row.
        flags: Quality flags for its summary row.
        origin: The data needed to reopen it.
        array: The array, if the input is one.
        directory: The directory that the manifest assigns it to, which may be above `path.parent`.
    """

    path: Path
    name: str
    read_sources: Callable[[], list[ImageSource]]
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    origin: InputOrigin = field(default_factory=InputOrigin)
    array: Any = None
    directory: Path | None = None

    @cached_property
    def sources(self) -> list[ImageSource]:
        """A source for each scene."""
        return self.read_sources()

    def list_items(self, axes: str | None) -> list[ImageItem]:
        """Return an item for each scene, position and time point. `axes` overrides the metadata."""
        return list(iter_items(self.sources, axes, str(self.path)))

    def get_acquisition_key(self, item: ImageItem) -> str:
        """Return a key that `item` shares with the other items of its plate, movie or slide.

        The scenes and time points of one file share it if they have the same voxel size.
        """
        location = self.origin.location
        if any(location):
            return str(self.path.parent / (location.acquisition or location.plate))
        return f"{self.path} {item.source.voxel_um}"

    def compute_stat_fingerprint(self) -> str | None:
        """Return the stat fingerprint of all its files, or None for an array or a URL."""
        if not self.files or is_url(self.files[0]):
            return None
        return compute_stat_fingerprint(chain.from_iterable(map(walk_files, self.files)))


def _read_as_list(read_source: Callable[..., ImageSource], *arguments: Any) -> list[ImageSource]:
    return [read_source(*arguments)]


def create_file_input(path: Path) -> Input:
    """Return the input for the image file or Zarr store at `path`."""
    return Input(path, get_stem(path), partial(read_image_sources, path), (path,))


def create_array_input(name: str, array: Any) -> Input:
    """Return the input for a NumPy, Zarr or Dask `array`, with outputs named after `name`."""
    if not isinstance(name, str) or not name or name != Path(name).name:
        raise RancaError(
            f"inputs: the key {name!r} cannot name an output file; "
            "use a non-empty string without path separators"
        )
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise RancaError(f"inputs: {name} must be an array, not a {type(array).__name__}")
    return Input(
        Path(name),
        name,
        partial(_read_as_list, create_array_source, array),
        origin=InputOrigin("array"),
        array=array,
    )


def _create_stack_input(directory: Path, plane_paths: Sequence[Path]) -> Input:
    return Input(
        directory,
        directory.name,
        partial(_read_as_list, read_stack, directory, plane_paths),
        tuple(plane_paths),
        origin=InputOrigin("stack"),
    )


def _create_field_input(path: Path, origin: InputOrigin) -> Input:
    files = [FieldFile(path.parent / part[0], *part[1:]) for part in origin.parts]
    is_3d = len({file.z for file in files}) > 1
    note = f"{len(files)} files were read as the planes of one volume"
    return Input(
        path,
        path.name,
        partial(_read_as_list, read_field, path, files, origin.channels),
        tuple(file.path for file in files),
        notes=(note,) if is_3d and not origin.location.well else (),
        origin=origin,
    )


def create_mosaic_input(path: Path, origin: InputOrigin, tile_inputs: Sequence[Input]) -> Input:
    """Return the input for the mosaic `origin`, whose `tile_inputs` are in its order."""

    def read_sources() -> list[ImageSource]:
        assert origin.mosaic
        input_sources = [entry.sources for entry in tile_inputs]
        return [create_mosaic_source(origin.mosaic, input_sources, str(path))]

    files = tuple(file for entry in tile_inputs for file in entry.files)
    return Input(path, path.name, read_sources, files, origin=origin)


def create_input(image: ManifestImage) -> Input:
    """Return the input for one `image` of a manifest."""
    origin = InputOrigin(image.kind, location=image.rows[0].location)
    directory = image.path.parent if image.kind == "stack" else image.rows[0].directory
    if image.kind == "field":
        parts = tuple(
            (row.path.relative_to(directory).as_posix(), row.channel, row.z or 0, row.time or 0)
            for row in image.rows
        )
        origin = replace(origin, parts=parts, channels=image.channels)
        image_input = _create_field_input(image.path, origin)
    elif image.kind == "stack":
        image_input = _create_stack_input(image.path, [row.path for row in image.rows])
    else:
        image_input = create_file_input(image.path)
    return replace(image_input, name=image.name, origin=origin, directory=directory)


def reopen_input(path: Path, origin: InputOrigin) -> Input:
    """Recreate a file, stack, field or mosaic input from the `path` and `origin` in its record."""
    if not all(file.exists() for file in origin.list_files(path)):
        raise RancaError(f"{path} no longer exists: run `ranca segment` on it at its new location")
    if origin.kind == "mosaic":
        tile_inputs = [reopen_input(path.parent / name, tile) for name, tile in origin.tile_inputs]
        return create_mosaic_input(path, origin, tile_inputs)
    if is_url(path):
        read_image_sources(origin.list_files(path)[0])  # raises RancaError if it is unreachable
    if origin.kind == "field":
        return _create_field_input(path, origin)
    if origin.kind == "stack":
        return _create_stack_input(path, list_images(path))
    return replace(create_file_input(path), origin=origin)


def _flag_likely_stacks(inputs: list[Input]) -> list[Input]:
    """Add a flag and a note to single-file inputs that appear to be the planes of one volume."""
    inputs_by_directory: dict[Path, list[Input]] = defaultdict(list)
    for entry in inputs:
        if entry.files == (entry.path,):
            inputs_by_directory[entry.path.parent].append(entry)
    likely_planes = {
        entry
        for siblings in inputs_by_directory.values()
        if is_likely_stack([sibling.path for sibling in siblings])
        for entry in siblings
    }
    note = (
        "these files look like the planes of one volume, or its time points: "
        "to count a volume, pass --stack"
    )
    return [
        replace(entry, notes=(note,), flags=("planes counted as fields",))
        if entry in likely_planes
        else entry
        for entry in inputs
    ]


def parse_paths(value: Any, parameter_name: str) -> list[Path]:
    """Convert `value`, a path or an iterable of paths, to a list. Errors name `parameter_name`."""
    is_single = isinstance(value, str) or hasattr(value, "shape") or not isinstance(value, Iterable)
    paths = [value] if is_single else list(value)
    if not all(isinstance(path, str | Path) for path in paths):
        raise RancaError(
            f"{parameter_name} must be a path or a list of paths, not a {type(value).__name__}"
        )
    return list(map(parse_location, paths))


def resolve_inputs(
    inputs: Inputs, is_output: Callable[[Path], bool], **naming: Any
) -> tuple[list[Input], Manifest | None]:
    """Resolve the user's paths or arrays to inputs.

    Args:
        inputs: A file, directory or manifest, several of them, or a mapping from names to arrays.
        is_output: Returns whether a file is the output of an earlier run, and so is skipped.
        **naming: `stack`, `recursive`, `group`, `pattern` and `tiles`, as for `build_manifest`.

    Returns:
        The inputs, without duplicates, and their manifest, which is None for arrays.
    """
    if isinstance(inputs, Mapping):
        if any(naming.values()) or naming.get("group") is not None:
            raise RancaError(
                "stack, recursive, group, pattern and tiles apply only to files: "
                "omit them when inputs are arrays"
            )
        return [create_array_input(name, array) for name, array in inputs.items()], None
    manifest = build_manifest(parse_paths(inputs, "inputs"), is_output, **naming)
    entries = list(map(create_input, manifest.images))
    if naming.get("group") is not False and not (naming.get("pattern") or naming.get("tiles")):
        entries = _flag_likely_stacks(entries)
    return entries, manifest


def find_inputs(
    inputs: Inputs,
    stack: bool,
    is_output: Callable[[Path], bool] = lambda path: False,
    **naming: Any,
) -> list[Input]:
    """Return only the inputs of `resolve_inputs`, which documents the parameters."""
    return resolve_inputs(inputs, is_output, stack=stack, **naming)[0]
