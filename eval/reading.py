"""Measure how the read time of each stack format grows with 10 times as many planes.

    python -m eval.reading SCRATCH_DIR

Each file is opened and read as in a run: plane by plane if it must be staged, otherwise in slabs.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
import tifffile
import typer
import zarr

from eval.czi import write_czi
from eval.tables import format_table
from ranca_jax.io.inputs import find_inputs
from ranca_jax.io.read.zarr_stores import is_zarr

_PLANE_COUNTS = (200, 2000)
_PLANE_SHAPE = (256, 256)
_SLAB_PLANE_COUNT = 8
_CHUNK_SHAPE = (_SLAB_PLANE_COUNT, 128, 128)
_REPEAT_COUNT = 5


def _write_tiff(path: Path, volume: np.ndarray, **options: Any) -> None:
    tifffile.imwrite(path, volume, metadata={"axes": "ZYX"}, **options)


def _write_tiff_pages(path: Path, volume: np.ndarray) -> None:
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for plane in volume:
            file.write(plane[None], contiguous=False, metadata={"spacing": 5, "unit": "um"})


def _write_plane_files(path: Path, volume: np.ndarray) -> None:
    path.mkdir()
    for z, plane in enumerate(volume):
        tifffile.imwrite(path / f"{z}.tif", plane, compression="zlib")


def _write_zarr(path: Path, volume: np.ndarray) -> None:
    zarr.create_array(path, data=volume, chunks=_CHUNK_SHAPE, dimension_names=list("zyx"))


def _write_imaris(path: Path, volume: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        name = "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"
        file.create_dataset(name, data=volume, chunks=_CHUNK_SHAPE, **hdf5plugin.LZ4())
        lengths = (np.frombuffer(str(length).encode(), "S1") for length in volume.shape)
        file.create_group("DataSetInfo/Image").attrs.update(dict(zip("ZYX", lengths, strict=True)))


def _write_big_data_viewer(path: Path, volume: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file["s00/resolutions"] = [[1, 1, 1]]
        file.create_dataset("t00000/s00/0/cells", data=volume.view(np.int16), chunks=_CHUNK_SHAPE)


def _write_czi_stack(path: Path, volume: np.ndarray) -> None:
    write_czi(path, [(plane, (0, 0), {"Z": z}) for z, plane in enumerate(volume)])


WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "plain.tif": _write_tiff,
    "deflate.tif": partial(_write_tiff, compression="zlib"),
    "imagej-lzw.tif": partial(_write_tiff, compression="lzw", imagej=True),
    "tiled.ome.tif": partial(_write_tiff, compression="zstd", tile=(128, 128), ome=True),
    "page-by-page.btf": _write_tiff_pages,
    "directory-of-planes": _write_plane_files,
    "stack.zarr": _write_zarr,
    "lz4.ims": _write_imaris,
    "bigdataviewer.h5": _write_big_data_viewer,
    "stack.czi": _write_czi_stack,
}


def _time_read(path: Path) -> float:
    """Return the seconds taken to open the stack at `path` and read all its planes."""
    start = time.perf_counter()
    [image_input] = find_inputs(path, stack=path.is_dir() and not is_zarr(path))
    [item] = image_input.list_items(None)
    volume = item.get_channel(0)
    step = 1 if item.source.decodes_full_planes else _SLAB_PLANE_COUNT
    for z in range(0, volume.shape[0], step):
        volume[slice(z, z + step), slice(None), slice(None)]
    return time.perf_counter() - start


def main(scratch_directory: Path) -> None:
    rng = np.random.default_rng(0)
    slab = rng.poisson(300, (_SLAB_PLANE_COUNT, *_PLANE_SHAPE)).astype(np.uint16)
    rows = []
    for name, write_volume in WRITERS.items():
        min_seconds = {}
        for plane_count in _PLANE_COUNTS:
            with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
                path = Path(directory, name)
                write_volume(path, np.tile(slab, (plane_count // _SLAB_PLANE_COUNT, 1, 1)))
                durations = []
                for repeat in range(_REPEAT_COUNT):
                    # A new name bypasses the cache of open file handles.
                    path = path.rename(path.with_name(f"{repeat}{name}"))
                    durations.append(_time_read(path))
                min_seconds[f"{plane_count} planes, s"] = min(durations)
        small_stack_s, large_stack_s = min_seconds.values()
        rows.append({"file": name, **min_seconds, "ratio": f"{large_stack_s / small_stack_s:.1f}"})
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)
