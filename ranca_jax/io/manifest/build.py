"""The one step from input paths to a manifest.

The sources, in order: the user's manifest or template; the files' metadata; an instrument's
naming scheme; channel and plane words.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ranca_jax.errors import RancaError
from ranca_jax.io.manifest.companions import apply_companions
from ranca_jax.io.manifest.csv_files import MANIFEST_SUFFIXES, read_manifest_rows
from ranca_jax.io.manifest.rows import (
    Manifest,
    ManifestImage,
    ManifestRow,
    create_file_row,
    group_rows,
    strip_series_directories,
)
from ranca_jax.io.manifest.schemes import SCHEMES
from ranca_jax.io.manifest.templates import apply_template, normalize_template
from ranca_jax.io.manifest.vendors import apply_schemes, assign_wells, match_scheme
from ranca_jax.io.manifest.words import apply_words
from ranca_jax.io.names import NO_CHANNEL
from ranca_jax.io.read.formats import READERS, list_images, list_subdirectories
from ranca_jax.io.read.stack import parse_file_numbers
from ranca_jax.io.read.zarr_stores import is_zarr


def _walk_images(directory: Path, recursive: bool, visited: set[Path]) -> Iterator[list[Path]]:
    """Yield each directory's images. `visited` prevents cycles through symbolic links."""
    if (directory := directory.resolve()) not in visited:
        visited.add(directory)
        yield list_images(directory)
        for subdirectory in list_subdirectories(directory) if recursive else ():
            yield from _walk_images(subdirectory, recursive, visited)


def _expand_path(path: Path, stack: bool, recursive: bool) -> list[Path]:
    """Return the images that one input path refers to, with their directories resolved."""
    if not path.exists():
        raise RancaError(f"{path} does not exist")
    if not path.is_dir() or is_zarr(path):
        if stack:
            raise RancaError(
                f"--stack requires a directory of planes, but {path} is a single image"
            )
        return [path.parent.resolve() / path.name]
    if paths := list(chain.from_iterable(_walk_images(path, recursive, set()))):
        return paths
    if any(_walk_images(path, True, set())):
        raise RancaError(
            f"{path} has images only in its subdirectories: pass --recursive to read them"
        )
    raise RancaError(f"{path} contains no images (supported: {', '.join(READERS)})")


def _has_no_images(path: Path) -> bool:
    return path.is_dir() and not list_images(path)


def _group_paths(paths: Iterable[Path], get_key: Callable[[Path], Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[get_key(path)].append(path)
    return groups


def _create_stack_image(directory: Path, paths: Sequence[Path]) -> ManifestImage:
    rows = [ManifestRow(path, directory, directory.name, "as planes") for path in paths]
    with suppress(RancaError):  # reported when the stack is processed
        channels, planes = parse_file_numbers(paths)
        has_channels = len(set(channels)) > 1
        rows = [
            row._replace(channel=(number, f"C{number:02}") if has_channels else NO_CHANNEL, z=z)
            for row, number, z in zip(rows, channels, planes, strict=True)
        ]
    return ManifestImage(directory, directory.name, "stack", rows)


def _apply_pattern(pattern: str, paths: Sequence[Path]) -> list[ManifestRow]:
    """Read `paths` by a template, or by the scheme that `pattern` names."""
    schemes = [scheme for scheme in SCHEMES if scheme.name.casefold() == pattern.casefold()]
    rows = [] if schemes else apply_template(pattern, paths)
    remaining_paths = list(paths) if schemes else []
    for scheme in schemes:
        scheme_rows, remaining_paths = match_scheme(scheme, remaining_paths)
        rows += scheme_rows
    reason = "does not match the pattern"
    rows += [create_file_row(path)._replace(skipped=reason) for path in remaining_paths]
    if all(row.skipped for row in rows):
        raise RancaError(
            f"--pattern {pattern} matches no file, such as {paths[0]}: it must match a whole file "
            "name with its suffix"
        )
    return rows


def _iter_directory_rows(paths: list[Path], group: bool | None) -> Iterator[ManifestRow]:
    """Yield the rows of one directory and its TimePoint and ZStep subdirectories."""
    if group is False:
        scheme_rows = apply_schemes(paths, is_strict=False) or map(create_file_row, paths)
        for row in scheme_rows:
            yield create_file_row(row.path)._replace(location=row.location, skipped=row.skipped)
        return
    companion_rows = [
        row
        for siblings in _group_paths(paths, lambda path: path.parent).values()
        for row in apply_companions(siblings)
    ]
    yield from companion_rows
    claimed_paths = {row.path for row in companion_rows}
    paths = [path for path in paths if path not in claimed_paths]
    if rows := apply_schemes(paths, is_strict=True):
        yield from rows
        return
    for siblings in _group_paths(paths, lambda path: path.parent).values():
        yield from assign_wells(apply_words(siblings, bool(group)))


def _infer_rows(paths: list[Path], group: bool | None) -> list[ManifestRow]:
    rows: list[ManifestRow] = []
    for scheme in SCHEMES:
        if scheme.is_self_evident and group is not False:
            scheme_rows, paths = match_scheme(scheme, paths)
            rows += scheme_rows
    for siblings in _group_paths(
        paths, lambda path: strip_series_directories(path.parent)
    ).values():
        rows += _iter_directory_rows(siblings, group)
    # A CQ1 saves planes to Image/, and their projections under the same names to Projection/.
    projections = {
        (row.directory.with_name("Projection"), row.image)
        for row in rows
        if row.directory.name == "Image" and row.location.site
    }
    return [
        row._replace(skipped="a projection") if (row.directory, row.image) in projections else row
        for row in rows
    ]


def _disambiguate_names(images: Sequence[ManifestImage]) -> list[ManifestImage]:
    """Add the directory name or the file suffix to image names that collide."""
    name_counts = Counter(image.name.casefold() for image in images)
    filename_counts = Counter(image.path.name.casefold() for image in images)

    def rename_image(image: ManifestImage) -> ManifestImage:
        if name_counts[image.name.casefold()] == 1:
            return image
        if filename_counts[image.path.name.casefold()] > 1:
            return replace(image, name=f"{image.path.parent.name}_{image.name}")
        return replace(image, name=f"{image.name}_{image.path.suffix[1:]}".rstrip("_"))

    return list(map(rename_image, images))


def build_manifest(
    paths: Sequence[Path],
    is_output: Callable[[Path], bool],
    *,
    stack: bool = False,
    recursive: bool = False,
    group: bool | None = None,
    pattern: str | None = None,
    tiles: object = None,
) -> Manifest:
    """Decide which file is which image. No pixel is read.

    Args:
        paths: Image files, directories and manifest tables.
        is_output: Returns whether a file is the output of an earlier run, and so is no input.
        stack: Whether the files of each directory are the planes of one volume.
        recursive: Whether to search subdirectories. A `pattern` with a slash implies it.
        group: Whether to combine files by the channels and planes in their names. None combines
            them if the names are unambiguous, and raises RancaError if they are not.
        pattern: A template for the file names, or the name of an instrument's scheme.
        tiles: Any tile positions. With them, a directory without images is searched recursively.

    Returns:
        The manifest, in which each file occurs once.
    """
    tables = [path for path in paths if path.suffix.lower() in MANIFEST_SUFFIXES]
    if tables and (stack or group is not None or pattern):
        raise RancaError(
            f"{tables[0]} is a manifest, which states how each file is read: "
            "omit --stack, --group and --pattern"
        )
    rows = [row for path in dict.fromkeys(tables) for row in read_manifest_rows(path)]
    listed_paths = {row.path for row in rows}
    recursive = recursive or "/" in normalize_template(pattern or "")
    found_paths = dict.fromkeys(
        chain.from_iterable(
            _expand_path(path, stack, recursive or (bool(tiles) and _has_no_images(path)))
            for path in paths
            if path not in tables
        )
    )
    image_paths = [path for path in found_paths if not (path in listed_paths or is_output(path))]
    if stack:
        stacks = _group_paths(image_paths, lambda path: path.parent)
        manifest = Manifest([_create_stack_image(*entry) for entry in stacks.items()])
    else:
        if image_paths:
            rows += (
                _apply_pattern(pattern, image_paths) if pattern else _infer_rows(image_paths, group)
            )
        manifest = group_rows(rows)
    if not manifest.images:
        raise RancaError(
            "inputs contains no images, other than skipped files and the outputs of an earlier run"
        )
    return replace(manifest, images=_disambiguate_names(manifest.images))
