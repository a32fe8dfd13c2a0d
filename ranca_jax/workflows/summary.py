"""An image's row of `summary.csv`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ranca_jax.blockwise.marker_shifts import MarkerShift, estimate_marker_shifts
from ranca_jax.blockwise.result import SegmentationResult
from ranca_jax.blockwise.sources import Source
from ranca_jax.errors import RancaError
from ranca_jax.geometry import drop_z_if_2d
from ranca_jax.measurement.markers import get_column_prefix
from ranca_jax.measurement.quality_flags import MARKER_SHIFT_FLAG

# A sphere that is shifted by this fraction of its diameter has left 37% of its volume.
_MAX_SHIFT_DIAMETERS = 0.25


def _estimate_shifts(
    result: SegmentationResult, get_sources: Callable[[], Mapping[str, Source]]
) -> dict[str, MarkerShift]:
    """Return the shifts that could be estimated, by channel."""
    if markers := result.options.markers:
        # Stored nuclei can be measured again after their input file is deleted.
        with suppress(RancaError):
            sources = get_sources()
            marker_sources = {
                marker.channel: sources[str(index)] for index, marker in enumerate(markers)
            }
            return estimate_marker_shifts(result.unfiltered_nuclei, marker_sources)
    return {}


def _build_shift_columns(
    result: SegmentationResult, shifts: Mapping[str, MarkerShift]
) -> dict[str, float | None]:
    columns = {}
    for marker in result.options.markers:
        shift = shifts.get(marker.channel)
        for index, axis in drop_z_if_2d(list(enumerate("zyx")), result.header.is_2d):
            value_px = round(float(shift.voxels[index]), 1) + 0.0 if shift else None  # never -0.0
            columns[f"{get_column_prefix(marker.channel)}_shift_{axis}_px"] = value_px
    return columns


def build_summary_row(
    result: SegmentationResult,
    identity: Mapping[str, Any],
    model_hash: str | None,
    precision: str | None,
    extra_flags: Sequence[str],
    extra_notes: Sequence[str],
    get_sources: Callable[[], Mapping[str, Source]],
) -> dict[str, Any]:
    """Return the row of `summary.csv` for `result`.

    Args:
        result: The image's segmentation.
        identity: The columns that identify the image, such as `name` and `well`.
        model_hash: The hash of the model; None for imported labels.
        precision: The arithmetic that the networks ran in; None for imported labels.
        extra_flags: Flags to report in addition to those of `result`.
        extra_notes: Notes to report in addition to those of `result`.
        get_sources: Returns the image's channels by name. It is called only if there are markers.
    """
    shifts = _estimate_shifts(result, get_sources)
    if any(shift.diameters > _MAX_SHIFT_DIAMETERS for shift in shifts.values()):
        extra_flags = [*extra_flags, MARKER_SHIFT_FLAG]
    header = result.header
    crop_box = drop_z_if_2d(result.unfiltered_nuclei.layout.crop_box, header.is_2d)
    crop_text = ",".join(f"{axis_slice.start}:{axis_slice.stop}" for axis_slice in crop_box)
    voxel_um = drop_z_if_2d(header.voxel_um or (), header.is_2d)
    nucleus_depth_planes = result.calibration.planes if result.calibration else None
    return {
        "count": result.nuclei.count,
        **identity,
        "shape": "x".join(map(str, drop_z_if_2d(header.shape, header.is_2d))),
        **({"crop": crop_text} if result.options.crop else {}),
        "voxel_um": "x".join(f"{step_um:.5g}" for step_um in voxel_um),
        "diameter_px": result.diameter_px and round(result.diameter_px, 1),
        "planes": nucleus_depth_planes and round(nucleus_depth_planes, 1),
        **result.get_density_column(),
        **result.nuclei.excluded_counts,
        **result.get_marker_summary(),
        **_build_shift_columns(result, shifts),
        **result.get_spot_summary(),
        "model": model_hash or "given labels",
        "precision": precision,
        "flags": "; ".join([*result.get_flags(), *extra_flags]),
        "notes": "; ".join([*extra_notes, *result.get_notes()]),
    }
