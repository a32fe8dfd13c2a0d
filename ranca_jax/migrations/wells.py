"""Tell a well that release 0.2.0 read from an instrument's name from one that it guessed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

WELL_COLUMNS = ("well", "row", "column", "site")
_WELL = r"[A-P]\d\d"
_GUID = r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_INSTRUMENT_NAME = re.compile(
    r"r\d+c\d+f\d+p\d+-ch\d+.*"
    rf"|(?:.*_)?{_WELL}_T\d+F\d+L\d+A\d+Z\d+C\d+"
    r"|[A-P]\d\d?(?:ROI\d+)?_(?:-\d|\d\d?)_\d_\d+(?:Z\d+)?_.+_\d{3}"
    rf"|(?:.*_)?{_WELL}(?:_s\d+_w\d|(?:_s\d+)?(?:_w\d)?{_GUID}).*"
)
_ZARR_PLATE_SCENE = re.compile(r"[A-Z]{1,2}/\d+/\d+")
# These also fit names such as WT_P14_s1, so they count only beside a row that abbreviates nothing.
_AMBIGUOUS_NAME = re.compile(rf"(?:.*_)?{_WELL}_(?P<letter>[sw])\d+(?:_[^\W_]+)*")
_UNAMBIGUOUS_ROW = re.compile(r"(?:^|_)[ABCGI-LO]\d\d(?:_[sw]\d|\.record\.json$)")


def _is_guessed_well(record: Mapping[str, Any], record_path: Path) -> bool:
    """Return whether the well in a stored `record`'s summary came from a lone word in a name."""
    parts = record.get("origin", {}).get("parts")
    filename = Path(parts[0][0] if parts else record["source"]).name
    stem = (filename.rpartition(".")[0] or filename).removesuffix(".ome")
    if _INSTRUMENT_NAME.fullmatch(stem):
        return False
    match = _AMBIGUOUS_NAME.fullmatch(stem)
    if not match or (match["letter"] == "w" and not parts):
        return True
    with os.scandir(record_path.parent) as entries:
        return not any(_UNAMBIGUOUS_ROW.search(entry.name) for entry in entries)


def get_stated_well(record: Mapping[str, Any], record_path: Path) -> dict[str, Any]:
    """Return the summary columns of `record`'s well, or {} if there is none or it was guessed."""
    summary = record["summary"]
    if _ZARR_PLATE_SCENE.fullmatch(scene := summary.get("scene") or ""):
        row, column, site = scene.split("/")  # a word in the store's name used to override these
        well = f"{row}{int(column):02}"
        return {"well": well, "row": row, "column": int(column), "site": int(site)}
    if not summary.get("well") or _is_guessed_well(record, record_path):
        return {}
    return {name: summary.get(name) for name in WELL_COLUMNS}
