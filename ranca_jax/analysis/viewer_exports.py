"""Export of an image's nuclei as a density volume and as points, for napari and brainrender."""

import io
from pathlib import Path

import numpy as np

from ranca_jax.geometry import drop_z_if_2d
from ranca_jax.io.atlas import RegionReader
from ranca_jax.io.read import brainreg
from ranca_jax.io.write.tiff_images import write_tiff
from ranca_jax.measurement.nuclei import compute_sampling_keys, get_centroids
from ranca_jax.measurement.regions import get_grid_indices
from ranca_jax.results.stored import StoredImage

MAX_POINT_COUNT = 500_000
_MAX_BIN_COUNT = 2**24
_BIN_WIDTH_DIAMETERS = 4


def _choose_grid_shape(image: StoredImage, atlas_shape: tuple[int, ...] | None) -> np.ndarray:
    """Return the density grid's shape: the atlas's, or that of cubic bins a few nuclei wide."""
    image_shape = np.array(image.shape)
    if atlas_shape:
        grid_shape = np.array(atlas_shape)
    else:
        voxel_size = np.array(image.voxel_um or (1, 1, 1))
        bin_width = _BIN_WIDTH_DIAMETERS * (image.summary["diameter_px"] or 16) * voxel_size[2]
        grid_shape = image_shape * voxel_size / bin_width
    downsampling = np.ceil(max((np.maximum(grid_shape, 1).prod() / _MAX_BIN_COUNT) ** (1 / 3), 1))
    max_shape = np.maximum(image_shape, atlas_shape or 1)
    return np.clip(np.round(grid_shape / downsampling), 1, max_shape).astype(int)


def _encode_napari_points(points: np.ndarray) -> bytes:
    """Return a CSV file for napari's points layer, from an array of shape (point count, ndim)."""
    ndim = points.shape[1]
    header = ",".join(["index", *(f"axis-{axis}" for axis in range(ndim))])
    rows = np.column_stack([np.arange(len(points)), points])
    buffer = io.BytesIO()
    np.savetxt(buffer, rows, ["%d", *["%.2f"] * ndim], ",", header=header, comments="")
    return buffer.getvalue()


def _find_registration(image: StoredImage, atlas_path: Path | None) -> brainreg.Registration | None:
    if atlas_path is None:
        return None
    return brainreg.find_registration(
        RegionReader().resolve_source(atlas_path, image.record.region_file_stems)
    )


def build_viewer_files(
    image: StoredImage, atlas_shape: tuple[int, ...] | None, atlas_path: Path | None
) -> dict[str, bytes]:
    """Build an image's density volume and point files.

    Args:
        image: the stored results. Above `MAX_POINT_COUNT` nuclei, the points are a random sample.
        atlas_shape: the shape of the image's atlas, if any, which then defines the density grid.
        atlas_path: the atlas's path. With a brainreg registration, points map to atlas space.

    Returns:
        File contents by filename suffix: `_density.tif`; `_points.csv`, in voxels of the atlas or
        else of the density grid; and, if coordinates in micrometres are available in 3D,
        `_points.npy`. The first two have the orientation of the atlas's file.
    """
    grid_shape = _choose_grid_shape(image, atlas_shape)
    is_2d = image.shape[0] == 1
    counts = np.zeros(grid_shape, np.float32)
    point_chunks = []
    for chunk in image.iter_column_chunks():
        centroids = get_centroids(chunk)
        np.add.at(counts, get_grid_indices(centroids, tuple(grid_shape), image.shape), 1)
        is_sampled = compute_sampling_keys(chunk) * image.count <= MAX_POINT_COUNT
        point_chunks.append(centroids[:, is_sampled])
    points = np.hstack(point_chunks)
    bin_lengths = np.divide(image.shape, grid_shape) * (image.voxel_um or 1)
    # Densities are per mm2 or mm3 if the voxel size is known, and otherwise per voxel.
    bin_size = np.prod(
        drop_z_if_2d((bin_lengths / (1000 if image.voxel_um else 1)).tolist(), is_2d)
    )
    registration = _find_registration(image, atlas_path)
    axes, is_flipped = (
        registration.get_axis_mapping() if registration else ([0, 1, 2], np.zeros(3, bool))
    )
    density = np.flip(counts.transpose(axes), tuple(np.flatnonzero(is_flipped).tolist()))
    density_buffer = io.BytesIO()
    bin_um = image.voxel_um and tuple(bin_lengths[axes])
    write_tiff(density_buffer, density / np.float32(bin_size), bin_um, is_result=True)
    fractions = ((points.T + 0.5) / image.shape)[:, axes]
    target_shape = np.array(atlas_shape or grid_shape)[axes]
    grid_points = np.where(is_flipped, 1 - fractions, fractions) * target_shape - 0.5
    files = {
        "_density.tif": density_buffer.getvalue(),
        "_points.csv": _encode_napari_points(grid_points[:, 1:] if is_2d else grid_points),
    }
    points_um = registration.map_points_to_atlas_um(points, image.shape) if registration else None
    if points_um is None and image.voxel_um and not is_2d:
        points_um = points.T * image.voxel_um
    if points_um is not None:
        points_buffer = io.BytesIO()
        np.save(points_buffer, points_um.astype(np.float32))
        files["_points.npy"] = points_buffer.getvalue()
    return files
