"""Write the tables of nuclei and of foci as CSV or Parquet, and the table of regions as CSV."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ranca_jax.io.text import escape_formula, write_csv
from ranca_jax.io.write.output import ImageResults, Output, WriteContext
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.options import MEASUREMENT_OPTIONS

_MIN_ROWS_PER_GROUP = 250_000


def _pack_bits(values: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(values, bitorder="little"))


def _to_arrow_array(column: np.ndarray) -> pa.Array:
    validity = _pack_bits(~np.ma.getmaskarray(column)) if np.ma.isMaskedArray(column) else None
    # float32 resolves 0.01 px even at whole-brain coordinates, and prints with fewer digits.
    values = np.ascontiguousarray(
        np.ma.filled(column, 0), np.float32 if column.dtype.kind == "f" else None
    )
    # Build from buffers, because pa.array() imports pandas, which takes almost a second.
    data = _pack_bits(values) if values.dtype == bool else pa.py_buffer(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def to_arrow_table(columns: Columns) -> pa.Table:
    """Return `columns` as an Arrow table, with floats as float32 and masked values as nulls."""
    return pa.Table.from_arrays(list(map(_to_arrow_array, columns.values())), list(columns))


def _open_table_writer(path: Path, schema: pa.Schema) -> Any:
    if path.suffix == ".csv":
        return pyarrow.csv.CSVWriter(str(path), schema)
    from pyarrow.parquet import ParquetWriter

    return ParquetWriter(path, schema, compression="zstd", use_dictionary=False)


def _iter_row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join chunks into large row groups: Parquet keeps every group's metadata in memory."""
    pending_tables: list[pa.Table] = []
    row_count = 0
    for table in tables:
        pending_tables.append(table)
        if (row_count := row_count + len(table)) >= _MIN_ROWS_PER_GROUP:
            yield pa.concat_tables(pending_tables)
            pending_tables = []
            row_count = 0
    if pending_tables:
        yield pa.concat_tables(pending_tables)


def _get_time_columns(context: WriteContext) -> dict[str, float]:
    columns = {"time": context.time_index, "time_s": context.time_s}
    return {name: value for name, value in columns.items() if value is not None}


def _write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    with ExitStack() as stack:
        writer = None
        for table in _iter_row_groups(tables):
            writer = writer or stack.enter_context(_open_table_writer(path, table.schema))
            writer.write_table(table)


def _write_nuclei(path: Path, results: ImageResults, context: WriteContext) -> None:
    times = _get_time_columns(context)
    chunks = (
        chunk | {name: np.full(len(chunk["id"]), value) for name, value in times.items()}
        for chunk in results.iter_tables()
    )
    _write_tables(path, map(to_arrow_table, chunks))


def iter_arrow_spot_tables(results: ImageResults) -> Iterator[pa.Table]:
    """Yield the table of the foci of all channels in chunks, with the column `channel` first."""
    for index, channel in enumerate(results.spot_channels):
        text = str(escape_formula(channel)).encode()
        for table in map(to_arrow_table, results.iter_spot_tables(index)):
            offsets = np.arange(len(table) + 1, dtype=np.int32) * len(text)
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text * len(table))]
            channels = pa.Array.from_buffers(pa.string(), len(table), buffers)
            yield table.add_column(0, "channel", channels)


def _write_spots(path: Path, results: ImageResults, context: WriteContext) -> None:
    _write_tables(path, iter_arrow_spot_tables(results))


def _write_regions(path: Path, results: ImageResults, context: WriteContext) -> None:
    write_csv(path, [row | _get_time_columns(context) for row in results.get_region_rows()])


NUCLEI_CSV = Output(
    "_nuclei.csv", lambda request: request.fits_in_memory, _write_nuclei, MEASUREMENT_OPTIONS
)
NUCLEI_PARQUET = Output(
    "_nuclei.parquet",
    lambda request: request.uses_chunked_formats,
    _write_nuclei,
    MEASUREMENT_OPTIONS,
)
REGIONS_CSV = Output(
    "_regions.csv", lambda request: request.has_regions, _write_regions, MEASUREMENT_OPTIONS
)
SPOTS_CSV = Output(
    "_spots.csv",
    lambda request: request.options.spots and request.fits_in_memory,
    _write_spots,
    MEASUREMENT_OPTIONS,
)
SPOTS_PARQUET = Output(
    "_spots.parquet",
    lambda request: request.options.spots and request.uses_chunked_formats,
    _write_spots,
    MEASUREMENT_OPTIONS,
)
OUTPUTS = [NUCLEI_CSV, NUCLEI_PARQUET, REGIONS_CSV, SPOTS_CSV, SPOTS_PARQUET]
