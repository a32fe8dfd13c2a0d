"""Reading of the `--regions` option, validated against the image that the regions cover."""

import logging
import math
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.io.fingerprints import compute_array_digest
from ranca_jax.io.label_files import OUTLINE_SUFFIXES, find_label_files, read_label_values
from ranca_jax.io.read import brainreg
from ranca_jax.io.read.formats import read_image_sources
from ranca_jax.io.read.structures import read_region_names
from ranca_jax.io.read.zarr_stores import is_zarr
from ranca_jax.measurement.nuclei import Spacing
from ranca_jax.measurement.regions import Atlas, AtlasRegionMap, OutlineRegionMap, Region, RegionMap

MAX_ATLAS_VOXELS = 2**31
_MAX_EXACT_FLOAT32_INTEGER = 2**24
# A 2D atlas this small is a schematic grid over the image, so its proportions are not checked.
_MAX_SCHEMATIC_LENGTH = 16
# Limits on the ratio between the atlas's scales along different axes.
_MAX_SCALE_MISMATCH = 1.15
_MAX_SCALE_MISMATCH_IN_Z = 3.0
_MAX_LISTED_ID_COUNT = 5
logger = logging.getLogger(__name__)


def _read_id_array(source: Any, parameter_name: str) -> np.ndarray:
    """Return the non-negative integer ids in a file or an array, as (z, y, x)."""
    source_name = f"{parameter_name} {source}" if isinstance(source, Path) else parameter_name
    if isinstance(source, Path):
        registration = brainreg.find_registration(source)
        voxel_count = math.prod(read_image_sources(source)[0].array.shape)
        if voxel_count > MAX_ATLAS_VOXELS:
            raise RancaError(
                f"{source_name} has {voxel_count:,} voxels, and the limit is "
                f"{MAX_ATLAS_VOXELS:,}: downsample it"
            )
        values = read_label_values(source)
        values = registration.to_image_orientation(values) if registration else values
    else:
        values = np.asarray(source)
        if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
            raise RancaError(
                f"{source_name} must be a non-empty array of ids with 2 or 3 axes, but has shape "
                f"{values.shape} and dtype {values.dtype}"
            )
    if values.dtype.kind == "f":
        if (values != values.round()).any():
            raise RancaError(
                f"{source_name} contains non-integer values: resample the atlas with "
                "nearest-neighbour interpolation"
            )
        if values.dtype.itemsize <= 4 and values.max() >= _MAX_EXACT_FLOAT32_INTEGER:
            raise RancaError(
                f"{source_name} stores ids as 32-bit floats, which round ids above "
                f"{_MAX_EXACT_FLOAT32_INTEGER:,}: save it as integers"
            )
    ids = values.astype(np.int64) if values.dtype.kind in "bf" else values
    return (ids.clip(0) if ids.min() < 0 else ids).reshape(-1, *ids.shape[-2:])


def _read_hemispheres(source: Any, atlas_shape: tuple[int, ...]) -> np.ndarray:
    """Return 1 for left and 2 for right, as in BrainGlobe. Of other values, the lower is left."""
    codes = _read_id_array(source, "hemispheres")
    sampled_planes = codes[:: len(codes) // 16 + 1]
    values = {*np.unique(sampled_planes).tolist(), int(codes.max()), int(codes.min())}
    if codes.shape != atlas_shape:
        raise RancaError(
            f"--hemispheres has shape {codes.shape}, but --regions has shape {atlas_shape}: "
            "resample them to the same grid"
        )
    if 2 in values and values <= {0, 1, 2}:
        registration = isinstance(source, Path) and brainreg.find_registration(source)
        if registration and registration.has_swapped_hemispheres:
            return np.array([0, 2, 1], np.uint8)[codes]
        return codes.astype(np.uint8)
    if len(values) != 2:
        raise RancaError(
            f"--hemispheres must contain two distinct values, but contains {len(values)}: "
            "use 1 for left and 2 for right"
        )
    return (codes == max(values)).view(np.uint8) + np.uint8(1)


def read_atlas(
    source: Any, region_names: Path | Mapping[int, str] | None, hemispheres: Any
) -> Atlas:
    """Read an atlas of region ids.

    Args:
        source: a label file, a brainreg output directory or an array.
        region_names: a structure table or tree, or names by id. None uses brainreg's, if any.
        hemispheres: a file or an array with the atlas's shape. None uses brainreg's, if any.

    Returns:
        The atlas, in the orientation of the image.
    """
    if isinstance(source, Path) and (registration := brainreg.find_registration(source)):
        source = registration.directory / brainreg.ATLAS_FILENAME
        region_names = region_names or registration.atlas.region_names_path
        if not registration.atlas.orientation:
            logger.warning(
                "the atlas %r is not installed, so its orientation is assumed to be %s: copy its "
                "manifest.json or metadata.json to %s, or left and right may be mirrored",
                registration.atlas_name,
                brainreg.DEFAULT_ATLAS_ORIENTATION,
                registration.directory,
            )
        hemispheres_path = registration.directory / brainreg.HEMISPHERES_FILENAME
        if hemispheres is None and hemispheres_path.is_file():
            hemispheres = hemispheres_path
    labels = _read_id_array(source, "regions")
    regions = (
        read_region_names(region_names)
        if isinstance(region_names, Path)
        else {region_id: Region(name) for region_id, name in (region_names or {}).items()}
    )
    hemisphere_codes = None if hemispheres is None else _read_hemispheres(hemispheres, labels.shape)
    atlas = Atlas(labels, regions, hemisphere_codes)
    if region_names is not None and atlas.region_ids and not atlas.region_ids & regions.keys():
        raise RancaError(
            "--region-names and --regions share no id; the regions have ids from "
            f"{min(atlas.region_ids)} to {max(atlas.region_ids)}: pass the names for this atlas"
        )
    return atlas


def _compute_scale_mismatch(atlas_shape: np.ndarray, image_extent: np.ndarray) -> float:
    """Return the largest over the smallest axis scale, allowing one atlas voxel for rounding."""
    max_scale = (image_extent / (atlas_shape + 1)).max()
    min_scale = (image_extent / np.maximum(atlas_shape - 1, 0.5)).min()
    return float(max(max_scale / min_scale, 1))


def _check_proportions(
    atlas_shape: tuple[int, ...], image_shape: tuple[int, ...], voxel_um: Spacing | None
) -> None:
    """Raise unless the atlas's voxels are isotropic or proportional to the image's voxels."""
    if atlas_shape[0] > 1 and image_shape[0] == 1:
        raise RancaError(
            f"--regions has {atlas_shape[0]} planes, but the image has one: pass 2D regions"
        )
    if atlas_shape[0] == 1 and max(atlas_shape) <= _MAX_SCHEMATIC_LENGTH:
        return
    lengths = np.array(atlas_shape)
    physical_extent = np.multiply(image_shape, voxel_um or 1)
    extents = [np.array(image_shape), physical_extent]
    in_plane_mismatch = min(_compute_scale_mismatch(lengths[1:], extent[1:]) for extent in extents)
    is_proportional = in_plane_mismatch <= _MAX_SCALE_MISMATCH
    if is_proportional and voxel_um and atlas_shape[0] not in (1, image_shape[0]):
        mismatch = min(_compute_scale_mismatch(lengths, extent) for extent in extents)
        permuted_mismatch = min(
            _compute_scale_mismatch(lengths[list(order)], physical_extent)
            for order in permutations(range(3))
        )
        # A larger mismatch in z is accepted, unless permuting the axes would remove it.
        is_proportional = mismatch <= _MAX_SCALE_MISMATCH or (
            permuted_mismatch > _MAX_SCALE_MISMATCH and mismatch <= _MAX_SCALE_MISMATCH_IN_Z
        )
    if not is_proportional:
        raise RancaError(
            f"the regions, of shape {atlas_shape}, do not have the proportions of the image, of "
            f"shape {image_shape}: --regions must cover the same field of view in the same "
            "orientation; for brainreg, pass its output directory"
        )


def describe_unnamed_regions(region_map: RegionMap) -> list[str]:
    """Return a summary note on the atlas ids that its region names omit, or an empty list."""
    if not (isinstance(region_map, AtlasRegionMap) and region_map.regions):
        return []
    unnamed_ids = sorted(region_map.atlas.region_ids - region_map.regions.keys())
    if not unnamed_ids:
        return []
    ellipsis = ", ..." if len(unnamed_ids) > _MAX_LISTED_ID_COUNT else ""
    id_list = ", ".join(map(str, unnamed_ids[:_MAX_LISTED_ID_COUNT])) + ellipsis
    return [f"{len(unnamed_ids)} region ids have no name, and count toward no parent: {id_list}"]


def _compute_source_key(source: Any) -> Hashable:
    """Identify an array by its content: its id() can be reused, and survives an edit in place."""
    if source is None or isinstance(source, Path):
        return source
    array = np.asarray(source)
    is_valid = array.size and array.dtype.kind in "buif"  # `read_atlas` rejects the others
    return array.shape, array.dtype.str, is_valid and compute_array_digest(array)


@dataclass(frozen=True, eq=False)
class RegionReader:
    """Reads each image's region map. The last atlas is cached for the images that follow."""

    region_names: Path | Mapping[int, str] | None = None
    _cache: dict[tuple, Atlas] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def resolve_source(self, source: Any, image_names: list[str]) -> Any:
        """Return `source` or, if it is a directory of region files, the entry for one image.

        `image_names` are the names that the entry may have, in order of preference.
        """
        if not isinstance(source, Path):
            return source
        if not source.exists():
            raise RancaError(f"{source} does not exist: check the path of the regions")
        if not source.is_dir() or is_zarr(source) or brainreg.find_registration(source):
            return source
        paths_by_name = find_label_files(source)
        candidates = next(
            (
                paths_by_name.get(name) or [source / name]
                for name in image_names
                if name in paths_by_name or (source / name).is_dir()
            ),
            [],
        )
        if len(candidates) != 1:
            raise RancaError(
                f"{source} must contain exactly one region file named after {image_names[0]}, "
                f"but contains {len(candidates)}"
            )
        return candidates[0]

    def read_region_map(
        self, source: Any, hemispheres: Any, image_shape: tuple[int, ...], voxel_um: Spacing | None
    ) -> RegionMap:
        """Read the regions of one image.

        Args:
            source: an outline file, or an atlas as in `read_atlas`.
            hemispheres: as in `read_atlas`.
            image_shape: the (z, y, x) shape of the full image.
            voxel_um: the image's voxel size in micrometres, if known.

        Returns:
            The regions, in the coordinates of the image.
        """
        if isinstance(source, Path) and source.suffix.lower() in OUTLINE_SUFFIXES:
            from ranca_jax.io.read.outlines import read_drawn_regions

            if self.region_names is not None or hemispheres is not None:
                raise RancaError(
                    f"{source} contains outlines, which have their own names and no hemispheres: "
                    "remove --region-names and --hemispheres"
                )
            return OutlineRegionMap(read_drawn_regions(source, image_shape), image_shape)
        key = (_compute_source_key(source), _compute_source_key(hemispheres))
        with self._lock:
            if key not in self._cache:
                self._cache.clear()
                self._cache[key] = read_atlas(source, self.region_names, hemispheres)
            atlas = self._cache[key]
        _check_proportions(atlas.labels.shape, image_shape, voxel_um)
        return AtlasRegionMap(atlas, image_shape)
