"""Read a result directory from Python."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ranca_jax.blockwise.input_image import get_crop_box
from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.geometry import Box, get_relative_box
from ranca_jax.io.atlas import RegionReader
from ranca_jax.io.image_selection import ImageItem, iter_items_and_errors
from ranca_jax.io.inputs import Input, create_array_input, reopen_input
from ranca_jax.io.label_files import open_label_item
from ranca_jax.io.text import escape_formula, unescape_formula
from ranca_jax.io.write import tables, tiff_images, zarr_images
from ranca_jax.measurement.nuclei import Columns, Spacing
from ranca_jax.measurement.regions import RegionMap
from ranca_jax.options import SEGMENTATION_OPTIONS, Options, parse_options
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.manifest import OutputManifest
from ranca_jax.results.records import ImageRecord, RegionFiles

ARRAY_COPY_FILENAME = "source.npy"  # in the work directory of an input that has no file
_BATCH_ROW_COUNT = 2**18


@dataclass(frozen=True)
class LazyImage:
    """An image that reads only the indexed voxels. `numpy.asarray` reads all of them."""

    volume: Any  # (z, y, x), indexed by three slices

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.volume.shape)
        return shape[1:] if shape[0] == 1 else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.volume.dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        keys = list(key if isinstance(key, tuple) else (key,))
        # Expand the ellipsis; without one, the trailing axes are taken whole.
        ellipsis_index = next((i for i, item in enumerate(keys) if item is Ellipsis), len(keys))
        omitted_count = self.ndim - len(keys) + (ellipsis_index < len(keys))
        keys[ellipsis_index : ellipsis_index + 1] = [slice(None)] * omitted_count
        axis_indices = [
            np.arange(length)[axis_key]
            for length, axis_key in zip(
                self.volume.shape, [0] * (3 - self.ndim) + keys, strict=True
            )
        ]
        if not all(indices.size for indices in axis_indices):
            return np.zeros([indices.size for indices in axis_indices if indices.ndim], self.dtype)
        box = tuple(slice(int(indices.min()), int(indices.max()) + 1) for indices in axis_indices)
        voxels = self.volume[box]
        for axis, indices in reversed(list(enumerate(axis_indices))):
            if indices.ndim == 0 or (np.diff(indices) != 1).any():
                voxels = voxels.take(indices - indices.min(), axis)
        return np.asarray(voxels)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


def _convert_column(name: str, column: Any) -> np.ndarray:
    """Convert an Arrow column to an array. A boolean column with any null is fully masked."""
    is_boolean = name.endswith("_positive") or name in ("touches_border", "from_clump")
    if is_boolean and column.null_count:
        return np.ma.masked_all(len(column), bool)
    if pa.types.is_null(column.type):  # a CSV column in which every cell is blank
        return np.full(len(column), np.nan, bool if is_boolean else float)
    dtype = bool if is_boolean else None if len(column) else float
    return np.asarray(column.to_numpy(zero_copy_only=False), dtype)


@dataclass(frozen=True, eq=False)
class StoredImage:
    """One image's results. Each file is read on first access.

    Attributes:
        name: the prefix of its output files.
        count: its number of nuclei.
        summary: its row of `summary.csv`.
        table: a `pyarrow.Table` with a row for each nucleus.
        spots: a `pyarrow.Table` with a row for each focus; None if no foci were counted.
        regions: the rows of its table of regions; empty if it has none.
        labels: its label image, as a `LazyImage`.
        source: the nuclear channel of its input, as a `LazyImage`.
    """

    directory: ResultDirectory
    record: ImageRecord

    def __repr__(self) -> str:
        return f"StoredImage(name={self.name!r}, count={self.count})"

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self.record.summary or {})

    @property
    def count(self) -> int:
        return int(self.summary["count"])

    @property
    def shape(self) -> tuple[int, ...]:
        """The (z, y, x) shape of the input, before any crop."""
        if self.record.plan:
            return self.record.plan.header.shape
        return (1, *map(int, self.summary["shape"].split("x")))[-3:]

    @property
    def voxel_um(self) -> Spacing | None:
        if self.record.plan:
            return self.record.plan.header.voxel_um
        z, y, x = (1.0, *map(float, (self.summary["voxel_um"] or "0x0").split("x")))[-3:]
        return (z, y, x) if x else None

    @property
    def options(self) -> Options:
        """The options that it was segmented with. The measurement options have their defaults."""
        settings = self.record.settings
        return parse_options(
            **{name: settings[name] for name in SEGMENTATION_OPTIONS & {*settings}}
        )

    @property
    def crop_box(self) -> Box:
        """The box of the input that was segmented: the crop, or the full image."""
        return get_crop_box(self.shape, self.options)

    def find_output(self, *suffixes: str) -> Path | None:
        """Return the first existing output with one of these suffixes."""
        paths = (self.directory.path / (self.name + suffix) for suffix in suffixes)
        return next(
            (path for path in paths if path.name in self.record.outputs and path.exists()), None
        )

    def is_output_unmodified(self, path: Path) -> bool:
        return OutputManifest(self.directory.path, self.record.checksums).is_unmodified(path.name)

    def iter_record_batches(
        self, column_names: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch | pa.Table]:
        """Yield the table of nuclei in one or more chunks. Other columns may be omitted."""
        path = self.find_output(tables.NUCLEI_PARQUET.suffix, tables.NUCLEI_CSV.suffix)
        if path is None:
            raise RancaError(
                f"the table of nuclei of {self.name} is missing: "
                f"run `ranca measure {self.directory.path}` to write it again"
            )
        with wrap_read_errors(path):
            if path.suffix == ".csv":
                yield pyarrow.csv.read_csv(path)
                return
            from pyarrow.parquet import ParquetFile

            with ParquetFile(path) as file:
                columns = column_names and [
                    name for name in column_names if name in file.schema.names
                ]
                batches = file.iter_batches(_BATCH_ROW_COUNT, columns=columns)
                yield from batches if file.metadata.num_rows else [file.read()]

    def iter_column_chunks(self, column_names: Sequence[str] | None = None) -> Iterator[Columns]:
        """Yield the same chunks as arrays by name. A marker that has no calls is masked."""
        for batch in self.iter_record_batches(column_names):
            yield {name: _convert_column(name, batch[name]) for name in batch.schema.names}

    @cached_property
    def table(self) -> pa.Table:
        return pa.concat_tables(pa.table(batch) for batch in self.iter_record_batches())

    @cached_property
    def spots(self) -> pa.Table | None:
        return self._read_spots() if self.record.settings.get("spots") else None

    def _read_spots(self, column_names: list[str] | None = None) -> pa.Table:
        path = self.find_output(tables.SPOTS_PARQUET.suffix, tables.SPOTS_CSV.suffix)
        if path is None or not self.is_output_unmodified(path):
            raise RancaError(
                f"the table of foci of {self.name} is missing or was edited: run `ranca measure "
                f"{self.directory.path}` with its --spots and --overwrite"
            )
        with wrap_read_errors(path):
            if path.suffix == ".csv":
                options = pyarrow.csv.ConvertOptions(
                    column_types={"channel": pa.string()}, include_columns=column_names
                )
                return pyarrow.csv.read_csv(path, convert_options=options)
            from pyarrow.parquet import read_table

            return read_table(path, columns=column_names)

    def read_spot_columns(self, channel: str, column_names: Sequence[str]) -> Columns:
        """Return the columns `column_names` of the foci in `channel`, as arrays."""
        from pyarrow.compute import field

        table = self._read_spots(["channel", *column_names])
        table = table.filter(field("channel") == escape_formula(channel))
        return {name: _convert_column(name, table[name]) for name in column_names}

    @cached_property
    def regions(self) -> list[dict[str, Any]]:
        path = self.directory.path / (self.name + tables.REGIONS_CSV.suffix)
        if path.name not in self.record.outputs:
            return []
        if not self.is_output_unmodified(path):
            raise RancaError(
                f"{path} is missing or was edited: run `ranca measure` with its --regions and "
                "--overwrite"
            )
        with wrap_read_errors(path):
            options = pyarrow.csv.ConvertOptions(column_types={"name": pa.string()})
            rows = pyarrow.csv.read_csv(path, convert_options=options).to_pylist()
        return [row | {"name": unescape_formula(row["name"])} for row in rows]

    def read_region_map(self, region_files: RegionFiles | None = None) -> RegionMap | None:
        """Read the regions in `region_files`; by default those that the image was measured in."""
        region_files = region_files or self.record.region_files
        if region_files is None:
            return None
        reader = RegionReader(region_files.names)
        source = reader.resolve_source(region_files.regions, self.record.region_file_stems)
        return reader.read_region_map(source, region_files.hemispheres, self.shape, self.voxel_um)

    @property
    def label_path(self) -> Path | None:
        return self.find_output(tiff_images.LABELS.suffix, zarr_images.LABELS.suffix)

    @cached_property
    def labels(self) -> LazyImage:
        if self.label_path is None:
            raise RancaError(
                f"{self.name} has no label image: run `ranca measure {self.directory.path} "
                "--write-labels`"
            )
        return LazyImage(open_label_item(self.label_path).get_channel(0))

    def read_labels(self, box: Box) -> np.ndarray:
        """Return the labels in `box`, which is in the input's coordinates and within `crop_box`."""
        return np.asarray(self.labels.volume[get_relative_box(box, self.crop_box)])

    @cached_property
    def input(self) -> Input:
        record = self.record
        if not record.is_array:
            return reopen_input(record.find_input_path(self.directory.path), record.origin)
        copy_path = self.directory.get_work_directory(self.name) / ARRAY_COPY_FILENAME
        if not copy_path.exists():
            raise RancaError(
                f"{self.name} was an array, and {self.directory.path} has no copy of it: "
                "pass it to `segment_files` again"
            )
        return create_array_input(record.relative_input_path, np.load(copy_path, mmap_mode="r"))

    @cached_property
    def image_item(self) -> ImageItem:
        items = iter_items_and_errors(self.input.sources, self.options.axes, str(self.input.path))
        for item in items:
            if (
                isinstance(item, ImageItem)
                and item.suffix == self.record.item_suffix
                and item.shape == self.shape
            ):
                return item
        raise RancaError(
            f"{self.input.path} has changed since it was counted: run `ranca segment` again"
        )

    @cached_property
    def source(self) -> LazyImage:
        volume, _ = self.image_item.select_nuclear_channel(self.options.channel)
        return LazyImage(volume)


class Results(Mapping[str, StoredImage]):
    """A result directory's finished images, by name. An input's file name is accepted as a key too.

    Attributes:
        path: the result directory.
        summary: the rows of `summary.csv`.
    """

    def __init__(self, directory: ResultDirectory) -> None:
        self.path = directory.path
        self._images = {
            record.name: StoredImage(directory, record)
            for record in directory.read_records()
            if record.summary
        }
        self.summary = [image.summary for image in self._images.values()]

    def __getitem__(self, name: str) -> StoredImage:
        if name in self._images:
            return self._images[name]
        matches = [image for image in self._images.values() if image.summary["image"] == name]
        if len(matches) != 1:
            raise KeyError(name)
        return matches[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r}, images={len(self)})"


def open_results(folder: str | Path) -> Results:
    """Open a result directory of this release or an earlier one.

    Args:
        folder: a directory that `segment_files` or `measure` wrote.

    Returns:
        A mapping from each finished image's name to its `StoredImage`.

    >>> import tempfile, ranca_jax
    >>> from ranca_jax.simulate import CULTURE, simulate
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = ranca_jax.segment_files({"field": simulate((96, 96), CULTURE)[0]}, directory)
    ...     field = open_results(directory)["field"]
    ...     len(field.table) == field.count == field.labels[:].max(), field.source.shape
    (np.True_, (96, 96))
    """
    return Results(ResultDirectory.open_existing(folder))
