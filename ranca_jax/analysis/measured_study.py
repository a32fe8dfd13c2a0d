"""A study whose images are measured alike: its flags, its regions and its table of terms."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from ranca_jax.analysis.comparability import reconcile_settings
from ranca_jax.analysis.measures import get_measure_kind, is_default_measure, match_measures
from ranca_jax.analysis.pooling import pool_by_unit
from ranca_jax.analysis.recount import ImageMeasurements, measure_images
from ranca_jax.analysis.study import Study, StudyImage, format_truncated_list
from ranca_jax.errors import RancaError
from ranca_jax.io.sample_sheet import SampleSheet
from ranca_jax.measurement.quality_flags import ATLAS_FLAG, find_atlas_flags
from ranca_jax.measurement.regions import OUTSIDE_REGION_ID
from ranca_jax.progress import ProgressCallback


def _update_atlas_flags(
    measurements: dict[StudyImage, ImageMeasurements],
) -> dict[StudyImage, ImageMeasurements]:
    """Replace each stored atlas flag with one from the current atlas and from the other images."""
    members = [
        member for member in measurements if measurements[member].outside_fraction is not None
    ]
    fractions = {member: measurements[member].outside_fraction or 0.0 for member in members}
    # The lower median is the typical fit even if one of two atlases is bad.
    typical_fraction = sorted(fractions.values())[(len(fractions) - 1) // 2] if fractions else None

    def update_flags(member: StudyImage) -> StudyImage:
        if member not in fractions:
            return member
        other_flags = [flag for flag in member.flags if flag != ATLAS_FLAG]
        atlas_flags = find_atlas_flags(fractions[member], typical_fraction)
        return replace(member, flags=(*other_flags, *atlas_flags))

    return {update_flags(member): values for member, values in measurements.items()}


def _check_not_empty(members: Sequence[StudyImage]) -> None:
    if not members:
        raise RancaError(
            "every image has a quality flag, so --exclude-flagged leaves none: remove it"
        )


def _iter_atlas_notes(measurements: dict[StudyImage, ImageMeasurements]) -> Iterator[str]:
    if changed_names := [
        member.image.name for member, values in measurements.items() if values.has_changed_regions
    ]:
        yield (
            "these images were counted again by region, because their region files have changed: "
            f"{format_truncated_list(changed_names)}"
        )
    if poor_fits := [
        f"{member.image.name} ({values.outside_fraction:.0%})"
        for member, values in measurements.items()
        if ATLAS_FLAG in member.flags and values.outside_fraction
    ]:
        yield (
            "many nuclei of these images are outside their atlas, so check its registration: "
            f"{format_truncated_list(poor_fits)}"
        )


@dataclass(frozen=True, eq=False)
class MeasuredStudy:
    """The measurements of a study's images, under settings that they all share.

    Attributes:
        study: the included images and their groups.
        measurements: the values of each included image.
        measure_names: the measures that the user named; empty for the default measures.
        flagged: a row for each image with a quality flag, whether or not it is included.
        setting_notes: messages about the differences that were found between the images.
    """

    study: Study
    measurements: dict[StudyImage, ImageMeasurements]
    measure_names: Sequence[str]
    flagged: list[dict[str, Any]]
    setting_notes: list[str]

    @classmethod
    def from_study(
        cls,
        study: Study,
        sheet: SampleSheet,
        measure_names: Sequence[str],
        exclude_flagged: bool,
        progress: ProgressCallback,
    ) -> MeasuredStudy:
        """Check that the images of `study` are comparable, and measure them again if necessary.

        Args:
            study: the images and their groups.
            sheet: the sample sheet.
            measure_names: the measures that the user named.
            exclude_flagged: whether to exclude the images that have a quality flag.
            progress: called after each image.
        """
        # An image with only the atlas flag is measured, since its atlas may have been corrected.
        excluded = dict.fromkeys(
            member for member in study.members if exclude_flagged and {*member.flags} - {ATLAS_FLAG}
        )
        members = [member for member in study.members if member not in excluded]
        _check_not_empty(members)
        column_names = [name for name in measure_names if get_measure_kind(name) == "mean"]
        images = [member.image for member in members]
        other_images = [*study.controls, *(member.image for member in excluded)]
        settings = reconcile_settings(images, other_images, sheet, column_names)
        measurements = _update_atlas_flags(
            measure_images(members, settings, column_names, progress)
        )
        flagged = [
            {
                "image": member.image.name,
                "group": member.group,
                "flags": "; ".join(member.flags),
                "left_out": exclude_flagged,
            }
            for member in (*excluded, *measurements)
            if member.flags
        ]
        notes = [*settings.notes, *_iter_atlas_notes(measurements)]
        members = [member for member in measurements if not (exclude_flagged and member.flags)]
        _check_not_empty(members)
        measurements = {member: measurements[member] for member in members}
        return cls(study.select_members(members), measurements, measure_names, flagged, notes)

    def _iter_region_rows(self) -> Iterator[tuple[StudyImage, dict[str, Any]]]:
        for member, values in self.measurements.items():
            yield from (
                (member, row) for row in values.region_rows if row["id"] != OUTSIDE_REGION_ID
            )

    @cached_property
    def _region_key_column(self) -> str:
        """The column, "id" or "name", that identifies a region across images."""
        values_by_id: dict[tuple[int, str], dict[Any, str]] = defaultdict(dict)
        for member, row in self._iter_region_rows():
            if row["name"]:
                values_by_id[row["id"], "name"].setdefault(row["name"], member.image.name)
            if not member.has_outlines:
                values_by_id[row["id"], "parent"].setdefault(row["parent"], member.image.name)
        conflicts = {key: values for key, values in values_by_id.items() if len(values) > 1}
        if any(member.has_outlines for member in self.measurements):
            if not all(row["name"] for _, row in self._iter_region_rows()):
                raise RancaError(
                    "some images have drawn regions, and others have an atlas with unnamed "
                    "regions: run `ranca measure` on the latter with --region-names"
                )
            return "name" if conflicts else "id"
        for (region_id, column), values in conflicts.items():
            descriptions = [f"{value} ({image_name})" for value, image_name in values.items()]
            raise RancaError(
                f"the images differ in the {column} of region {region_id}: "
                f"{format_truncated_list(descriptions)}; use the same atlas for all of them, "
                "and pass its --region-names"
            )
        return "id"

    @cached_property
    def region_names(self) -> dict[str, str]:
        """Each region's name, by the key in the column `region` of the tables."""
        names: dict[str, str] = {}
        for _, row in self._iter_region_rows():
            key = str(row[self._region_key_column])
            names[key] = names.get(key) or row["name"] or ""
        return names

    @cached_property
    def _has_one_size_unit(self) -> bool:
        return len({values.size_unit for values in self.measurements.values()}) == 1

    @cached_property
    def _terms(self) -> pd.DataFrame:
        """The input of `pool_by_unit`, with the columns `plate` and `well` too."""
        study = self.study
        column_names = [name for name in self.measure_names if get_measure_kind(name) == "mean"]
        rows = []
        for member in study.members:
            time = member.image.summary.get("time") if study.is_time_series else None
            keys = {
                "time": "" if time is None else time,
                "group": member.group,
                "unit": study.get_unit_name(member),
                "plate": member.plate,
                "well": member.well,
            }
            rows += [
                keys | {"region": str(row[self._region_key_column]) if row else ""} | terms
                for row, terms in self.measurements[member].iter_terms(column_names)
            ]
        table = pd.DataFrame(rows)
        return table if self._has_one_size_unit else table.assign(size=float("nan"))

    def _pool_selected_measures(self, terms: pd.DataFrame) -> pd.DataFrame:
        units = pool_by_unit(terms.drop(columns=["plate", "well"]))
        measures = units["measure"].unique().tolist()
        selected = [
            measure for name in self.measure_names for measure in match_measures(name, measures)
        ]
        if not self.measure_names:
            selected = list(filter(is_default_measure, measures))
        units = units[units["measure"].isin(selected)]
        return units.sort_values(
            "measure", key=lambda names: names.map(selected.index), kind="stable"
        )

    def build_unit_table(self) -> pd.DataFrame:
        """Return the rows of `pool_by_unit` for the named or the default measures."""
        units = self._pool_selected_measures(self._terms)
        for name in self.measure_names:
            if not match_measures(name, units["measure"].unique().tolist()):
                available = pool_by_unit(self._terms.drop(columns=["plate", "well"]))["measure"]
                raise RancaError(
                    f"--measure {name} has no value in any image: name a column of the table of "
                    f"nuclei, or one of {format_truncated_list(available.unique().tolist(), 12)}"
                )
        return units

    def build_well_table(self) -> pd.DataFrame:
        """Return the same for whole images only, with wells as units and plates as groups."""
        terms = self._terms[(self._terms["region"] == "") & (self._terms["well"] != "")]
        return self._pool_selected_measures(terms.assign(group=terms["plate"], unit=terms["well"]))

    def iter_notes(self) -> Iterator[str]:
        """Yield the messages about differences between the images, and about missing regions."""
        yield from self.setting_notes
        if not self._has_one_size_unit:
            yield (
                "the densities are in different units, so they are not pooled: "
                "give every image a voxel size, and compare planes and volumes separately"
            )
        if not self.region_names:
            return
        if names := [
            member.image.name
            for member, values in self.measurements.items()
            if not values.region_rows
        ]:
            yield (
                "these images have no regions, so they count only in the whole-image measures: "
                f"{format_truncated_list(names)}"
            )
        group_counts = self._terms.groupby("region", sort=False)["group"].nunique()
        if keys := group_counts.index[group_counts < len(self.study.groups)].tolist():
            yield (
                "these regions are missing from at least one group: "
                f"{format_truncated_list([self.region_names[key] or key for key in keys])}"
            )
