"""The supported image formats: directory listing, and reader selection by suffix."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.image_source import ImageSource
from ranca_jax.io.read.hdf5 import read_big_data_viewer, read_imaris
from ranca_jax.io.read.png_jpeg import read_png_or_jpeg
from ranca_jax.io.read.tiff import read_tiff
from ranca_jax.io.read.vendor import read_czi, read_lif, read_nd2
from ranca_jax.io.read.zarr_stores import is_zarr, read_zarr
from ranca_jax.io.urls import parse_location

_NUMBER_PATTERN = re.compile(r"([0-9]+)")
_MAX_DIGIT_COUNT = 20
READERS = {
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8", ".lsm", ".qptiff"], read_tiff),
    **dict.fromkeys([".png", ".jpg", ".jpeg"], read_png_or_jpeg),
    ".czi": read_czi,
    ".nd2": read_nd2,
    ".lif": read_lif,
    ".ims": read_imaris,
    ".h5": read_big_data_viewer,
    ".zarr": read_zarr,
}


def get_stem(path: Path) -> str:
    """Return the name of `path` without its suffix and `.ome`. A plain directory keeps its name."""
    return path.name if path.is_dir() and not is_zarr(path) else path.stem.removesuffix(".ome")


def _list_visible_names(directory: Path) -> list[str]:
    """Return names, not paths: parsing 100,000 paths to filter and sort them takes seconds."""
    with wrap_read_errors(directory):
        return [name for name in os.listdir(directory) if name[0] != "."]  # noqa: PTH208


def _get_natural_key(name: str) -> str:
    """Return `name` with its numbers padded with zeros. natsort is too slow for large plates."""
    tokens = _NUMBER_PATTERN.split(name)
    tokens[1::2] = ["\0" + digits.zfill(_MAX_DIGIT_COUNT) for digits in tokens[1::2]]
    return "".join(tokens)


def _list_names(directory: Path, suffixes: Collection[str]) -> list[str]:
    endings = tuple(suffixes)
    names = (name for name in _list_visible_names(directory) if name.lower().endswith(endings))
    return sorted(names, key=_get_natural_key)


def list_files(directory: Path, suffixes: Collection[str] = READERS) -> list[Path]:
    """Return the non-hidden entries of `directory` with one of `suffixes`, in natural order."""
    return [directory / name for name in _list_names(directory, suffixes)]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the non-hidden subdirectories of `directory`, except Zarr stores, in natural order."""
    paths = (
        directory / name for name in sorted(_list_visible_names(directory), key=_get_natural_key)
    )
    return [
        path for path in paths if path.is_dir() and path.suffix != ".zarr" and not is_zarr(path)
    ]


def list_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, in natural order.

    HDF5 is a general container, so an .h5 file is listed only if it has a BigDataViewer XML file.
    """
    return [
        directory / name
        for name in _list_names(directory, READERS)
        if not name.lower().endswith(".h5") or (directory / name).with_suffix(".xml").exists()
    ]


def read_image_sources(path: str | Path) -> list[ImageSource]:
    """Return a lazy source for each scene of a file or a URL. Only the header is read."""
    path = parse_location(path)
    if not path.exists():
        raise RancaError(f"{path} does not exist")
    reader = read_zarr if is_zarr(path) else READERS.get(path.suffix.lower().replace(".xml", ".h5"))
    if reader is None:
        raise RancaError(f"{path} is not in a supported image format ({', '.join(READERS)})")
    with wrap_read_errors(path):
        return reader(path)
