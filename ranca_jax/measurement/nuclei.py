"""The nucleus table: position, size and shape, measured from run-length labels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.options import Length
from ranca_jax.run_length import RunLengthLabels

Columns = dict[str, np.ndarray]
Spacing = tuple[float, float, float]  # (z, y, x) in micrometres
_CHORD_COLUMN = "_chord_px"  # the mean, over a nucleus's voxels, of the length of the voxel's run
# The (shift, multiplier) of each round of the hash in `compute_sampling_keys`, from SplitMix64.
_HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0x9E3779B97F4A7C15))


class RegionProperties(NamedTuple):
    """Nuclei with consecutive label ids from 1. Index k of each array is label k + 1."""

    runs: RunLengthLabels
    voxel_counts: np.ndarray
    centroids: np.ndarray  # (3, nucleus count), in voxels

    @classmethod
    def from_runs(cls, runs: RunLengthLabels) -> RegionProperties:
        """Measure `runs`, whose label ids must be consecutive from 1."""
        voxel_counts = np.bincount(runs.label_ids, runs.length)[1:]
        coordinate_sums = [
            np.bincount(runs.label_ids, coordinates * runs.length)[1:]
            for coordinates in _compute_run_midpoints(runs)
        ]
        return cls(runs, voxel_counts, np.array(coordinate_sums) / voxel_counts)

    def compute_means(self, run_sums: np.ndarray) -> np.ndarray:
        """Return each nucleus's mean of a voxel value, given that value's sum over each run."""
        return np.bincount(self.runs.label_ids, run_sums)[1:] / self.voxel_counts

    def select_nuclei(self, mask: np.ndarray) -> RegionProperties:
        """Return the nuclei for which `mask` is true, renumbered from 1."""
        runs = self.runs.select_runs(mask[self.runs.label_ids - 1])
        runs = runs._replace(label_ids=mask.cumsum()[runs.label_ids - 1])
        return RegionProperties(runs, self.voxel_counts[mask], self.centroids[:, mask])


def _compute_run_midpoints(runs: RunLengthLabels) -> np.ndarray:
    return runs.start + np.outer([0, 0, 0.5], runs.length - 1)


def _compute_axis_lengths(nuclei: RegionProperties, spacing: np.ndarray) -> np.ndarray:
    """Return the axis lengths of the ellipse or ellipsoid with each nucleus's second moments.

    The result has shape (nucleus count, ndim), longest axis first, in the unit of `spacing`.
    """
    ndim = len(spacing)
    runs = nuclei.runs
    offsets = (_compute_run_midpoints(runs) - nuclei.centroids[:, runs.label_ids - 1])[-ndim:]
    moments = np.zeros((len(nuclei.voxel_counts), ndim, ndim))
    for i, j in zip(*np.tril_indices(ndim), strict=True):
        # Voxels are boxes, not points, so that a nucleus in a single plane has a thickness.
        run_variance = (runs.length**2 if i == ndim - 1 else 1) / 12 if i == j else 0
        run_moments = (offsets[i] * offsets[j] + run_variance) * runs.length
        moments[:, i, j] = nuclei.compute_means(run_moments)
    variances = np.linalg.eigvalsh(moments * np.outer(spacing, spacing))[:, ::-1]
    return np.sqrt(variances * (16 if ndim == 2 else 20))


def build_size_columns(voxel_counts: np.ndarray, is_2d: bool, voxel_um: Spacing | None) -> Columns:
    """Return the area or volume in pixels and, if `voxel_um` is known, in micrometres."""
    size_name = "area" if is_2d else "volume"
    ndim = 2 if is_2d else 3
    columns = {f"{size_name}_px": voxel_counts.astype(np.int64)}
    if voxel_um:
        columns[f"{size_name}_um{ndim}"] = voxel_counts * np.prod(voxel_um[-ndim:])
    return columns


def measure_nuclei(
    nuclei: RegionProperties, shape: tuple[int, ...], voxel_um: Spacing | None
) -> Columns:
    """Measure the position, size and shape of each nucleus.

    Args:
        nuclei: the nuclei, in the coordinates of the full image.
        shape: the (z, y, x) shape of the full image. An image with one plane is 2D.
        voxel_um: the voxel size in micrometres. With None, lengths are in pixels.

    Returns:
        The geometric columns of the nucleus table.
    """
    ndim = 2 if shape[0] == 1 else 3
    spacing = np.array(voxel_um or (1, 1, 1), float)[-ndim:]
    unit = "um" if voxel_um else "px"
    axes = "zyx"[-ndim:]
    centroids = nuclei.centroids[-ndim:]
    columns = {f"{axis}_px": values for axis, values in zip(axes, centroids, strict=True)}
    # The table has all pixel columns before the micrometre columns.
    columns |= build_size_columns(nuclei.voxel_counts, ndim == 2, None)
    if voxel_um:
        for axis, values, step in zip(axes, centroids, spacing, strict=True):
            columns[f"{axis}_um"] = values * step
        columns |= build_size_columns(nuclei.voxel_counts, ndim == 2, voxel_um)
    axis_lengths = _compute_axis_lengths(nuclei, spacing)
    runs = nuclei.runs
    last_voxels = runs.start + np.outer([0, 0, 1], runs.length - 1)
    is_border = ((runs.start == 0) | (last_voxels == np.array(shape)[:, None] - 1))[-ndim:].any(0)
    return columns | {
        f"diameter_{unit}": (nuclei.voxel_counts * spacing.prod() * 2 * ndim / np.pi) ** (1 / ndim),
        f"major_axis_{unit}": axis_lengths[:, 0],
        f"minor_axis_{unit}": axis_lengths[:, -1],
        "ovality": axis_lengths[:, 0] / axis_lengths[:, -1],
        "touches_border": nuclei.compute_means(is_border) > 0,
        _CHORD_COLUMN: nuclei.compute_means(runs.length.astype(float) ** 2),
    }


def get_centroids(columns: Columns) -> np.ndarray:
    """Return the (z, y, x) centroids in voxels, with shape (3, nucleus count). In 2D, z is 0."""
    return np.array(
        [columns.get("z_px", 0 * columns["y_px"]), columns["y_px"], columns["x_px"]], float
    )


def get_diameters(columns: Columns) -> tuple[np.ndarray, str]:
    """Return the equivalent diameters and their unit, "um" or "px"."""
    unit = "um" if "diameter_um" in columns else "px"
    return columns[f"diameter_{unit}"], unit


def get_voxel_counts(columns: Columns) -> np.ndarray:
    return columns["volume_px" if "volume_px" in columns else "area_px"]


def estimate_typical_width_px(columns: Columns) -> float | None:
    """Return the median in-plane nucleus width, or None for an empty table.

    The median is weighted by width, so that debris and fragments do not dominate it.
    """
    # The mean length of the run through a random voxel, over the diameter of a sphere or a disc.
    chord_ratio = 3 / 4 if "z_px" in columns else 8 / (3 * np.pi)
    widths = np.sort(columns[_CHORD_COLUMN]) / chord_ratio
    if not len(widths):
        return None
    return round(float(widths[np.searchsorted(widths.cumsum(), widths.sum() / 2)]), 1)


def convert_to_table_units(length: Length, voxel_um: Spacing | None) -> float:
    """Return `length` in micrometres if `voxel_um` is known, and otherwise in pixels."""
    if length.unit == "um" and voxel_um is None:
        raise RancaError(
            f"the length {length.value:g} um needs a pixel size, and the image has none: "
            "pass --voxel-size, or give the length in px"
        )
    return length.value * (voxel_um[2] if voxel_um and length.unit == "px" else 1)


def concatenate_tables(table_chunks: Sequence[Columns]) -> Columns:
    """Concatenate the rows of tables with the same columns, preserving masks."""
    if len(table_chunks) == 1:
        return table_chunks[0]

    def concatenate_column(name: str) -> np.ndarray:
        arrays = [chunk[name] for chunk in table_chunks]
        concatenate = np.ma.concatenate if np.ma.isMaskedArray(arrays[0]) else np.concatenate
        return np.asanyarray(concatenate(arrays))

    return {name: concatenate_column(name) for name in table_chunks[0]}


def select_rows(columns: Columns, selection: np.ndarray | slice) -> Columns:
    return {name: values[selection] for name, values in columns.items()}


def compute_sampling_keys(columns: Columns) -> np.ndarray:
    """Return a pseudo-random number from 0 to 1 for each nucleus, as a hash of its centroid."""
    z, y, x = np.round(8 * get_centroids(columns)).astype(np.uint64)
    hashes = (z << np.uint64(44)) ^ (y << np.uint64(22)) ^ x
    for shift, multiplier in _HASH_ROUNDS:
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
    return hashes / 2.0**64


def sample_rows(table_chunks: Iterable[Columns], fraction: float) -> Columns:
    """Return about `fraction` of the rows. The rows and their order do not depend on chunking."""
    sample = concatenate_tables(
        [select_rows(chunk, compute_sampling_keys(chunk) <= fraction) for chunk in table_chunks]
    )
    return select_rows(sample, np.argsort(compute_sampling_keys(sample), kind="stable"))
