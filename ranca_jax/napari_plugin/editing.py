"""Edits of a whole nucleus, which napari's own tools would need one stroke in each plane for."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ranca_jax.errors import RancaError

Indices = tuple[np.ndarray, ...]  # of voxels, with one array for each axis
_MIN_PIECE_FRACTION = 0.1  # of the largest piece in the plane of a cut
_MAX_MERGE_DISTANCE = 5  # in voxels, summed over the axes


def find_nucleus(labels: np.ndarray, label_id: int) -> Indices:
    """Return the voxels that have the id `label_id`."""
    indices = np.nonzero(labels == label_id) if label_id else ()
    if not (indices and len(indices[0])):
        raise RancaError(f"no nucleus has the id {label_id}: select one with the colour picker")
    return indices


def find_split_parts(
    indices: Indices, plane_voxel: np.ndarray, plane_axes: tuple[int, ...]
) -> list[Indices]:
    """Extend a cut through all planes of a nucleus.

    Args:
        indices: the voxels of the nucleus.
        plane_voxel: any voxel of the plane in which an erased line cuts it.
        plane_axes: the two axes of that plane.

    Returns:
        The voxels nearest to each of its pieces in that plane, the largest part first.
    """
    voxels = np.column_stack(indices)
    is_in_plane = (np.delete(voxels - plane_voxel, plane_axes, axis=1) == 0).all(1)
    pixels = voxels[:, plane_axes] - voxels[:, plane_axes].min(0)
    mask = np.zeros(pixels.max(0) + 1, bool)
    mask[tuple(pixels[is_in_plane].T)] = True
    pieces, _ = ndimage.label(mask)
    piece_ids, areas = np.unique_counts(pieces[mask])
    piece_ids = piece_ids[areas >= _MIN_PIECE_FRACTION * areas.max(initial=0)]
    if len(piece_ids) < 2:
        raise RancaError("the nucleus is not cut in this plane: erase a line across it first")
    nearest = ndimage.distance_transform_edt(
        ~np.isin(pieces, piece_ids), return_distances=False, return_indices=True
    )
    owners = pieces[tuple(nearest)][tuple(pixels.T)]
    parts = [voxels[owners == piece] for piece in piece_ids]
    return [tuple(part.T) for part in sorted(parts, key=len, reverse=True)]


def find_bridge(first: Indices, second: Indices) -> Indices:
    """Return a shortest path that joins two nuclei through voxel faces, with both its ends."""
    first_voxels = np.column_stack(first)
    second_voxels = np.column_stack(second)
    distances, nearest = KDTree(first_voxels).query(second_voxels, p=1)
    index = distances.argmin()
    if distances[index] > _MAX_MERGE_DISTANCE:
        raise RancaError(
            f"the last two selected nuclei are {distances[index]:.0f} voxels apart: select two "
            "neighbours, one after the other"
        )
    start = second_voxels[index]
    offset = first_voxels[nearest[index]] - start
    steps = np.repeat(np.diag(np.sign(offset)), np.abs(offset), axis=0)
    return tuple(np.vstack([start, steps]).cumsum(0).T)
