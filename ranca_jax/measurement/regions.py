"""Region maps: an atlas of region ids, or drawn outlines.

Regions may nest or overlap, so a map divides the image into disjoint partitions. Each partition
belongs to any number of regions.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from ranca_jax.geometry import Box, get_box_shape

Points = Float[np.ndarray, "3 point"]  # (z, y, x), in the image's voxels
OUTSIDE_REGION_ID = 0
HEMISPHERE_NAMES = ("left", "right")
# An atlas's partition id is its region id times this, plus 0 (no hemisphere), 1 or 2.
_HEMISPHERE_CODE_COUNT = 3


class Region(NamedTuple):
    name: str
    parent: int | None = None


class Partition(NamedTuple):
    region_ids: tuple[int, ...]  # innermost first
    hemisphere: str | None = None


class RegionMap(Protocol):
    """The regions of one image."""

    @property
    def regions(self) -> Mapping[int, Region]: ...

    @property
    def hemisphere_names(self) -> Sequence[str]: ...

    def get_partition_ids(self, points: Points) -> Int[np.ndarray, " point"]: ...

    def get_partition(self, partition_id: int) -> Partition: ...

    def compute_partition_sizes(self, box: Box) -> Mapping[int, float]:
        """Return the size of each partition within `box`, in the image's voxels."""
        ...


def get_innermost_region_ids(region_map: RegionMap, points: Points) -> np.ndarray:
    """Return the id of the innermost region that contains each point."""
    partition_ids, inverse = np.unique(region_map.get_partition_ids(points), return_inverse=True)
    partitions = map(region_map.get_partition, partition_ids.tolist())
    return np.array([partition.region_ids[0] for partition in partitions], np.int64)[inverse]


def sum_by_region(
    region_map: RegionMap, values_by_partition: Mapping[int, Any]
) -> dict[tuple[int, str | None], Any]:
    """Add each partition's value to every region that contains the partition.

    Args:
        region_map: the regions and their partitions.
        values_by_partition: a number or an array for each partition id.

    Returns:
        The sums by (region id, hemisphere), where the hemisphere None is the total of both.
    """
    totals: dict[tuple[int, str | None], Any] = {}
    for partition_id, values in values_by_partition.items():
        partition = region_map.get_partition(partition_id)
        for key in product(partition.region_ids, {None, partition.hemisphere}):
            totals[key] = totals.get(key, 0) + values
    return totals


def get_grid_indices(
    points: Points, grid_shape: tuple[int, ...], image_shape: tuple[int, ...]
) -> tuple[np.ndarray, ...]:
    """Return each point's index in a grid of `grid_shape` that covers an image of `image_shape`."""
    indices = ((points + 0.5) * np.divide(grid_shape, image_shape)[:, None]).astype(np.intp)
    return tuple(indices.clip(0, np.array(grid_shape)[:, None] - 1))


@dataclass(frozen=True, eq=False)
class Atlas:
    """Region ids that cover an image's full field of view, at any resolution."""

    labels: np.ndarray  # (z, y, x)
    regions: Mapping[int, Region]
    hemispheres: np.ndarray | None = None  # the shape of `labels`: 1 for left, 2 for right

    @cached_property
    def _counts_by_plane(self) -> list[Counter[int]]:
        return [self._count_in_plane(z, slice(None), slice(None)) for z in range(len(self.labels))]

    def _count_in_plane(self, z: int, rows: slice, columns: slice) -> Counter[int]:
        """Return the voxel count of each partition in a rectangle of plane `z`."""
        region_ids = self.labels[z, rows, columns].astype(np.int64).ravel()
        partition_ids = region_ids * _HEMISPHERE_CODE_COUNT
        if self.hemispheres is not None:
            partition_ids += self.hemispheres[z, rows, columns].ravel()
        # Ids form long runs, so sorting the runs is much faster than sorting the voxels.
        run_starts = np.flatnonzero(np.diff(partition_ids, prepend=-1))
        unique_ids, inverse = np.unique(partition_ids[run_starts], return_inverse=True)
        voxel_counts = np.bincount(inverse, np.diff(run_starts, append=len(partition_ids)))
        return Counter(dict(zip(unique_ids.tolist(), voxel_counts.tolist(), strict=True)))

    @cached_property
    def region_ids(self) -> set[int]:
        """The ids that occur in `labels`, except `OUTSIDE_REGION_ID`."""
        return {
            partition_id // _HEMISPHERE_CODE_COUNT
            for counts in self._counts_by_plane
            for partition_id in counts
        } - {OUTSIDE_REGION_ID}

    def iterate_lineage(self, region_id: int | None) -> Iterator[int]:
        """Yield `region_id` and then its ancestors, up to the root."""
        while region_id is not None:
            yield region_id
            region_id = self.regions.get(region_id, Region("")).parent

    def count_partition_voxels(self, box: Box) -> Counter[int]:
        """Return the voxel count of each partition within `box`, in atlas coordinates."""
        has_full_planes = self.labels[:1, *box[1:]].shape == self.labels[:1].shape
        counts: Counter[int] = Counter()
        for z in range(len(self.labels))[box[0]]:
            counts.update(
                self._counts_by_plane[z] if has_full_planes else self._count_in_plane(z, *box[1:])
            )
        return counts


@dataclass(frozen=True, eq=False)
class AtlasRegionMap:
    """A `RegionMap` that scales `atlas` to cover an image of `image_shape`."""

    atlas: Atlas
    image_shape: tuple[int, ...]

    @property
    def regions(self) -> Mapping[int, Region]:
        return self.atlas.regions

    @property
    def hemisphere_names(self) -> Sequence[str]:
        return () if self.atlas.hemispheres is None else HEMISPHERE_NAMES

    def get_partition_ids(self, points: Points) -> np.ndarray:
        indices = get_grid_indices(points, self.atlas.labels.shape, self.image_shape)
        partition_ids = self.atlas.labels[indices].astype(np.int64) * _HEMISPHERE_CODE_COUNT
        if self.atlas.hemispheres is not None:
            partition_ids += self.atlas.hemispheres[indices]
        return partition_ids

    def get_partition(self, partition_id: int) -> Partition:
        region_id, hemisphere_code = divmod(partition_id, _HEMISPHERE_CODE_COUNT)
        hemisphere = (None, *HEMISPHERE_NAMES)[hemisphere_code]
        return Partition(tuple(self.atlas.iterate_lineage(region_id)), hemisphere)

    def _to_atlas_box(self, box: Box) -> Box:
        scales = np.divide(self.atlas.labels.shape, self.image_shape)
        return tuple(
            slice(int(axis_slice.start * scale), int(np.ceil(axis_slice.stop * scale - 1e-9)))
            for axis_slice, scale in zip(box, scales, strict=True)
        )

    def find_enclosed_region_ids(self, box: Box) -> set[int]:
        """Return the regions that touch no face of `box`, which is in the image's coordinates."""
        labels = self.atlas.labels[self._to_atlas_box(box)]
        faces = [np.moveaxis(labels, axis, 0)[index] for axis in range(3) for index in (0, -1)]
        face_ids = set().union(*(np.unique(face).tolist() for face in faces))
        truncated_ids = set().union(*map(self.atlas.iterate_lineage, face_ids))
        return set().union(*map(self.atlas.iterate_lineage, self.atlas.region_ids)) - truncated_ids

    def compute_partition_sizes(self, box: Box) -> Mapping[int, float]:
        counts = self.atlas.count_partition_voxels(self._to_atlas_box(box))
        voxel_ratio = np.prod(get_box_shape(box), dtype=float) / counts.total()
        return {partition_id: count * voxel_ratio for partition_id, count in counts.items()}


@dataclass(frozen=True, eq=False)
class OutlineRegionMap:
    """A `RegionMap` of named outlines, which may overlap and apply to every plane of the image."""

    outlines: Mapping[str, Any]  # shapely geometries, in pixels from the image's top left corner
    image_shape: tuple[int, ...]
    hemisphere_names = ()

    @cached_property
    def _faces(self) -> np.ndarray:
        """The disjoint polygons into which the outlines divide the image, by partition id."""
        import shapely

        bounds = shapely.box(0, 0, self.image_shape[2], self.image_shape[1])
        boundaries = [outline.boundary for outline in self.outlines.values()]
        edges = shapely.union_all([bounds.boundary, *boundaries])
        faces = shapely.get_parts(shapely.polygonize(shapely.get_parts(edges)))
        return faces[shapely.contains(bounds, shapely.point_on_surface(faces))]

    @cached_property
    def _region_ids_by_face(self) -> list[tuple[int, ...]]:
        """The ids of the regions that contain each face, smallest region first."""
        import shapely

        outlines = list(self.outlines.values())
        index_pairs = shapely.STRtree(outlines).query(
            shapely.point_on_surface(self._faces), "within"
        )
        ids_by_face: list[list[int]] = [[] for _ in self._faces]
        for face_index, outline_index in sorted(
            index_pairs.T.tolist(), key=lambda pair: outlines[pair[1]].area
        ):
            ids_by_face[face_index].append(outline_index + 1)
        return [tuple(region_ids) or (OUTSIDE_REGION_ID,) for region_ids in ids_by_face]

    def _find_parent(self, region_id: int) -> int | None:
        """Return the smallest other region that fully contains region `region_id`."""
        larger_ids_by_face = [
            region_ids[region_ids.index(region_id) + 1 :]
            for region_ids in self._region_ids_by_face
            if region_id in region_ids
        ]
        for candidate_id in larger_ids_by_face[0] if larger_ids_by_face else ():
            if all(candidate_id in larger_ids for larger_ids in larger_ids_by_face):
                return candidate_id
        return None

    @cached_property
    def regions(self) -> Mapping[int, Region]:
        return {
            region_id: Region(name, self._find_parent(region_id))
            for region_id, name in enumerate(self.outlines, 1)
        }

    def get_partition_ids(self, points: Points) -> np.ndarray:
        import shapely

        partition_ids = np.zeros(points.shape[1], np.int64)
        point_indices, face_indices = shapely.STRtree(self._faces).query(
            shapely.points(points[2] + 0.5, points[1] + 0.5), "intersects"
        )
        np.maximum.at(partition_ids, point_indices, face_indices)
        return partition_ids

    def get_partition(self, partition_id: int) -> Partition:
        return Partition(self._region_ids_by_face[partition_id])

    def compute_partition_sizes(self, box: Box) -> Mapping[int, float]:
        import shapely

        planes, rows, columns = box
        clipped_faces = shapely.intersection(
            self._faces, shapely.box(columns.start, rows.start, columns.stop, rows.stop)
        )
        sizes = shapely.area(clipped_faces) * (planes.stop - planes.start)
        return dict(enumerate(sizes.tolist()))
