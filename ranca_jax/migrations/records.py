"""Convert an image record of release 0.1.0 (format version 1) or 0.2.0 to the current format."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.migrations.wells import WELL_COLUMNS, get_stated_well

# The options of format version 2, with the values that version 1 implied for those it lacked.
_DEFAULT_SETTINGS: dict[str, Any] = {
    "channel": None,
    "axes": None,
    "stack": False,
    "recursive": False,
    "group": None,
    "voxel_size": None,
    "fast": False,
    "diameter": None,
    "planes": None,
    "block": None,
    "crop": None,
    "markers": [],
    "regions": None,
    "region_names": None,
    "hemispheres": None,
    "samples": None,
    "min_diameter": None,
    "max_diameter": None,
    "min_confidence": None,
    "exclude_border": False,
    "expand": None,
    "outlines": [],
    "probabilities": False,
    "labels": True,
}
_SETTINGS_SINCE_0_3_0: dict[str, Any] = {"spots": [], "anndata": False}
# Fields that are derived on every load, and never stored.
_VERSION_1_LIMITS = {
    "unresumable_reason": "was begun by release 0.1.0, whose blocks this release cannot read",
    # Version 1 hashed models and identified region files differently.
    "incomparable_settings": ("model", "regions", "region_names"),
}


def migrate_record(
    content: dict[str, Any], record_path: Path, fingerprint_output: Callable[[Path], str]
) -> dict[str, Any]:
    """Return the fields of an `ImageRecord`, by their stored keys.

    Args:
        content: the record as stored, in any format version.
        record_path: the file that `content` was read from.
        fingerprint_output: returns the stat fingerprint of an output file or directory.
    """
    if content["format_version"] == 1:
        content = _migrate_version_1(content, record_path, fingerprint_output)
    if "location" not in content.get("origin", {}):
        content = _migrate_release_0_2_0(content, record_path)
    content = content | {"settings": _SETTINGS_SINCE_0_3_0 | content["settings"]}
    # A converted record keeps "old_stamp" when it is saved, until its blocks are computed again.
    return content if content.get("old_stamp") is None else content | _VERSION_1_LIMITS


def compute_listing_fingerprint(paths: Iterable[Path]) -> str:
    """Return the hash of these files' names, sizes and modification times, as in "old_stamp"."""
    listing = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def _migrate_release_0_2_0(stored: dict[str, Any], record_path: Path) -> dict[str, Any]:
    """Add the input's location and the precision, and drop a well that was a guess."""
    if not (summary := stored.get("summary")):
        return stored
    well_columns = get_stated_well(stored, record_path)
    sheet_columns = stored.get("sample", {})
    summary = {
        name: value
        for name, value in (summary | well_columns).items()
        if name not in WELL_COLUMNS or name in well_columns or name in sheet_columns
    }
    summary.setdefault("precision", (stored.get("plan") or {}).get("precision"))
    site = well_columns.get("site")
    # The fields are plate, well, site, tile and acquisition.
    location = ["", well_columns.get("well", ""), "" if site is None else str(site), "", ""]
    return stored | {
        "summary": summary,
        "origin": stored.get("origin", {}) | {"location": location},
    }


def _migrate_version_1(
    stored: dict[str, Any], record_path: Path, fingerprint_output: Callable[[Path], str]
) -> dict[str, Any]:
    directory = record_path.parent.parent
    outputs = {}
    for name in stored["outputs"]:
        # Version 1 stored no digests, so an output is unmodified only if it predates its record.
        is_unmodified = stored["summary"] and not _has_newer_file(directory / name, record_path)
        fingerprint = fingerprint_output(directory / name) if is_unmodified else ""
        outputs[name] = {"recipe": "", "digest": "", "stamp": fingerprint}
    settings = _DEFAULT_SETTINGS | stored["settings"]
    input_path = directory / stored["source"]
    kind = "file" if Path(stored["source"]).suffix or input_path.exists() else "array"
    kind = "stack" if settings["stack"] else kind
    summary = stored["summary"] and stored["summary"] | {
        "folder": None if kind == "array" else str(input_path.resolve().parent),
        "model": settings["model"],
        "flags": "",
    }
    return {
        "name": stored["name"],
        "source": stored["source"],
        "origin": {"kind": kind},
        "frame": stored["frame"],
        "settings": settings,
        "outputs": outputs,
        "summary": summary,
        "exhibits": _migrate_report_data(stored["exhibits"]),
        "old_stamp": stored["stamp"],
    }


def _has_newer_file(output_path: Path, reference_path: Path) -> bool:
    reference_time_ns = reference_path.stat().st_mtime_ns
    paths = (output_path, *output_path.rglob("*", recurse_symlinks=True))
    return any(path.is_file() and path.stat().st_mtime_ns > reference_time_ns for path in paths)


def _migrate_report_data(stored: dict[str, Any]) -> dict[str, Any]:
    if "density" not in stored:
        return stored
    density_map = {
        "url": stored["density"]["url"],
        "caption": f"Density: 0 (dark) to {stored['density']['most']} nuclei a square",
        "is_tiny": True,
    }
    # Each histogram becomes its bin centres, weighted by its counts.
    signals = [
        {
            "title": marker["title"],
            "threshold": marker["threshold"],
            "weights": marker["counts"],
            "values": np.linspace(low, high, 2 * len(marker["counts"]) + 1)[1::2].tolist(),
        }
        for marker in stored["markers"]
        for low, high in [marker["ends"]]
    ]
    unchanged = {key: value for key, value in stored.items() if key not in ("density", "markers")}
    return unchanged | {"maps": [density_map], "signals": signals}
