"""`ranca inspect`: show how input files are understood, without reading any pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ranca_jax.errors import RancaError, format_error
from ranca_jax.geometry import drop_z_if_2d
from ranca_jax.io.atomic import atomic_write, create_directory
from ranca_jax.io.inputs import Input, create_input, parse_paths
from ranca_jax.io.manifest.build import build_manifest
from ranca_jax.io.manifest.csv_files import COLUMNS, iter_table_rows
from ranca_jax.io.manifest.rows import ManifestImage, format_count
from ranca_jax.io.text import encode_csv
from ranca_jax.io.tiles.assembly import assemble_mosaics
from ranca_jax.options import parse_options
from ranca_jax.results.directory import make_output_predicate
from ranca_jax.workflows.arguments import PathLike, parse_path

_DESCRIBED_IMAGE_COUNT = 20
_MAX_DESCRIBED_FILE_COUNT = 2000  # an image with more files is described without its headers


@dataclass(frozen=True)
class Inspection:
    """How input files are understood.

    Attributes:
        description: One line on how the files were read.
        image_count: The number of images, before any is split by scene or time point.
        previews: One line for each of the first 20 images, with its shape and channels.
        rows: The manifest: one row for each file.
    """

    description: str
    image_count: int
    previews: list[str]
    rows: list[dict[str, Any]]


def _describe_headers(image_input: Input, axes: str | None) -> list[str]:
    try:
        item, *other_items = image_input.list_items(axes)
    except RancaError as error:
        return [f"error: {format_error(error)}"]
    is_2d = item.shape[0] == 1
    phrases = [" x ".join(map(str, drop_z_if_2d(item.shape, is_2d))) + " pixels"]
    if all(voxel_um := drop_z_if_2d(item.source.voxel_um, is_2d)):
        phrases[0] += " of " + " x ".join(f"{step_um:.4g}" for step_um in voxel_um) + " um"
    if len(item.channels) > 1:
        phrases.append(f"channels {item.format_channels()}")
    if other_items:
        phrases.append(f"{len(other_items) + 1} scenes or time points")
    return phrases


def _describe_image(image: ManifestImage, axes: str | None) -> str:
    location = image.rows[0].location._asdict()
    phrases = [format_count(len(image.rows), "file")]
    phrases += [
        f"{name} {text}" for name, text in location.items() if text and name != "acquisition"
    ]
    if len(image.rows) <= _MAX_DESCRIBED_FILE_COUNT:
        phrases += _describe_headers(create_input(image), axes)
    return f"{image.name}: {'; '.join(phrases)}"


def _describe_mosaic(mosaic: Input) -> str:
    layout = mosaic.origin.mosaic
    assert layout
    phrases = [
        format_count(len(mosaic.files), "file"),
        f"{format_count(len(layout.tiles), 'tile')} with positions from {layout.description}",
        *_describe_headers(mosaic, None),
    ]
    return f"{mosaic.name}: {'; '.join(phrases)}"


def inspect(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    pattern: str | None = None,
    tiles: PathLike | None = None,
    axes: str | None = None,
    stack: bool = False,
    recursive: bool = False,
    group: bool | None = None,
    overwrite: bool = False,
) -> Inspection:
    """Work out which file is which image, as `segment_files` would. Only headers are read.

    Args:
        inputs: Files, directories or manifests.
        out: A CSV file to write the manifest to. `segment_files` accepts it as an input.
        pattern, tiles, axes, stack, recursive, group: As for `segment_files`.
        overwrite: Whether to replace `out` if it exists with other content.

    Returns:
        The manifest, and a description of it.

    Raises:
        RancaError: If the names have two readings, or an option is invalid.
    """
    options = parse_options(
        pattern=pattern, tiles=tiles, axes=axes, stack=stack, recursive=recursive, group=group
    )
    paths = parse_paths(inputs, "inputs")
    output_path = None if out is None else parse_path(out, "out").resolve()
    if output_path and output_path.suffix.lower() != ".csv":
        raise RancaError(f"the manifest {out} must have the suffix .csv")
    if output_path and output_path in {path.resolve() for path in paths}:
        raise RancaError(f"the output {out} is also an input: choose another name")
    manifest = build_manifest(paths, make_output_predicate(), **options.naming)
    rows = list(iter_table_rows(manifest, output_path.parent if output_path else None))
    if output_path:
        content = encode_csv(rows, COLUMNS)
        if output_path.exists() and not overwrite and output_path.read_bytes() != content:
            raise RancaError(
                f"{out} exists, and may have been edited: choose another name, or pass --overwrite"
            )
        create_directory(output_path.parent)
        with atomic_write(output_path) as temporary_path:
            temporary_path.write_bytes(content)
    if options.tiles:
        mosaics = assemble_mosaics(list(map(create_input, manifest.images)), options, None)
        previews = list(map(_describe_mosaic, mosaics[:_DESCRIBED_IMAGE_COUNT]))
        return Inspection(manifest.describe(len(mosaics)), len(mosaics), previews, rows)
    previews = [
        _describe_image(image, options.axes) for image in manifest.images[:_DESCRIBED_IMAGE_COUNT]
    ]
    return Inspection(manifest.describe(), len(manifest.images), previews, rows)
