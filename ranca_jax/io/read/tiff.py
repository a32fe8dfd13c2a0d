"""The reader for TIFF: plain, ImageJ, OME, Micro-Manager, mesoSPIM, LSM, QPTIFF and BigTIFF."""

import json
import logging
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.image_source import (
    ArrayKey,
    ImageSource,
    check_size,
    create_file_array,
    read_by_planes,
    stack_sources,
)
from ranca_jax.io.read.tiff_metadata import TiffMetadata, read_ome_images

RESULT_SOFTWARE_TAG = "ranca-jax result"  # the Software tag of the images that this package writes
# tifffile reports corruption only in log messages, which have no type or code to test.
_CORRUPTION_LOG_PATTERN = re.compile(
    r"missing|corrupted|invalid (page )?offset|failed to reshape", re.IGNORECASE
)
_MIN_PARTIAL_DECODE_BYTES = 2**22  # a smaller page is always decoded in full
_MAX_COMPRESSION_RATIO = 50_000  # no TIFF codec reaches this, even for a blank image


@contextmanager
def _open_tiff(path: Path, **flags: Any) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF. Raise RancaError for corruption that tifffile would log and fill with zeros."""
    errors = []
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if record.thread == thread_id and _CORRUPTION_LOG_PATTERN.search(record.getMessage()):
            errors.append(record.getMessage())
        return record.thread != thread_id

    tifffile.logger().addFilter(filter_record)
    try:
        with wrap_read_errors(path), tifffile.TiffFile(path, **flags) as file:
            yield file
    finally:
        tifffile.logger().removeFilter(filter_record)
    if errors:
        raise RancaError(f"{path} is truncated or damaged: {errors[0]}")


def _read_contiguous(
    path: Path, dtype: str, offset: int, shape: tuple[int, ...], key: ArrayKey
) -> np.ndarray:
    with wrap_read_errors(path):
        return np.array(np.memmap(path, dtype, "r", offset, shape)[key])


@dataclass(frozen=True)
class _PageReader:
    """Reads pages by their stored offsets, without traversing the pages before them."""

    path: Path
    shape: tuple[int, ...]
    leading_axis_count: int  # the axes that select a page
    keyframe_offset: int
    segments: np.ndarray  # (page, 2, segment): offsets and byte counts

    def _read_page(self, keyframe: Any, index: tuple[int, ...], key: ArrayKey) -> np.ndarray:
        leading_shape = self.shape[: self.leading_axis_count]
        page_shape = self.shape[self.leading_axis_count :]
        page_index = int(np.ravel_multi_index(index, leading_shape)) if index else 0
        offsets, byte_counts = map(tuple, self.segments[page_index].tolist())
        page = tifffile.TiffFrame(
            keyframe.parent,
            page_index,
            keyframe=keyframe,
            dataoffsets=offsets,
            databytecounts=byte_counts,
        )
        if (
            all(axis_key == slice(None) for axis_key in key)
            or keyframe.nbytes < _MIN_PARTIAL_DECODE_BYTES
            or keyframe.shape != page_shape
        ):
            return page.asarray().reshape(page_shape)[key]
        import zarr

        with page.aszarr() as store:
            return np.asarray(zarr.open_array(store, mode="r")[key])

    def __call__(self, key: ArrayKey) -> np.ndarray:
        with _open_tiff(self.path, is_ome=False, is_lsm=False, is_scanimage=False) as file:
            file.filehandle.seek(self.keyframe_offset)
            read_page = partial(self._read_page, tifffile.TiffPage(file, 0))
            return read_by_planes(self.shape, self.leading_axis_count, read_page, key)


def _create_reader(
    path: Path, file: tifffile.TiffFile, series: Any
) -> Callable[[ArrayKey], np.ndarray]:
    """Return a picklable function that reads `series`. Raise RancaError if it is truncated."""
    keyframe = series.keyframe
    file_size = file.filehandle.size
    shape = tuple(series.shape)
    check_size(path, shape, math.prod(keyframe.chunks) * series.dtype.itemsize)
    truncation_error = RancaError(
        f"{path} is truncated: its header declares the shape {shape}, but its {file_size} bytes "
        "do not contain all the pixels; copy or export it again"
    )
    if series.dataoffset is not None:
        if series.dataoffset + series.nbytes > file_size:
            raise truncation_error
        dtype = file.byteorder + series.dtype.char
        return partial(_read_contiguous, path, dtype, series.dataoffset, shape)
    pages = list(series)
    if any(page is None or len(page.dataoffsets) < math.prod(keyframe.chunked) for page in pages):
        raise truncation_error
    segments = np.array([(page.dataoffsets, page.databytecounts) for page in pages], np.int64)
    page_start_axes = [
        axis for axis in range(len(shape)) if math.prod(shape[axis:]) == keyframe.size
    ]
    if (
        segments.sum(1).max() > file_size
        or (not keyframe.is_tiled and series.nbytes > _MAX_COMPRESSION_RATIO * file_size)
        or not page_start_axes
        or len(pages) * keyframe.size < series.size
    ):
        raise truncation_error
    leading_axis_count = min(page_start_axes[-1], len(shape) - 2)
    return _PageReader(path, shape, leading_axis_count, keyframe.offset, segments)


def _get_axes(file: tifffile.TiffFile, series: Any, pages_are_z: bool) -> str:
    """Translate tifffile's axis letters to those of `ImageSource`."""
    letters = series.axes.translate(str.maketrans("ERMI", "CPPZ" if pages_are_z else "CPP?"))
    axes = "".join(axis if axis in "PTCZYXS" else "?" for axis in letters)
    # Writers store 3 or 4 planes without declared axes as planar color, so that S is unreliable.
    is_declared = file.is_ome or file.is_imagej or "axes" in (file.shaped_metadata or [{}])[0]
    return axes if is_declared or axes.endswith("S") else axes.replace("S", "?")


def _is_auxiliary_image(series: Any) -> bool:
    return bool(series.keyframe.is_reduced) or series.name in ("Thumbnail", "Label", "Macro")


def _read_page_description(file: Any) -> dict[str, Any]:
    """Return the first page's JSON description if each page has one, as in mesoSPIM files."""
    pages = list(islice(file.pages, 2)) if file.is_shaped else []
    if len(pages) < 2 or not all(page.description.startswith("{") for page in pages):
        return {}
    return dict(json.loads(pages[0].description))


def _refers_to_other_files(ome_xml: str) -> bool:
    return len(set(re.findall(r'FileName="([^"]*)"', ome_xml))) > 1 or "BinaryOnly" in ome_xml


def read_ome_xml(path: Path) -> str:
    """Return the OME-XML in the TIFF file at `path`, or "" if it has none."""
    with _open_tiff(path) as file:
        return file.ome_metadata or ""


def read_multi_file_images(path: Path) -> list[dict[str, Any]]:
    """Return the OME Image elements of the TIFF at `path` if they span several files, or []."""
    ome_xml = read_ome_xml(path)
    with wrap_read_errors(path):
        return read_ome_images(path, ome_xml) if _refers_to_other_files(ome_xml) else []


def read_tiff(path: Path) -> list[ImageSource]:
    """Return a source for each series of the TIFF file at `path`, except previews and labels."""
    with _open_tiff(path) as file:
        ome_xml = file.ome_metadata or ""
        page_description = _read_page_description(file)
    is_multi_file = _refers_to_other_files(ome_xml)
    # If the metadata refers to other files, tifffile would open all of them for each file.
    flags = {"is_ome": False, "is_mmstack": False} if is_multi_file else {}
    # If each page is a series, tifffile would compare every pair of them.
    flags |= {"is_shaped": False} if page_description else {}
    sources = []
    with _open_tiff(path, **flags) as file:
        if not file.series:
            raise RancaError(f"{path} is truncated or contains no image")
        metadata = TiffMetadata(path, file, ome_xml, is_multi_file, page_description)
        for index, series in enumerate(file.series):
            if index and _is_auxiliary_image(series):
                continue
            read = _create_reader(path, file, series)
            voxel_um = metadata.get_voxel_um(index)
            pages_are_z = bool(page_description and voxel_um[0]) or metadata.is_z_stack_of_series
            sources.append(
                ImageSource(
                    create_file_array(path, series.shape, series.dtype, read),
                    _get_axes(file, series, pages_are_z),
                    voxel_um,
                    metadata.get_channel_names(index),
                    scene=series.name if file.is_ome else "",
                    decodes_full_planes=series.dataoffset is None and not series.keyframe.is_tiled,
                    series_plane_count=metadata.series_plane_count,
                    is_result=series.keyframe.software == RESULT_SOFTWARE_TAG,
                    stage_position_um=metadata.get_stage_position_um(index),
                    time_step_s=metadata.get_time_step_s(index),
                )
            )
    if len(sources) > 1 and not ome_xml and len({source.array.shape for source in sources}) == 1:
        # The series were appended one at a time. They are planes if the metadata has a z step.
        is_z = sources[0].voxel_um[0] and "Z" not in sources[0].axes
        return [stack_sources(sources, "Z" if is_z else "?")]
    return sources
