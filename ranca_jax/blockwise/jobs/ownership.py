"""Assigning each nucleus to exactly one slab: the one that contains its centroid."""

import numpy as np

from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.blockwise.store import BlockResult
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, get_relative_box
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.measurement.nuclei import Columns, RegionProperties, measure_nuclei
from ranca_jax.run_length import RunLengthLabels

NON_FINITE_COUNT_KEY = "missing"  # the quality statistic that counts NaN and infinite voxels


def measure_owned_nuclei(
    header: ImageHeader,
    voxels: np.ndarray,
    runs: RunLengthLabels,
    extra_columns: Columns,
    window: Box,
    slab: Box,
) -> BlockResult:
    """Measure the nuclei of `window` whose centroids are in `slab`.

    Args:
        header: The image's metadata.
        voxels: The nuclear channel in `window`.
        runs: The nuclei, in coordinates relative to `window`.
        extra_columns: Columns to add to the table, indexed by label id.
        window: The slab plus its halo, in image coordinates.
        slab: The box that owns the nuclei, in image coordinates.

    Returns:
        The rows of the owned nuclei, and their runs in image coordinates, renumbered from 1.
    """
    origin = get_box_origin(window)
    is_present = np.bincount(runs.label_ids) > 0
    nuclei = RegionProperties.from_runs(
        runs._replace(label_ids=is_present.cumsum()[runs.label_ids]).translate(origin)
    )
    centroid_voxels = np.floor(nuclei.centroids.T + 0.5) - get_box_origin(slab)
    is_owned = ((centroid_voxels >= 0) & (centroid_voxels < get_box_shape(slab))).all(1)
    if not is_owned.all():
        nuclei = nuclei.select_nuclei(is_owned)
    owned_ids = np.flatnonzero(is_present)[is_owned]
    run_sums = nuclei.runs.translate(-origin).sum_intensities(fill_non_finite(voxels))
    columns = (
        measure_nuclei(nuclei, header.shape, header.voxel_um)
        | {"mean_intensity": nuclei.compute_means(run_sums)}
        | {name: values[owned_ids] for name, values in extra_columns.items()}
    )
    slab_voxels = voxels[get_relative_box(slab, window)]
    non_finite_count = (
        int(np.count_nonzero(~np.isfinite(slab_voxels))) if voxels.dtype.kind == "f" else 0
    )
    return BlockResult(columns, nuclei.runs, {NON_FINITE_COUNT_KEY: non_finite_count})
