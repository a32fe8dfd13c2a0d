"""Checks that a study's images were processed alike, and the settings that remove differences."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from ranca_jax.analysis.commands import format_measure_command, format_option_value, get_precision
from ranca_jax.analysis.spot_recount import find_shared_spot_thresholds, recount_spots
from ranca_jax.analysis.study import format_truncated_list
from ranca_jax.blockwise.result import SAMPLE_ROW_COUNT
from ranca_jax.errors import RancaError
from ranca_jax.io.fingerprints import compute_file_digest
from ranca_jax.io.sample_sheet import SampleSheet
from ranca_jax.measurement.filters import find_excluded_rows
from ranca_jax.measurement.marker_thresholds import MarkerRule, estimate_marker_rule
from ranca_jax.measurement.markers import NUCLEAR_SIGNAL, get_column_prefix
from ranca_jax.measurement.nuclei import Columns, concatenate_tables, sample_rows, select_rows
from ranca_jax.options import FILTER_OPTIONS, Marker, Options, parse_options
from ranca_jax.results.stored import StoredImage

_SEGMENT_ADVICE = "run `ranca segment` on all of them with the same options"
_MEASURE_ADVICE = "run `ranca measure` on each result directory with the same options"


def _check_uniform(
    images: Sequence[StoredImage],
    setting: str,
    get_value: Callable[[StoredImage], Any],
    advice: str,
) -> None:
    """Raise if `get_value` differs between `images`. A value of None is unknown, and is ignored."""
    names_by_value = defaultdict(list)
    for image in images:
        if (value := get_value(image)) is not None:
            names_by_value[value].append(image.name)
    if len(names_by_value) > 1:
        values = [
            f"{value} ({format_truncated_list(names, 2)})"
            for value, names in names_by_value.items()
        ]
        raise RancaError(
            f"the images differ in {setting}, which could be mistaken for an effect: "
            f"{format_truncated_list(values)}; {advice}"
        )


def _get_markers(image: StoredImage) -> dict[str, Marker]:
    markers = map(Marker.model_validate, image.record.settings["markers"])
    return {marker.channel: marker for marker in markers}


def _check_segmentation(images: Sequence[StoredImage]) -> None:
    getters: dict[str, Callable[[StoredImage], Any]] = {
        "their model": lambda image: image.summary.get("model"),
        "--precision": lambda image: get_precision(image.record),
        "--fast": lambda image: "on" if image.record.settings.get("fast") else "off",
        "the method version of the release that segmented them": lambda image: (
            (image.record.plan and image.record.plan.method_version) or None
        ),
    }
    for setting, get_value in getters.items():
        _check_uniform(images, setting, get_value, _SEGMENT_ADVICE)


def _check_marker(images: Sequence[StoredImage], channel: str) -> None:
    def get_threshold(image: StoredImage) -> str:
        threshold = _get_markers(image)[channel].threshold
        return "automatic" if threshold is None else format_option_value("threshold", threshold)

    def get_compartment(image: StoredImage) -> str:
        return _get_markers(image)[channel].where

    _check_uniform(images, f"the compartment of marker {channel}", get_compartment, _MEASURE_ADVICE)
    _check_uniform(images, f"the threshold of marker {channel}", get_threshold, _MEASURE_ADVICE)


def _check_ring_background(
    images: Sequence[StoredImage], marker: Marker, column_names: Sequence[str]
) -> None:
    """Raise if a compared value depends on a background that release 0.3.0 redefined."""
    prefix = get_column_prefix(marker.channel)

    def get_definition(image: StoredImage) -> str | None:
        if marker.channel not in _get_markers(image):
            return None
        is_current = f"{prefix}_outside" in image.summary
        return "the dark level" if is_current else "the surroundings, as before release 0.3.0"

    if marker.where != "nucleus" or {f"{prefix}_ring", f"{prefix}_cell"} & {*column_names}:
        setting = f"the background of the rings and cells of marker {marker.channel}"
        _check_uniform(images, setting, get_definition, _MEASURE_ADVICE)


def _check_measured_columns(
    images: Sequence[StoredImage], markers: Sequence[Marker], column_names: Sequence[str]
) -> None:
    """Raise if a compared value depends on a length that differs between `images`."""

    def get_expansion(image: StoredImage) -> str:
        return format_option_value("expand", image.record.settings.get("expand") or "none")

    def get_voxel_size(image: StoredImage) -> str | None:
        return image.voxel_um and "x".join(f"{length_um:.3g}" for length_um in image.voxel_um)

    compartments = [marker.where for marker in markers]
    if any("cell" in name.split("_") for name in [*column_names, *compartments]):
        _check_uniform(images, "--expand", get_expansion, _MEASURE_ADVICE)
    for name in column_names:
        if name.endswith("_px"):
            advice = f"compare a column in micrometres instead of {name}"
            _check_uniform(images, "their voxel size", get_voxel_size, advice)


def _iter_file_notes(images: Sequence[StoredImage]) -> Iterator[str]:
    """Yield notes on inputs that no longer exist. Raise if labels were edited and not measured."""
    unverifiable_names = []
    missing_names = []
    for image in images:
        record = image.record
        if not (
            record.is_array or record.has_input_at(record.find_input_path(image.directory.path))
        ):
            missing_names.append(image.name)
        path = image.label_path
        if path is None or image.is_output_unmodified(path):
            continue
        if not record.outputs[path.name].digest:
            unverifiable_names.append(path.name)
        elif not record.plan or record.plan.label_file_digest != compute_file_digest(path):
            raise RancaError(
                f"{path} was edited after its nuclei were counted: to count the corrections, run "
                f"`{format_measure_command(image.directory.path, record)}`"
            )
    if unverifiable_names:
        yield (
            "these label images may have been edited after their nuclei were counted: "
            f"{format_truncated_list(unverifiable_names)}; if so, run `ranca measure` first"
        )
    if missing_names:
        yield (
            "these images are included, but their input files were moved or deleted: "
            f"{format_truncated_list(missing_names)}"
        )


def _serialize_filters(image: StoredImage) -> str:
    return json.dumps({name: image.record.settings.get(name) for name in FILTER_OPTIONS})


@cache
def _parse_filters(text: str) -> Options:
    return parse_options(**{name: value for name, value in json.loads(text).items() if value})


def _describe_filters(filter_texts: Sequence[str]) -> str:
    arguments = dict.fromkeys(
        f"--{name.replace('_', '-')}"
        + ("" if value is True else f" {format_option_value(name, value)}")
        for text in filter_texts
        for name, value in json.loads(text).items()
        if value
    )
    return ", ".join(arguments)


def _get_stored_rule(image: StoredImage, channel: str) -> MarkerRule:
    prefix = get_column_prefix(channel)
    summary = image.summary
    return MarkerRule(summary.get(f"{prefix}_threshold"), summary.get(f"{prefix}_leak") or 0.0)


@dataclass(frozen=True, eq=False)
class SharedSettings:
    """The measurement settings that apply to every image of a study.

    Attributes:
        markers: the markers that were measured in every image.
        filters: the filters of all images, if they differ. A nucleus must pass each of them.
        rules: by channel, a rule from all images that replaces their differing stored rules.
        requires_recount: whether stored counts may differ from those under these settings.
        notes: messages about each difference between the images.
        spot_thresholds: by channel, the threshold that replaces the differing ones of the foci.
    """

    markers: list[Marker]
    filters: list[Options]
    rules: dict[str, MarkerRule]
    requires_recount: bool
    notes: list[str]
    spot_thresholds: dict[str, float] = field(default_factory=dict)

    def has_calls(self, image: StoredImage, channel: str) -> bool:
        """Return whether the nuclei of `image` are classified in the marker `channel`."""
        return self.rules.get(channel, _get_stored_rule(image, channel)).threshold is not None

    def iter_table_chunks(self, image: StoredImage) -> Iterator[Columns]:
        """Yield the table of nuclei of `image`, with the shared filters and rules applied."""
        row_count = 0
        for chunk in image.iter_column_chunks():
            is_included = np.ones(len(chunk["id"]), bool)
            row_count += len(is_included)
            for options in self.filters:
                for is_excluded in find_excluded_rows(chunk, options, image.voxel_um).values():
                    is_included &= ~is_excluded
            for marker in self.markers:
                if rule := self.rules.get(marker.channel):
                    name = f"{get_column_prefix(marker.channel)}_positive"
                    chunk[name] = rule.call_positives(chunk, marker)
            for channel, threshold in self.spot_thresholds.items():
                chunk.update(recount_spots(image, chunk, channel, threshold))
            yield chunk if is_included.all() else select_rows(chunk, is_included)
        if row_count != image.count:
            command = format_measure_command(image.directory.path, image.record)
            raise RancaError(
                f"the table of nuclei of {image.name} was edited, since it has {row_count} rows "
                f"for {image.count} nuclei: to write it again, run `{command} --overwrite`"
            )


def _estimate_shared_rule(
    images: Sequence[StoredImage], sheet: SampleSheet, settings: SharedSettings, marker: Marker
) -> MarkerRule:
    """Return the rule that a single run over all `images` would have estimated for `marker`."""
    prefix = get_column_prefix(marker.channel)
    names = [NUCLEAR_SIGNAL, f"{prefix}_{marker.where}", f"{prefix}_noise"]
    fraction = SAMPLE_ROW_COUNT / max(sum(image.count for image in images), 1)
    samples = []
    for image in images:
        sample = sample_rows(settings.iter_table_chunks(image), fraction)
        if not sample.keys() >= {*names}:
            raise RancaError(
                f"the images differ in the threshold of marker {marker.channel}, and the table of "
                f"{image.name} lacks the columns to estimate a shared one: {_MEASURE_ADVICE}"
            )
        samples.append({name: sample[name].astype(float) for name in names})
    roles = [sheet.get_control_role(sheet.find_row(image.summary)) for image in images]
    row_roles = np.repeat(roles, [len(sample[NUCLEAR_SIGNAL]) for sample in samples])
    return estimate_marker_rule(concatenate_tables(samples), marker, row_roles)


def _describe_shared_rule(channel: str, rule: MarkerRule) -> str:
    outcome = (
        "no threshold was found in all of them together, so it is not compared: add a negative "
        f"control, or run `ranca measure --marker {channel}=VALUE`"
        if rule.threshold is None
        else f"all nuclei were classified again with one threshold, {rule.threshold:.4g}"
    )
    return f"the runs did not share one threshold for marker {channel}, and {outcome}"


def reconcile_settings(
    images: Sequence[StoredImage],
    other_images: Sequence[StoredImage],
    sheet: SampleSheet,
    column_names: Sequence[str],
) -> SharedSettings:
    """Check that `images` can be compared, and return the settings to measure them with.

    Args:
        images: the compared images.
        other_images: marker controls and excluded images, which take part in thresholds only.
        sheet: the sample sheet, which names the marker controls.
        column_names: the table columns whose means are compared.

    Raises:
        RancaError: naming a difference that cannot be removed with the stored tables.
    """
    _check_segmentation(images)
    marker_sets = list(map(_get_markers, images))
    markers = [
        marker
        for channel, marker in marker_sets[0].items()
        if all(channel in marker_set for marker_set in marker_sets)
    ]
    for marker in markers:
        _check_marker(images, marker.channel)
        _check_ring_background([*images, *other_images], marker, column_names)
    _check_measured_columns(images, markers, column_names)
    notes = list(_iter_file_notes(images))
    if partial_channels := set().union(*marker_sets) - {marker.channel for marker in markers}:
        notes.append(
            "these markers are not compared, because only some images were measured in them: "
            f"{format_truncated_list(sorted(partial_channels))}"
        )
    filter_texts = sorted(set(map(_serialize_filters, images)))
    filters = list(map(_parse_filters, filter_texts)) if len(filter_texts) > 1 else []
    if filters:
        notes.append(
            "the images were measured with different filters, so all were counted again with "
            f"every filter: {_describe_filters(filter_texts)}"
        )
    # The order of the channels determines the names of their combinations.
    has_other_channels = markers and len(set(map(tuple, marker_sets))) > 1
    settings = SharedSettings(markers, filters, {}, bool(filters or has_other_channels), notes)
    rules = {}
    for marker in markers:
        channel = marker.channel
        pooled_images = [
            image for image in (*images, *other_images) if channel in _get_markers(image)
        ]
        stored_rules = {_get_stored_rule(image, channel) for image in pooled_images}
        if marker.threshold is None and len(stored_rules) > 1:
            rules[channel] = _estimate_shared_rule(pooled_images, sheet, settings, marker)
            notes.append(_describe_shared_rule(channel, rules[channel]))
    spot_thresholds = find_shared_spot_thresholds(images, column_names)
    notes += [
        f"the runs did not share one threshold for the foci in channel {channel}, so all were "
        f"counted again with the highest, {threshold:.4g}"
        for channel, threshold in spot_thresholds.items()
    ]
    return replace(
        settings,
        rules=rules,
        requires_recount=settings.requires_recount or bool(rules),
        spot_thresholds=spot_thresholds,
    )
