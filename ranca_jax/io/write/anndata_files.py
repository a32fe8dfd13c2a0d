"""Write the table of nuclei as an AnnData file, for scanpy and squidpy."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.write.output import ImageResults, Output, OutputRequest, WriteContext
from ranca_jax.measurement.nuclei import Columns, concatenate_tables
from ranca_jax.options import MEASUREMENT_OPTIONS

MAX_NUCLEUS_COUNT = 10_000_000  # the whole table is in memory while it is written
_POSITION_COLUMNS = {f"{axis}_{unit}" for axis in "zyx" for unit in ("px", "um")}
# Numeric columns that describe a nucleus's identity or detection, and are no features to cluster.
_ANNOTATION_COLUMNS = {"id", "region", "confidence", "doubt", *_POSITION_COLUMNS}


def _is_requested(request: OutputRequest) -> bool:
    if request.options.anndata and not find_spec("anndata"):
        raise RancaError(
            '--anndata requires the "anndata" extra: in the ranca-jax directory, '
            'run pip install ".[anndata]"'
        )
    return request.options.anndata


def _load_table(results: ImageResults) -> Columns:
    chunks = []
    row_count = 0
    for chunk in results.iter_tables():
        chunks.append(chunk)
        if (row_count := row_count + len(chunk["id"])) > MAX_NUCLEUS_COUNT:
            raise RancaError(
                f"--anndata holds at most {MAX_NUCLEUS_COUNT:,} nuclei, and this image has more: "
                "run the command again without it, and read the Parquet table"
            )
    return concatenate_tables(chunks)


def _write_anndata(path: Path, results: ImageResults, context: WriteContext) -> None:
    import anndata
    import pandas as pd

    table = _load_table(results)
    features = {
        name: np.ma.filled(values.astype(np.float32), np.nan)
        for name, values in table.items()
        if name not in _ANNOTATION_COLUMNS and values.dtype != bool
    }
    annotations = {
        name: pd.arrays.BooleanArray(values.data, np.ma.getmaskarray(values))
        if isinstance(values, np.ma.MaskedArray)
        else values
        for name, values in table.items()
        if name not in features
    }
    codes = np.zeros(len(table["id"]), np.int8)
    annotations |= {
        name: pd.Categorical.from_codes(codes, [text])
        for name, text in context.image_annotations.items()
        if name not in table
    }
    image_name = context.image_annotations["name"]
    row_names = [f"{image_name}_{label_id}" for label_id in table["id"].tolist()]
    unit = "um" if context.voxel_um else "px"
    position_names = [name for axis in "xyz" if (name := f"{axis}_{unit}") in table]

    def escape_name(name: str) -> str:
        return name.replace("/", "_")  # HDF5 would read a path

    anndata.AnnData(
        X=np.column_stack(list(features.values())),
        obs=pd.DataFrame(annotations, row_names).rename(columns=escape_name),
        var=pd.DataFrame(index=list(features)),
        obsm={"spatial": np.column_stack([table[name] for name in position_names])},
        uns={"spatial_unit": unit},
    ).write_h5ad(path)


OUTPUTS = [Output("_nuclei.h5ad", _is_requested, _write_anndata, MEASUREMENT_OPTIONS)]
