"""The rules that turn edited voxels into nuclei."""

from typing import NamedTuple

import numpy as np

from ranca_jax.blockwise.corrections.intervals import Intervals
from ranca_jax.geometry import Shape

_MAX_REMNANT_FRACTION = 0.05  # of the nucleus that it is left of, or of a typical one if smaller
_MIN_UNCHANGED_IOU = 0.9
_UNEDITED = -1


class ResolvedNuclei(NamedTuple):
    """The nuclei that replace those that an edit affects. Each array has an entry per nucleus.

    Attributes:
        intervals: their voxels. The value k belongs to entry k - 1.
        label_ids: the id in the edited label image, which several may share; 0 if it is hidden.
        source_indices: the stored nucleus that it is nearly identical to, or -1.
        id_priorities: of the nuclei that share an id, the one with the highest priority keeps it.
        remnant_count: the number of fragments that were discarded.
    """

    intervals: Intervals
    label_ids: np.ndarray
    source_indices: np.ndarray
    id_priorities: np.ndarray
    remnant_count: int


def resolve_edits(
    stored: Intervals, shown_ids: np.ndarray, edits: Intervals, shape: Shape, typical_size: float
) -> ResolvedNuclei:
    """Apply `edits` to the `stored` nuclei. Each connected component of an id is a nucleus.

    A small fragment that an edit leaves of a nucleus is discarded. A hidden nucleus loses the
    voxels that are painted over. It is replaced by a nucleus that covers most of it, or that lies
    mostly inside it.

    Args:
        stored: the affected nuclei. The value k belongs to entry k - 1 of `shown_ids`.
        shown_ids: their ids in the label image before the edit; 0 for one that a filter hid.
        edits: the voxels that changed, with their new ids; 0 where they were erased.
        shape: the (z, y, x) shape of the image.
        typical_size: the voxel count of a typical nucleus.
    """
    # Cut both sets of intervals into segments with one stored nucleus and one edit each.
    bounds = np.unique(np.concatenate([stored.starts, stored.stops, edits.starts, edits.stops]))
    sources = stored.get_values_at(bounds[:-1], 0)
    painted_ids = edits.get_values_at(bounds[:-1], _UNEDITED)
    source_ids = np.r_[0, shown_ids]
    source_sizes = np.bincount(sources, np.diff(bounds), len(source_ids))
    # Hidden nuclei get negative ids, which differ from each other and from every painted id.
    unedited_ids = np.where(source_ids[sources] > 0, source_ids[sources], -sources)
    ids = np.where(painted_ids == _UNEDITED, unedited_ids, painted_ids)
    segments = Intervals(bounds[:-1], bounds[1:], ids).select(ids != 0)
    sources = sources[ids != 0]
    is_painted = painted_ids[ids != 0] > 0
    lengths = segments.stops - segments.starts

    components = np.where(segments.values < 0, segments.values, segments.label_components(shape))
    _, first_segments, pieces = np.unique(components, return_index=True, return_inverse=True)
    piece_ids = segments.values[first_segments].clip(0)
    piece_sizes = np.bincount(pieces, lengths)
    first_sources = sources[first_segments]

    pair_keys, pair_indices = np.unique(pieces * len(source_ids) + sources, return_inverse=True)
    pair_pieces, pair_sources = np.divmod(pair_keys, len(source_ids))
    overlaps = np.bincount(pair_indices, lengths) * (pair_sources > 0)
    pair_sizes = np.array([piece_sizes[pair_pieces], source_sizes[pair_sources]])

    is_covering = (piece_ids[pair_pieces] > 0) & (2 * overlaps > pair_sizes.min(0))
    is_replaced = (piece_ids == 0) & np.isin(first_sources, pair_sources[is_covering])
    max_remnant_sizes = _MAX_REMNANT_FRACTION * source_sizes[first_sources].clip(max=typical_size)
    has_new_voxels = np.bincount(pieces, source_ids[sources] == 0) > 0
    is_remnant = ~has_new_voxels & (piece_sizes < max_remnant_sizes)
    is_kept = ~(is_replaced | is_remnant)

    source_indices = np.where(piece_ids == 0, first_sources - 1, -1)
    is_unchanged = overlaps > _MIN_UNCHANGED_IOU * (pair_sizes.sum(0) - overlaps)
    source_indices[pair_pieces[is_unchanged]] = pair_sources[is_unchanged] - 1
    priorities = np.bincount(pieces, lengths * ~is_painted)
    return ResolvedNuclei(
        segments._replace(values=is_kept.cumsum()[pieces]).select(is_kept[pieces]),
        piece_ids[is_kept],
        source_indices[is_kept],
        priorities[is_kept],
        int(is_remnant.sum()),
    )
