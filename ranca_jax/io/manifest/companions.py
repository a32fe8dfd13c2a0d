"""Rows from the metadata of OME-TIFF files that store one image together."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ranca_jax.errors import RancaError
from ranca_jax.io.manifest.rows import ManifestRow, get_file_stem, reserve_name
from ranca_jax.io.manifest.words import parse_name
from ranca_jax.io.names import NO_CHANNEL, Channel
from ranca_jax.io.read.tiff import read_multi_file_images
from ranca_jax.io.read.tiff_metadata import ensure_list

_SOURCE = "by their OME metadata"


def _find_first_planes(pixels: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the (C, Z, T) index of the first plane in each file of an OME Pixels element."""
    first_planes: dict[str, tuple[int, ...]] = {}
    for block in ensure_list(pixels.get("TiffData")):
        if isinstance(reference := block.get("UUID"), dict) and "FileName" in reference:
            filename = str(reference["FileName"])
            index = tuple(int(block.get(f"First{axis}", 0)) for axis in "CZT")
            first_planes[filename] = min(first_planes.get(filename, index), index)
    return first_planes


def _get_image_name(paths: Sequence[Path]) -> str:
    names = {parse_name(path).image for path in paths}
    prefix = os.path.commonprefix([get_file_stem(path.name) for path in paths])  # noqa: RUF071
    return names.pop() if len(names) == 1 else prefix.rstrip("0123456789").rstrip(" _.-") or "field"


def _iter_image_rows(
    pixels: Mapping[str, Any], paths_by_name: Mapping[str, Path]
) -> Iterator[ManifestRow]:
    """Yield the rows of one OME image, if its files split it by whole channels, planes or times."""
    first_planes = _find_first_planes(pixels)
    index_counts = [len(set(indices)) for indices in zip(*first_planes.values(), strict=True)]
    paths = [paths_by_name[filename] for filename in first_planes if filename in paths_by_name]
    if (
        len(paths) < 2
        or len(set(first_planes.values())) < len(first_planes)
        or any(
            count not in (1, pixels.get(f"Size{axis}"))
            for axis, count in zip("CZT", index_counts, strict=True)
        )
    ):
        return
    stains = [str(channel.get("Name", "")) for channel in ensure_list(pixels.get("Channel"))]

    def get_channel(index: int, path: Path) -> Channel:
        stain = "".join(stains[index : index + 1])
        return index, stain or parse_name(path).channel[1] or f"C{index:02}"

    image = _get_image_name(paths)
    has_channels, has_planes, has_times = (count > 1 for count in index_counts)
    for path in paths:
        channel_index, z, time = first_planes[path.name]
        yield ManifestRow(
            path,
            path.parent,
            image,
            _SOURCE,
            get_channel(channel_index, path) if has_channels else NO_CHANNEL,
            z if has_planes else None,
            time if has_times else None,
        )


def apply_companions(paths: Sequence[Path]) -> list[ManifestRow]:
    """Return the rows of those `paths`, all in one directory, that share an OME image."""
    paths_by_name = {path.name: path for path in paths if ".ome.ti" in path.name.lower()}
    described_names: set[str] = set()
    image_names: set[str] = set()
    rows: list[ManifestRow] = []
    for filename, path in paths_by_name.items():
        if filename in described_names:
            continue
        with suppress(RancaError):  # reported when the file is processed
            for image in read_multi_file_images(path):
                pixels = image.get("Pixels", {})
                filenames = _find_first_planes(pixels).keys()
                if not described_names.isdisjoint(filenames):
                    continue
                described_names.update(filenames)
                if image_rows := list(_iter_image_rows(pixels, paths_by_name)):
                    name = reserve_name(image_rows[0].image, image_names)
                    rows += [row._replace(image=name) for row in image_rows]
    return rows
