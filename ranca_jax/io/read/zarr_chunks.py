"""Readers of Zarr arrays that do not mistake an unavailable chunk for an empty one.

Zarr stores no file for a chunk that has only the fill value, and reads any missing file as such.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import Array, ArrayKey, FileArray
from ranca_jax.io.urls import RemotePath

_METADATA_FILENAMES = ("zarr.json", ".zarray", ".zgroup")
_PROBE_LENGTH = 4  # of the box in which a coarser level is sampled, in its voxels


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a URL, or the directory of a Zarr array or group."""
    return any((path / filename).exists() for filename in _METADATA_FILENAMES)


def _iter_chunks(array: Any, key: ArrayKey) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yield the grid index and the file name of each chunk or shard that `array[key]` reads."""
    axis_indices = (
        np.unique(np.arange(length)[axis_key] // chunk_length).tolist()
        for length, axis_key, chunk_length in zip(
            array.shape, key, array.shards or array.chunks, strict=True
        )
    )
    for index in product(*axis_indices):
        yield index, array.metadata.encode_chunk_key(index)


@dataclass(frozen=True)
class _LocalReader:
    array: Any
    directory: Path

    def _check_accessible(self) -> None:
        if not is_zarr(self.directory):
            raise RancaError(
                f"{self.directory} is not accessible: mount it on every machine, "
                "and run again to resume"
            )

    def read(self, key: ArrayKey) -> np.ndarray:
        self._check_accessible()
        voxels = np.asarray(self.array[key])
        self._check_accessible()
        return voxels

    def list_files(self, key: ArrayKey) -> Iterator[Path]:
        yield from (self.directory / filename for filename in _METADATA_FILENAMES)
        yield from (self.directory / name for _, name in _iter_chunks(self.array, key))


@dataclass(frozen=True)
class _RemoteReader:
    """Reads `array`, whose store is a `RemoteStore`, with `coarser_array` as its next level."""

    array: Any
    coarser_array: Any = None

    @property
    def _url(self) -> RemotePath:
        url: RemotePath = self.array.store.url / self.array.path
        return url

    @property
    def _metadata_url(self) -> RemotePath:
        return self._url / ("zarr.json" if self.array.metadata.zarr_format == 3 else ".zarray")

    def _has_data_in_coarser_level(self, chunk_index: tuple[int, ...]) -> bool:
        """Return whether most voxels of the next level have data, near a chunk's centre."""
        if (coarser := self.coarser_array) is None:
            return False
        chunk_shape = np.array(self.array.shards or self.array.chunks)
        scale = np.divide(coarser.shape, self.array.shape)
        starts = chunk_index * chunk_shape * scale
        stops = np.minimum(starts + chunk_shape * scale, coarser.shape)
        # Downsampling mixes in the neighbouring chunks, so stay 2 voxels inside a resampled axis.
        if ((scale < 1) & (stops - starts < _PROBE_LENGTH + 4)).any():
            return False
        lengths = np.minimum(stops - starts, _PROBE_LENGTH)
        origin = ((starts + stops - lengths) / 2).round().astype(int)
        voxels = coarser[
            tuple(map(slice, origin, origin + lengths.round().astype(int), strict=True))
        ]
        return bool(np.mean(np.nan_to_num(voxels) != np.nan_to_num(coarser.fill_value or 0)) > 0.5)

    def _check_chunks_empty(self, chunks: Sequence[tuple[tuple[int, ...], str]]) -> None:
        """Raise if there is evidence that any of the `chunks` that were not found has data."""
        from ranca_jax.io.read.remote_stores import fetch_versions

        urls = [self._url / name for _, name in chunks]
        store_version, *versions = fetch_versions([self._metadata_url, *urls])
        for (index, _), url, version in zip(chunks, urls, versions, strict=True):
            if version or not store_version:
                raise RancaError(
                    f"the server failed to deliver {url}: run the same command again to resume"
                )
            if self._has_data_in_coarser_level(index):
                raise RancaError(
                    f"{url} is missing, although the next pyramid level has data there: "
                    "complete the upload, and run the same command again to resume"
                )

    def read(self, key: ArrayKey) -> np.ndarray:
        import zarr
        from zarr.storage import StorePath

        from ranca_jax.io.read.remote_stores import RemoteStore

        store = RemoteStore(self.array.store.url)  # a new one, to record this read's missing keys
        array = zarr.Array(zarr.AsyncArray(self.array.metadata, StorePath(store, self.array.path)))
        voxels = np.asarray(array[key])
        if store.missing_keys:
            self._check_chunks_empty(
                [
                    (index, name)
                    for index, name in _iter_chunks(array, key)
                    if (array.store_path / name).path in store.missing_keys
                ]
            )
        return voxels

    def list_files(self, key: ArrayKey) -> Iterator[Path]:
        yield self._metadata_url
        yield from (self._url / name for _, name in _iter_chunks(self.array, key))


def wrap_zarr_array(array: Any, coarse_levels: Sequence[Any] = ()) -> Array:
    """Wrap a Zarr array so that a read fails if its data are unavailable.

    Args:
        array: An array on disk or in a `RemoteStore`. Any other array is returned unchanged.
        coarse_levels: The other arrays of its pyramid, from fine to coarse.
    """
    store = getattr(array, "store", None)
    reader: _LocalReader | _RemoteReader
    if isinstance(getattr(store, "url", None), RemotePath):
        reader = _RemoteReader(array, *coarse_levels[:1])
    elif isinstance(root := getattr(store, "root", None), Path):
        reader = _LocalReader(array, root.resolve() / array.path)
    else:
        return array  # type: ignore[no-any-return]
    levels = tuple(map(wrap_zarr_array, coarse_levels))
    return FileArray(array.shape, array.dtype, reader.read, reader.list_files, levels)
