"""Select and name the figures and viewer files of a group comparison."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from ranca_jax.analysis.measured_study import MeasuredStudy
from ranca_jax.analysis.measures import describe_measure, get_measure_kind
from ranca_jax.analysis.pooling import STRATUM_COLUMNS
from ranca_jax.analysis.study import Study, StudyImage
from ranca_jax.analysis.viewer_exports import build_viewer_files
from ranca_jax.errors import RancaError
from ranca_jax.geometry import ceil_div
from ranca_jax.measurement.regions import Atlas, AtlasRegionMap, RegionMap
from ranca_jax.progress import ProgressCallback
from ranca_jax.report import plots
from ranca_jax.report.findings import describe_stratum
from ranca_jax.report.page import MAX_DETAILED_IMAGES
from ranca_jax.report.region_figures import (
    FigureData,
    draw_regions,
    get_region_figures,
    render_backgrounds,
)

_MAX_PANELS = 12
_PANEL_ROW_LENGTH = 4  # the regions that are nearest to significance complete the last row
_MAX_FIGURES_PER_TYPE = 24


def _get_measure_title(measure: str) -> str:
    description = describe_measure(measure)
    return description[0].upper() + description[1:]


def _build_panels(
    region_names: Mapping[str, str], tables: Sequence[pd.DataFrame], selection: pd.DataFrame
) -> list[plots.DotPanel]:
    """Return the rows of the three `tables` for each stratum and measure in `selection`."""
    key_columns = [*STRATUM_COLUMNS, "measure"]
    panels = []
    for key in selection[key_columns].drop_duplicates()[:_MAX_PANELS].to_numpy().tolist():
        row = dict(zip(key_columns, key, strict=True))
        stratum = describe_stratum(row | {"region_name": region_names.get(row["region"])})
        rows = (table[(table[key_columns] == key).all(axis=1)] for table in tables)
        panels.append(plots.DotPanel(f"{stratum}\n{_get_measure_title(row['measure'])}", *rows))
    return panels


def _plot_curves(means: pd.DataFrame, group_order: Sequence[str]) -> bytes:
    """Plot the group means of whole images against time, in one panel for each measure."""
    grouped_rows = list(means[means["time"] != ""].groupby("measure", sort=False))
    panels = {
        _get_measure_title(str(measure)): rows for measure, rows in grouped_rows[:_MAX_PANELS]
    }
    return plots.plot_time_curves(panels, group_order)


def _iter_plate_maps(measured: MeasuredStudy) -> Iterator[tuple[str, bytes]]:
    """Yield the title and SVG of a map for each measure and plate, at the last time point."""
    study = measured.study
    if not any(member.well for member in study.members):
        return
    wells = measured.build_well_table()  # the column `group` is the plate, and `unit` the well
    last_time = max((time for time in wells["time"] if time != ""), default="")
    wells = wells[wells["time"] == last_time]
    if not measured.measure_names:
        wells = wells[~wells["measure"].str.startswith(("density", "percent "))]
    grouped_rows = list(wells.groupby(["measure", "group"], sort=False))
    for (measure, plate), rows in grouped_rows[:_MAX_FIGURES_PER_TYPE]:
        flagged_wells = {
            member.well for member in study.members if member.plate == plate and member.flags
        }
        max_value = (
            100
            if get_measure_kind(measure) == "percent"
            else wells.loc[wells["measure"] == measure, "value"].max()
        )
        title = f"{plate} {measure}".strip()
        values = dict(zip(rows["unit"], rows["value"], strict=True))
        caption = title + (f", time {last_time}" if last_time != "" else "")
        yield f"plate {title}", plots.plot_plate_map(values, flagged_wells, caption, max_value)


def _iter_effect_maps(
    atlas: Atlas, tests: pd.DataFrame, reference: str
) -> Iterator[tuple[str, bytes]]:
    """Yield the title and SVG of atlas sections for each time point, measure and group."""
    tests = tests[tests["region"].str.isdigit() & (tests["side"] == "") & tests["p"].notna()]
    is_preferred = ~tests["measure"].str.startswith(("count", "percent "))
    tests = tests[is_preferred] if is_preferred.any() else tests
    tests = tests.dropna(subset="change_percent")
    grouped_rows = list(tests.groupby(["time", "measure", "group"], sort=False))
    for (time, measure, group), rows in grouped_rows[:_MAX_FIGURES_PER_TYPE]:
        tests_by_id = {int(row.region): row for row in rows.itertuples()}
        # A region without a test of its own displays that of its nearest tested ancestor.
        displayed_tests = {}
        for region_id in atlas.region_ids:
            for ancestor_id in atlas.iterate_lineage(region_id):
                if ancestor_id in tests_by_id:
                    displayed_tests[region_id] = tests_by_id[ancestor_id]
                    break
        changes = {region_id: row.change_percent for region_id, row in displayed_tests.items()}
        significant_ids = {
            region_id for region_id, row in displayed_tests.items() if row.significant
        }
        title = f"{measure}, {group} against {reference}" + (f", time {time}" if time != "" else "")
        caption = f"{title}: all regions (above), and significant changes (below)"
        svg = plots.plot_atlas_sections(atlas.labels, changes, significant_ids, caption)
        yield f"atlas {title}", svg


@dataclass
class StudyFigures:
    """Collects the figures and viewer files of a comparison.

    Attributes:
        files: The content of each file, by its path relative to the output directory.
        figures: The SVG files among them, by title.
        notes: Messages about images that are drawn without their regions.
        region_columns: The caption of each image with regions, and its figures of them.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    figures: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    region_columns: list[tuple[str, list[FigureData]]] = field(default_factory=list)

    def _add_file(self, name: str, suffix: str, content: bytes) -> None:
        """Add a file under a sanitized name that is unique on case-insensitive file systems."""
        stem = re.sub(r"[^\w+/-]+", "_", name).strip("_")[:150]
        while stem.casefold() + suffix in map(str.casefold, self.files):
            stem += "_"
        self.files[stem + suffix] = content

    def _add_figures(self, figures: Iterable[tuple[str, bytes]]) -> None:
        for title, svg in figures:
            self.figures[title] = svg
            self._add_file(title.replace("/", " "), ".svg", svg)

    def _load_region_map(self, member: StudyImage) -> RegionMap | None:
        try:
            return member.load_region_map()
        except RancaError as error:  # not fatal: the tables do not need the atlas
            self.notes.append(f"{member.image.name} is drawn without its regions: {error}")
            return None

    def _add_region_column(self, member: StudyImage, region_map: RegionMap) -> None:
        """Draw the regions that were compared, which may differ from those in report.html."""
        image = member.image
        try:
            backgrounds = get_region_figures(image.record.report_data) or render_backgrounds(
                image.source.volume, image.crop_box, image.voxel_um
            )
        except RancaError:  # stored nuclei can be compared after their input is deleted
            return
        figures = list(draw_regions(backgrounds, region_map, image.crop_box))
        self.region_columns.append((f"{image.name} ({member.group})", figures))

    def add_plots(
        self,
        measured: MeasuredStudy,
        units: pd.DataFrame,
        means: pd.DataFrame,
        tests: pd.DataFrame,
        group_order: list[str],
    ) -> None:
        """Add dot plots or curves of whole images, dot plots of the top regions, and plate maps.

        Args:
            measured: The images, their groups and their regions.
            units: The table from `pool_by_unit`.
            means: The table from `compute_group_means`.
            tests: The table from `compute_contrasts`, in ascending order of p.
            group_order: The group names, from left to right.
        """
        region_tests = tests[tests["region"] != ""]
        is_significant = region_tests["significant"]
        other_tests = region_tests[~is_significant].drop_duplicates(STRATUM_COLUMNS)
        panel_count = max(ceil_div(is_significant.sum(), _PANEL_ROW_LENGTH), 1) * _PANEL_ROW_LENGTH
        selections = {
            "dots regions": pd.concat([region_tests[is_significant], other_tests])[:panel_count],
            "dots": units[units["region"] == ""],
        }
        if measured.study.is_time_series:
            del selections["dots"]
            if len(image_means := means[means["region"] == ""]):
                self._add_figures([("curves", _plot_curves(image_means, group_order))])
        for title, rows in selections.items():
            if panels := _build_panels(measured.region_names, (units, means, tests), rows):
                self._add_figures([(title, plots.plot_group_values(panels, group_order))])
        self._add_figures(_iter_plate_maps(measured))

    def add_maps(
        self, study: Study, tests: pd.DataFrame, reference: str, progress: ProgressCallback
    ) -> None:
        """Add effect maps on the first atlas, and each image's regions and viewer files.

        Args:
            study: The images and their groups. Images of wells get no maps.
            tests: The table from `compute_contrasts`.
            reference: The name of the reference group.
            progress: Called after each image.
        """
        members = [
            member
            for member in study.members
            if not member.well and (member.region_files or member.image.shape[0] > 1)
        ]
        has_effect_maps = False
        for completed_count, member in enumerate(members, 1):
            image = member.image
            region_map = self._load_region_map(member)
            if region_map and len(self.region_columns) < MAX_DETAILED_IMAGES:
                self._add_region_column(member, region_map)
            atlas = region_map.atlas if isinstance(region_map, AtlasRegionMap) else None
            if atlas and not has_effect_maps:
                self._add_figures(_iter_effect_maps(atlas, tests, reference))
                has_effect_maps = True
            if atlas or image.shape[0] > 1:
                atlas_shape = atlas.labels.shape if atlas else None
                atlas_path = member.region_files.regions if member.region_files else None
                for suffix, content in build_viewer_files(image, atlas_shape, atlas_path).items():
                    self._add_file(f"viewers/{image.name}", suffix, content)
            progress("maps", completed_count, len(members))
