"""Reconstruction of the command lines that produce stored results."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ranca_jax.io.urls import is_url, parse_location
from ranca_jax.options import MEASUREMENT_OPTIONS, Options
from ranca_jax.results.records import ImageRecord

_MAX_LISTED_FILE_COUNT = 4
_OPTION_NAMES = {"markers": "marker"}
_FILE_OPTIONS = ("regions", "region_names", "hemispheres", "samples", "tiles")


def _format_number(value: Any) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def format_option_value(name: str, value: Any) -> str:
    """Return the command-line form of the stored `value` of the option `name`."""
    if name == "crop":
        return ",".join(f"{start}:{stop or ''}" for start, stop in value)
    if isinstance(value, list):
        # Floats keep their decimal point, without which "1,2" is ambiguous.
        return ",".join(str(item) for item in value if item is not None)
    if not isinstance(value, dict):
        return _format_number(value)
    if "channel" not in value:
        return _format_number(value["value"]) + (value["unit"] or "")
    compartment = f":{value['where']}" if value.get("where", "nucleus") != "nucleus" else ""
    threshold = "" if value["threshold"] is None else f"={_format_number(value['threshold'])}"
    return f"{value['channel']}{compartment}{threshold}"


def _find_file_argument(record: ImageRecord, name: str) -> str:
    """Return a file option's path if `record` has it, or else the file's name or a placeholder."""
    value = record.settings[name]
    filename = value.rsplit(" ", 1)[0] if isinstance(value, str) else "array"
    path = dict(zip(_FILE_OPTIONS, record.region_files or (), strict=False)).get(name)
    for candidate in (path, path.parent) if path else ():
        if candidate.name == filename:
            return str(candidate)
    return name.upper() if filename == "array" else filename


def _iter_option_arguments(record: ImageRecord, names: Collection[str]) -> Iterator[str]:
    """Yield the arguments for those of the options `names` that differ from their defaults."""
    for name, default in Options().model_dump(mode="json").items():
        value = record.settings.get(name, default)
        if name not in names or value == default:
            continue
        option = _OPTION_NAMES.get(name, name).replace("_", "-")
        if isinstance(value, bool):
            option = "write-labels" if name == "labels" and _has_given_labels(record) else option
            yield f"--{option}" if value else f"--no-{option}"
        elif name in _FILE_OPTIONS:
            yield from (f"--{option}", _find_file_argument(record, name))
        else:
            for item in value if default == [] else [value]:
                yield from (f"--{option}", format_option_value(name, item))


def get_precision(record: ImageRecord) -> str | None:
    """Return the arithmetic that the networks ran in for `record`, or None if it is unknown."""
    if record.plan and record.plan.precision:
        return record.plan.precision
    # Corrected labels are imported without a precision. A sample sheet may have that column too.
    return None if "precision" in record.sample_columns else (record.summary or {}).get("precision")


def _has_given_labels(record: ImageRecord) -> bool:
    return not record.settings.get("model")


def _list_input_arguments(records: Sequence[ImageRecord]) -> list[str]:
    """Return the inputs' paths if there are few, or else their directories."""
    paths = {
        parse_location(summary["folder"]) / summary["image"]: record.origin.kind
        for record in records
        if (summary := record.summary) and summary["folder"]
    }
    is_short = len(paths) <= _MAX_LISTED_FILE_COUNT
    arguments = {
        path if kind == "stack" or (kind == "file" and (is_short or is_url(path))) else path.parent
        for path, kind in paths.items()
    }
    if records[0].settings.get("recursive"):
        arguments = {path for path in arguments if arguments.isdisjoint(path.parents)}
    return sorted(map(str, arguments)) or ["IMAGES"]


def format_run_command(records: Sequence[ImageRecord]) -> str:
    """Return the command that reproduces `records`, which must share their settings.

    Paths that a record does not store are placeholders in capitals, such as RESULTS.
    """
    record = records[0]
    inputs = _list_input_arguments(records)
    precision = get_precision(record)
    if _has_given_labels(record):
        arguments = ["measure", *inputs, "--labels", "LABELS"]
    else:
        arguments = ["segment", *inputs, *(["--precision", precision] if precision else [])]
    options = _iter_option_arguments(record, Options.model_fields)
    return shlex.join(["ranca", *arguments, *options, "-o", "RESULTS"])


def format_measure_command(result_path: Path, record: ImageRecord) -> str:
    """Return the command that measures the directory `result_path` with the options of `record`."""
    options = _iter_option_arguments(record, MEASUREMENT_OPTIONS)
    return shlex.join(["ranca", "measure", str(result_path), *options])
