"""The readers' common result: a lazy array with named axes, and (z, y, x) views of it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.geometry import Box
from ranca_jax.io.fingerprints import compute_stat_fingerprint

MAX_VOXELS = 2**46  # 17 mouse brains
MAX_DECODED_BYTES = 2**33  # of a plane, strip or chunk that cannot be decoded partially

ArrayKey = tuple[Any, ...]  # an index or a slice for each axis of an array
VoxelSize = tuple[float | None, float | None, float | None]  # (z, y, x) in um; None if unknown
UNKNOWN_VOXEL_SIZE: VoxelSize = (None, None, None)
FULL_BOX: Box = (slice(None),) * 3

# The lengths of OME-XML's UnitsLength and of OME-Zarr, by symbol and by name.
_SI_PREFIXES = {
    "Y yotta": 24, "Z zetta": 21, "E exa": 18, "P peta": 15, "T tera": 12, "G giga": 9,
    "M mega": 6, "k kilo": 3, "h hecto": 2, "da deca": 1, " ": 0, "d deci": -1, "c centi": -2,
    "m milli": -3, "µ micro": -6, "n nano": -9, "p pico": -12, "f femto": -15, "a atto": -18,
    "z zepto": -21, "y yocto": -24,
}  # fmt: skip
_MICROMETRES_PER_UNIT = {
    **{
        unit: 10.0 ** (exponent + 6)
        for prefixes, exponent in _SI_PREFIXES.items()
        for symbol, name in [prefixes.split(" ")]
        for unit in (f"{symbol}m", f"{name}meter", f"{name}metre")
    },
    **dict.fromkeys(["μm", "um", "\\u00b5m", "micron", "microns"], 1.0),
    **dict.fromkeys(["\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", "\N{ANGSTROM SIGN}"], 1e-4),
    "angstrom": 1e-4,
    "thou": 25.4,
    "li": 25_400 / 12,
    "pt": 25_400 / 72,
    "in": 25_400.0,
    **dict.fromkeys(["ft", "foot"], 304_800.0),
    **dict.fromkeys(["yd", "yard"], 914_400.0),
    **dict.fromkeys(["mi", "mile"], 1.609344e9),
    "ua": 1.495978707e17,
    "ly": 9.4607304725808e21,
    **dict.fromkeys(["pc", "parsec"], 3.0856775814914e22),
}
# The time units of ImageJ, OME-XML and OME-Zarr.
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["µs", "us", "usec", "microsecond"], 1e-6),
    **dict.fromkeys(["ms", "msec", "millisecond"], 1e-3),
    **dict.fromkeys(["s", "sec", "second", "seconds"], 1.0),
    **dict.fromkeys(["min", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86_400.0),
}


def to_micrometres(length: Any, unit: object) -> float | None:
    """Convert `length` from `unit`. Return None for an unknown unit or an invalid length.

    ImageJ's "inch" is unknown on purpose: it marks a screen or printer resolution.
    """
    factor = _MICROMETRES_PER_UNIT.get(str(unit)) or _MICROMETRES_PER_UNIT.get(str(unit).lower())
    return float(length) * factor if factor and length and 0 < float(length) < math.inf else None


def to_seconds(duration: Any, unit: object) -> float | None:
    """Convert `duration` from `unit`. Return None for an unknown unit or an invalid duration."""
    factor = _SECONDS_PER_UNIT.get(str(unit))
    is_valid = factor and isinstance(duration, int | float) and 0 < duration < math.inf
    return duration * factor if is_valid else None


class Array(Protocol):
    """The interface that NumPy, Zarr and Dask arrays have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any: ...


@dataclass(frozen=True)
class FileArray:
    """A lazy array that holds no file handle, so that it can be pickled for a worker."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[ArrayKey], np.ndarray]
    list_files: Callable[[ArrayKey], Iterable[Path]] | None = None  # those that `read` accesses
    coarse_levels: tuple[Array, ...] = ()  # downsampled copies with its axes, from fine to coarse

    def __getitem__(self, key: ArrayKey) -> np.ndarray:
        return self.read(key)


def _list_single_file(path: Path, key: ArrayKey) -> list[Path]:
    return [path]


def create_file_array(
    path: Path, shape: Sequence[int], dtype: Any, read: Callable[[ArrayKey], np.ndarray]
) -> FileArray:
    """Return a lazy array of `shape` and `dtype`, whose `read` accesses only the file `path`."""
    return FileArray(tuple(shape), np.dtype(dtype), read, partial(_list_single_file, path))


def read_by_planes(
    shape: Sequence[int],
    leading_axis_count: int,
    read_plane: Callable[[tuple[int, ...], ArrayKey], np.ndarray],
    key: ArrayKey,
) -> np.ndarray:
    """Index an array that is stored as separate planes (or other subarrays).

    Args:
        shape: The shape of the full array.
        leading_axis_count: The number of leading axes that select a plane.
        read_plane: Reads one plane, given its leading indices and the remainder of `key`.
        key: An index or a slice for each axis.

    Returns:
        The equivalent of `array[key]`.
    """
    axis_indices = [
        np.arange(length)[axis_key]
        for length, axis_key in zip(shape[:leading_axis_count], key, strict=False)
    ]
    planes = [
        read_plane(plane_index, key[leading_axis_count:])
        for plane_index in product(*(indices.ravel().tolist() for indices in axis_indices))
    ]
    leading_shape = [len(indices) for indices in axis_indices if indices.ndim]
    if not leading_shape:
        return planes[0]
    return np.stack(planes).reshape(*leading_shape, *planes[0].shape)


class CoordinateTransform(NamedTuple):
    """An OME-Zarr image's (z, y, x) transform. Labels reuse it so that they overlay the image."""

    scale: tuple[float, ...]
    translation: tuple[float, ...]
    units: tuple[str | None, ...]


@dataclass(frozen=True)
class ImageSource:
    """One scene of a file: its lazy pixel array and its metadata.

    Attributes:
        array: The pixels.
        axes: A letter for each axis: one of TCZYX, S (color sample), P (position) or ? (unknown).
        voxel_um: The (z, y, x) voxel size in micrometres, with None where it is unknown.
        channels: The channel names, if the file has them.
        scene: The scene name, if the file has one.
        decodes_full_planes: Whether reading a crop decodes much more of the plane than the crop.
        placement: The coordinate transform of an OME-Zarr image.
        series_plane_count: The plane count of the multi-file volume that this file is a plane of,
            according to its metadata, or 0.
        palette_indices: The raw indices of a palette image.
        is_result: Whether `ranca segment` wrote the file.
        stains: For channels that are named after their files, the names in the files' metadata.
        stage_position_um: The (z, y, x) stage position in micrometres, with NaN where unknown.
        is_mosaic: Whether it is assembled from tiles, to which any --axes already applied.
        time_step_s: The interval between time points in seconds, or None if it is unknown.
    """

    array: Array
    axes: str
    voxel_um: VoxelSize = UNKNOWN_VOXEL_SIZE
    channels: tuple[str, ...] = ()
    scene: str = ""
    decodes_full_planes: bool = False
    placement: CoordinateTransform | None = None
    series_plane_count: int = 0
    palette_indices: Array | None = None
    is_result: bool = False
    stains: tuple[str, ...] = ()
    stage_position_um: tuple[float, ...] | None = None
    is_mosaic: bool = False
    time_step_s: float | None = None

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The length of each axis, by its letter."""
        return dict(zip(self.axes, self.array.shape, strict=True))


def _read_stacked(arrays: Sequence[Array], index: tuple[int, ...], key: ArrayKey) -> np.ndarray:
    return np.asarray(arrays[index[0]][key])


def _list_stacked_files(arrays: Sequence[Any], key: ArrayKey) -> Iterator[Path]:
    for array in arrays[key[0]] if isinstance(key[0], slice) else [arrays[key[0]]]:
        yield from array.list_files(key[1:])


def stack_sources(sources: Sequence[ImageSource], axis: str) -> ImageSource:
    """Lazily stack `sources` of equal shape along a new first axis, whose letter is `axis`."""
    first = sources[0]
    arrays = [source.array for source in sources]
    shape = (len(sources), *first.array.shape)
    can_list_files = all(isinstance(array, FileArray) and array.list_files for array in arrays)
    levels = zip(*(getattr(array, "coarse_levels", ()) for array in arrays), strict=False)
    stacked_array = FileArray(
        shape,
        np.result_type(*{array.dtype for array in arrays}),
        partial(read_by_planes, shape, 1, partial(_read_stacked, arrays)),
        partial(_list_stacked_files, arrays) if can_list_files else None,
        tuple(
            stack_sources([replace(first, array=array) for array in level], axis).array
            for level in levels
        ),
    )
    return replace(
        first,
        array=stacked_array,
        axes=axis + first.axes,
        decodes_full_planes=any(source.decodes_full_planes for source in sources),
        palette_indices=None,
    )


def check_size(source_name: object, shape: tuple[int, ...], decoded_bytes: int = 0) -> None:
    """Raise RancaError if an image is empty or exceeds a size limit.

    Args:
        source_name: The path or name to report.
        shape: The shape that the header declares.
        decoded_bytes: The size of the smallest unit that can be decoded, in bytes.
    """
    if not math.prod(shape):
        raise RancaError(f"{source_name} has no pixels: its shape is {shape}")
    if math.prod(shape) > MAX_VOXELS:
        raise RancaError(
            f"{source_name} declares the shape {shape}, which exceeds the limit of "
            f"{MAX_VOXELS:.0e} voxels: check whether its header is damaged"
        )
    if decoded_bytes > MAX_DECODED_BYTES:
        raise RancaError(
            f"{source_name} declares a plane or chunk of {decoded_bytes / 2**30:.0f} GiB, which "
            f"exceeds the limit of {MAX_DECODED_BYTES // 2**30} GiB: save it tiled, or as OME-Zarr"
        )


@dataclass(frozen=True)
class Volume:
    """A (z, y, x) view of one channel, time point and position. Indexing with a box reads it."""

    source: ImageSource
    fixed_indices: Mapping[str, int] = field(default_factory=dict)  # for the non-spatial axes
    name: str = "the image"  # for error messages
    is_unsigned: bool = False  # whether to read int16 values as uint16

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.axis_sizes.get(axis, 1) for axis in "ZYX")

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.is_unsigned else self.source.array.dtype).newbyteorder(
            "="
        )

    def _build_key(self, box: Box) -> ArrayKey:
        axis_keys: dict[str, Any] = {**self.fixed_indices, **dict(zip("ZYX", box, strict=True))}
        return tuple(axis_keys.get(axis, 0) for axis in self.source.axes)

    def __getitem__(self, box: Box) -> np.ndarray:
        with wrap_read_errors(self.name):
            voxels = np.asarray(self.source.array[self._build_key(box)])
        spatial_axes = [axis for axis in self.source.axes if axis in "ZYX"]
        voxels = voxels.transpose(np.argsort(spatial_axes)[::-1])  # ZYX is in descending order
        return np.ascontiguousarray(voxels, self.dtype).reshape(-1, *voxels.shape[-2:])

    def list_files(self, box: Box) -> Iterable[Path] | None:
        """Return the files that store `box`, or None if they are unknown."""
        array = self.source.array
        if isinstance(array, FileArray) and array.list_files:
            return array.list_files(self._build_key(box))
        return None

    def compute_stat_fingerprint(self, box: Box) -> str | None:
        """Return the stat fingerprint of the files that store `box`, or None if they're unknown."""
        files = self.list_files(box)
        return None if files is None else compute_stat_fingerprint(files)
