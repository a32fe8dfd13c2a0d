"""Voxel sizes, stage positions and channel names from the metadata of each TIFF variant."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ranca_jax.io.fingerprints import compute_stat_fingerprint
from ranca_jax.io.image_source import VoxelSize, to_micrometres, to_seconds

_RESOLUTION_UNIT_CENTIMETRE = 3
_MAX_PIXEL_SIZE_UM = 50  # a larger value is a screen or printer resolution
_PRINTER_PIXEL_SIZES_UM = 25_400 / np.array([600, 720, 1200])
_CHANNEL_NAME_LENGTH_LIMIT = 30  # a slice label this long is a file name or a full header


def ensure_list(value: Any) -> list[Any]:
    """Convert a parsed element that may occur zero, one or several times to a list."""
    return value if isinstance(value, list) else [value] if value else []


@lru_cache(4)
def _parse_ome_images(xml: str) -> list[dict[str, Any]]:
    return ensure_list(tifffile.xml2dict(xml)["OME"].get("Image")) if xml else []


@lru_cache(4)
def _read_companion_xml(path: Path, stat_fingerprint: str) -> str:
    """Return a companion file's OME-XML. `stat_fingerprint` is only part of the cache key."""
    if path.suffix.lower() == ".ome":
        return path.read_text("utf-8")
    with tifffile.TiffFile(path) as file:
        return file.ome_metadata or ""


def read_ome_images(path: Path, xml: str) -> list[dict[str, Any]]:
    """Return the Image elements of `xml`, the OME-XML of `path`, or of its companion file."""
    if not (match := re.search(r'MetadataFile="([^"]*)"', xml)):
        return _parse_ome_images(xml)
    path = path.with_name(Path(match[1]).name)
    if not path.is_file():
        return []
    return _parse_ome_images(_read_companion_xml(path, compute_stat_fingerprint([path])))


def _discard_print_resolution(size_um: float | None) -> float | None:
    """Return `size_um`, or None if it is the pixel size of a screen or printer."""
    is_print_resolution = size_um and (
        size_um > _MAX_PIXEL_SIZE_UM or np.isclose(size_um, _PRINTER_PIXEL_SIZES_UM, 1e-3).any()
    )
    return None if is_print_resolution else size_um


def _read_qptiff_channel_name(page: Any) -> str:
    description = page.aspage().description
    matches = (re.search(f"<{tag}>([^<]+)</", description) for tag in ("Biomarker", "Name"))
    return next((match[1] for match in matches if match), "")


@dataclass(frozen=True)
class TiffMetadata:
    """The metadata of an open TIFF file."""

    path: Path
    file: tifffile.TiffFile
    ome_xml: str
    is_multi_file: bool  # whether `ome_xml` describes a series of files
    page_description: dict[str, Any]  # the first page's, if each page has its own

    @cached_property
    def _ome_images(self) -> list[dict[str, Any]]:
        return read_ome_images(self.path, self.ome_xml)

    def _get_ome_image(self, series_index: int) -> dict[str, Any]:
        """Return the OME Image element of a series, or {} if there is none."""
        images = self._ome_images
        if self.is_multi_file and len(images) > 1:
            series_index = next(
                (index for index, image in enumerate(images) if self.path.name in str(image)), 0
            )
        return images[min(series_index, len(images) - 1)] if images else {}

    def _get_ome_pixels(self, series_index: int) -> dict[str, Any]:
        return dict(self._get_ome_image(series_index).get("Pixels", {}))

    def get_stage_position_um(self, series_index: int) -> tuple[float, ...] | None:
        """Return the (z, y, x) position of a series' first plane, or None without OME metadata.

        OME's default unit is the stage's own, which is taken as micrometres.
        """
        planes = ensure_list(self._get_ome_pixels(series_index).get("Plane"))
        label = self._get_ome_image(series_index).get("StageLabel") or {}
        first_plane: Any = min(planes, key=lambda plane: plane.get("TheZ", 0), default={})
        element, prefix = (first_plane, "Position") if "PositionX" in first_plane else (label, "")
        keys = [prefix + axis for axis in "ZYX"]
        position_um = tuple(
            float(element.get(key, np.nan)) * (to_micrometres(1, element.get(f"{key}Unit")) or 1)
            for key in keys
        )
        return position_um if keys[-1] in element else None

    @cached_property
    def _micromanager_summary(self) -> dict[str, Any]:
        return dict((self.file.micromanager_metadata or {}).get("Summary") or {})

    @cached_property
    def _metaseries_plane(self) -> dict[str, Any]:
        """The PlaneInfo properties that MetaMorph and MetaXpress write."""
        return dict((self.file.metaseries_metadata or {}).get("PlaneInfo") or {})

    @cached_property
    def series_plane_count(self) -> int:
        """The declared plane count, if this file is one plane of a multi-file series, or else 0."""
        if self.is_multi_file and len(self.file.series) == 1 and self.file.series[0].ndim == 2:
            return int(self._get_ome_pixels(0).get("SizeZ", 0))
        return 0

    @cached_property
    def is_z_stack_of_series(self) -> bool:
        """Whether this file has all planes of one channel and time point of a multi-file series."""
        pixels = self._get_ome_pixels(0) if self.is_multi_file else {}
        shape = self.file.series[0].shape
        return len(shape) == 3 and shape[0] == pixels.get("SizeZ") != pixels.get("SizeC")

    def get_voxel_um(self, series_index: int) -> VoxelSize:
        """Return the (z, y, x) voxel size of a series in micrometres, with None where unknown."""
        pixels = self._get_ome_pixels(series_index)
        if "PhysicalSizeX" in pixels:
            z, y, x = (
                to_micrometres(pixels.get(key), pixels.get(f"{key}Unit", "um"))
                for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
            )
        elif lsm_metadata := self.file.lsm_metadata:
            z, y, x = (to_micrometres(lsm_metadata.get(f"VoxelSize{axis}"), "m") for axis in "ZYX")
        elif (plane := self._metaseries_plane).get("spatial-calibration-state"):
            unit = plane.get("spatial-calibration-units")
            z = None
            y, x = (to_micrometres(plane.get(f"spatial-calibration-{axis}"), unit) for axis in "yx")
        else:
            return self._get_tag_voxel_um(self.file.series[series_index].keyframe)
        return z, y, x

    def _get_tag_voxel_um(self, page: Any) -> VoxelSize:
        """Return the voxel size from the resolution tags and the description of `page`."""
        description = (
            self.file.imagej_metadata or (self.file.shaped_metadata or [self.page_description])[0]
        )
        # Micro-Manager's tags are in cm, regardless of the unit in its description. Inches are
        # ignored, because no microscope uses them.
        is_centimetres = page.resolutionunit == _RESOLUTION_UNIT_CENTIMETRE
        unit = "cm" if is_centimetres else description.get("unit")
        x, y = (to_micrometres(1 / value if value else None, unit) for value in page.resolution)
        if unit == "cm":
            y, x = map(_discard_print_resolution, (y, x))
        z_unit = description.get("zunit", description.get("unit"))
        z = to_micrometres(description.get("spacing"), z_unit) or to_micrometres(
            abs(float(self._micromanager_summary.get("z-step_um") or 0)), "um"
        )
        return z, y, x

    def get_time_step_s(self, series_index: int) -> float | None:
        """Return the interval between the time points of a series in seconds, if it is known."""
        pixels = self._get_ome_pixels(series_index)
        imagej = self.file.imagej_metadata or {}
        return (
            to_seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
            or to_seconds(imagej.get("finterval"), imagej.get("tunit", "s"))
            or to_seconds(self._micromanager_summary.get("Interval_ms"), "ms")
        )

    def get_channel_names(self, series_index: int) -> tuple[str, ...]:
        """Return the channel names of a series from the first metadata that has them, or ()."""
        series = self.file.series[series_index]
        channel_count = dict(zip(series.axes, series.shape, strict=True)).get("C", 1)
        ome_channels = ensure_list(self._get_ome_pixels(series_index).get("Channel"))
        slice_labels = ensure_list((self.file.imagej_metadata or {}).get("Labels"))[:channel_count]
        candidates = (
            [channel.get("Name", "") for channel in ome_channels],
            self._micromanager_summary.get("ChNames", ()),
            [self._metaseries_plane.get("_IllumSetting_", "")],
            ((self.file.lsm_metadata or {}).get("ChannelColors") or {}).get("ColorNames", ()),
            [_read_qptiff_channel_name(page) for page in series] if self.file.is_qpi else (),
            [label if len(label) < _CHANNEL_NAME_LENGTH_LIMIT else "" for label in slice_labels],
        )
        for names in candidates:
            if len(names) == channel_count and any(names):
                return tuple(map(str, names))
        return ()
