"""Plot the figures of a group comparison or a time series as SVG, with editable text."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ranca_jax.geometry import ceil_div
from ranca_jax.report.findings import format_probability, format_value

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ranca",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_STANDARD_PLATE_SHAPES = ((2, 3), (3, 4), (4, 6), (6, 8), (8, 12), (16, 24), (32, 48))
_PLATE_ROW_NAMES = [*ascii_uppercase, *(f"A{letter}" for letter in ascii_uppercase)]
_MAX_PANEL_COLUMNS = 4
_MAX_FIGURE_WIDTH_IN = 12
_PANEL_HEIGHT_IN = 2.4  # without titles, group names and legends
_LINE_HEIGHT_IN = 0.16
_CHARACTERS_PER_INCH = 13
_MAX_LABEL_LENGTH = 16  # characters in one line of a group's name
_MAX_LEGEND_LENGTH = 48
_NON_SIGNIFICANT_COLOR = "#8c959f"
_ATLAS_SECTION_COUNT = 6
_NO_DATA_COLOR = (0.85, 0.85, 0.85, 1)

_apply_style = mpl.rc_context(_STYLE)  # type: ignore[arg-type]


def _encode_svg(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()


class DotPanel(NamedTuple):
    """The rows of one stratum and measure."""

    title: str
    units: pd.DataFrame  # with the columns `group` and `value`
    means: pd.DataFrame  # with the columns `group`, `mean`, `low` and `high`
    tests: pd.DataFrame  # with the columns `group`, `q`, `significant` and `not_tested`


def _create_panel_grid(
    titles: Sequence[str], panel_width_in: float, extra_line_count: int
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a panel for each of `titles`, and room for more lines of text."""
    max_column_count = max(int(_MAX_FIGURE_WIDTH_IN // panel_width_in), 1)
    column_count = min(len(titles), _MAX_PANEL_COLUMNS, max_column_count)
    row_count = ceil_div(len(titles), column_count)
    line_length = int(_CHARACTERS_PER_INCH * (panel_width_in - 0.4))
    title_lines = [
        [line for part in title.split("\n") for line in textwrap.wrap(part, line_length)]
        for title in titles
    ]
    line_count = max(map(len, title_lines)) + extra_line_count
    height_in = (_PANEL_HEIGHT_IN + _LINE_HEIGHT_IN * line_count) * row_count
    figure = Figure((panel_width_in * column_count, height_in), layout="constrained")
    return figure, [
        figure.add_subplot(row_count, column_count, number, title="\n".join(lines))
        for number, lines in enumerate(title_lines, 1)
    ]


def _set_value_limits(axes: Axes) -> None:
    """Make the y axis include 0 and the data, with a margin for labels at the top."""
    low, high = np.nan_to_num(axes.dataLim.intervaly, posinf=0, neginf=0)
    bottom = min(1.05 * low, 0)
    top = max(high, 0)
    axes.set_ylim(bottom, top + 0.14 * ((top - bottom) or 1))


def _get_verdict(tests: pd.DataFrame) -> str:
    """Return a line for the title of a panel with no significant test, or else ""."""
    if tests.empty or tests["significant"].any():
        return ""
    if tests["q"].notna().any():
        return "No significant difference"
    return f"Not tested: {tests['not_tested'].iloc[0]}"


def _draw_dots(axes: Axes, panel: DotPanel, group_order: Sequence[str]) -> None:
    is_grey = bool(_get_verdict(panel.tests))
    for x, group in enumerate(group_order):
        values = panel.units.loc[panel.units["group"] == group, "value"]
        x_offsets = np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
        color = _NON_SIGNIFICANT_COLOR if is_grey else f"C{x % 10}"
        axes.scatter(x + x_offsets, values, 18, color, alpha=0.8, clip_on=False)
        for row in panel.means[panel.means["group"] == group].itertuples():
            axes.plot([x + 0.3] * 2, [row.low, row.high], "k", linewidth=1)
            axes.plot([x + 0.22, x + 0.38], [row.mean] * 2, "k", linewidth=2)
        for test in (
            panel.tests[panel.tests["group"] == group].dropna(subset="q").to_dict("records")
        ):
            axes.text(
                x + 0.1,
                0.99,
                f"q = {format_probability(test['q'])}",
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="top",
                size=8,
                weight="bold" if test["significant"] else "normal",
                color="k" if test["significant"] else _NON_SIGNIFICANT_COLOR,
            )
    _set_value_limits(axes)
    axes.set_xlim(-0.5, len(group_order) - 0.3)


@_apply_style
def plot_group_values(panels: Sequence[DotPanel], group_order: Sequence[str]) -> bytes:
    """Plot a dot for each experimental unit, next to its group's mean, interval and q value.

    Args:
        panels: The data of each panel. One with no significant test is labelled as such.
        group_order: The group names, from left to right.

    Returns:
        The SVG file's content.
    """
    label_lines = [textwrap.wrap(group, _MAX_LABEL_LENGTH) for group in group_order]
    label_length = max(len(line) for lines in label_lines for line in lines)
    group_width_in = max(0.75, label_length / _CHARACTERS_PER_INCH + 0.1)
    panel_width_in = max(group_width_in * len(group_order) + 0.8, 2.8)
    titles = [f"{panel.title}\n{_get_verdict(panel.tests)}" for panel in panels]
    figure, axes_list = _create_panel_grid(titles, panel_width_in, max(map(len, label_lines)))
    for axes, panel in zip(axes_list, panels, strict=True):
        _draw_dots(axes, panel, group_order)
        axes.set_xticks(np.arange(len(group_order)) + 0.1, map("\n".join, label_lines))
    return _encode_svg(figure)


@_apply_style
def plot_time_curves(panels: Mapping[str, pd.DataFrame], group_order: Sequence[str]) -> bytes:
    """Plot each measure against time, with a curve for each group on the same axes.

    Args:
        panels: By panel title, a table with the columns `group`, `time` and `mean`, and
            optionally the interval's limits `low` and `high`.
        group_order: The group names. The legend is omitted if the only name is "".

    Returns:
        The SVG file's content.
    """
    figure, axes_list = _create_panel_grid(list(panels), 3.9, 2)
    for axes, means in zip(axes_list, panels.values(), strict=True):
        curves = []
        for index, group in enumerate(group_order):
            rows = means[means["group"] == group].astype({"time": float}).sort_values("time")
            color = f"C{index % 10}"
            marker = "os^"[index // 10 % 3]
            curves += axes.plot(rows["time"], rows["mean"], marker=marker, ms=3, color=color)
            if "low" in rows:
                axes.fill_between(rows["time"], rows["low"], rows["high"], fc=color, alpha=0.15)
        axes.set_xlabel("time point")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        _set_value_limits(axes)
    if any(group_order):
        labels = [textwrap.fill(group, _MAX_LEGEND_LENGTH) for group in group_order]
        line_length = int(figure.get_figwidth() * _CHARACTERS_PER_INCH)
        column_count = max(line_length // (max(map(len, labels)) + 8), 1)
        legend_height_in = 1.3 * _LINE_HEIGHT_IN * ceil_div(len(labels), column_count)
        figure.set_figheight(figure.get_figheight() + legend_height_in)
        figure.legend(curves, labels, loc="outside lower center", ncols=column_count, frameon=False)
    return _encode_svg(figure)


@_apply_style
def plot_plate_map(
    values: Mapping[str, float], flagged_wells: set[str], title: str, max_value: float
) -> bytes:
    """Plot a heat map of the smallest standard plate that contains all the wells.

    Args:
        values: The value of each well, by well name such as "B03".
        flagged_wells: The wells to mark with an asterisk.
        title: The figure's title.
        max_value: The value at the top of the color scale.

    Returns:
        The SVG file's content.
    """
    well_indices = {
        well: (_PLATE_ROW_NAMES.index(well[:-2]), int(well[-2:]) - 1) for well in values
    }
    min_shape = np.max(list(well_indices.values()), axis=0) + 1
    row_count, column_count = next(
        (shape for shape in _STANDARD_PLATE_SHAPES if (min_shape <= shape).all()), min_shape
    )
    grid = np.full((row_count, column_count), np.nan)
    well_size_in = min(0.55, 10 / column_count)
    figure_size_in = (max(well_size_in * column_count + 1.4, 4), well_size_in * row_count + 0.9)
    figure = Figure(figure_size_in, layout="constrained")
    axes = figure.add_subplot(title=title, aspect="equal")
    for well, (row, column) in well_indices.items():
        grid[row, column] = value = values[well]
        value_text = format_value(value)
        axes.text(
            column + 0.5,
            row + 0.5,
            (value_text if column_count <= 24 else "") + ("*" if well in flagged_wells else ""),
            ha="center",
            va="center",
            c="k" if value > 0.6 * max_value else "w",
            size=min(14, 80 / max(len(value_text), 1)) * well_size_in,
        )
    min_value = min(*values.values(), 0)
    colormap = mpl.colormaps["viridis"].with_extremes(bad=_NO_DATA_COLOR)
    mesh = axes.pcolormesh(
        grid, cmap=colormap, vmin=min_value, vmax=max(max_value, 0) or 1, edgecolors="w"
    )
    axes.set_xticks(np.arange(column_count) + 0.5, map(str, range(1, column_count + 1)), size=7)
    axes.set_yticks(np.arange(row_count) + 0.5, _PLATE_ROW_NAMES[:row_count], size=7)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, shrink=0.8)
    return _encode_svg(figure)


def _select_section_planes(labels: np.ndarray, significant_ids: set[int]) -> np.ndarray:
    """Return z indices at equal steps of labelled volume.

    One of them is moved to the plane in which the regions `significant_ids` cover the most area.
    """
    areas = np.array([np.count_nonzero(plane[::2, ::2]) for plane in labels])
    quantiles = (np.arange(_ATLAS_SECTION_COUNT) + 0.5) / _ATLAS_SECTION_COUNT
    z_indices = np.searchsorted(areas.cumsum(), quantiles * areas.sum())
    if significant_ids:
        best_z = int(
            np.argmax([np.isin(plane[::2, ::2], list(significant_ids)).sum() for plane in labels])
        )
        z_indices[np.abs(z_indices - best_z).argmin()] = best_z
    return np.unique(z_indices)


@_apply_style
def plot_atlas_sections(
    labels: np.ndarray, changes_percent: Mapping[int, float], significant_ids: set[int], title: str
) -> bytes:
    """Plot sections of an atlas, with each region colored by its change from the reference group.

    Args:
        labels: The atlas, as a (z, y, x) array of region ids.
        changes_percent: The change in percent, by region id. The top row shows all of them.
        significant_ids: The regions that the bottom row shows.
        title: The figure's title.

    Returns:
        The SVG file's content.
    """
    z_indices = _select_section_planes(labels, significant_ids)
    max_change = max((abs(changes_percent[region_id]) for region_id in significant_ids), default=0)
    limit_percent = float(np.clip(max_change, 50, 100))
    scale = mpl.cm.ScalarMappable(mpl.colors.Normalize(-limit_percent, limit_percent), "RdBu_r")
    row_height_in = np.clip(1.9 * labels.shape[1] / labels.shape[2], 1, 4)
    figure = Figure((1.9 * len(z_indices) + 1.4, 2 * row_height_in + 0.8), layout="constrained")
    axes_grid = figure.subplots(2, len(z_indices), squeeze=False)
    for column, z in enumerate(z_indices):
        region_ids, indices = np.unique(labels[z], return_inverse=True)
        is_boundary = np.diff(indices, axis=0, prepend=indices[:1]) != 0
        is_boundary |= np.diff(indices, prepend=indices[:, :1]) != 0
        for axes, colored_ids in zip(
            axes_grid[:, column], (changes_percent.keys(), significant_ids), strict=True
        ):
            colors = [
                scale.cmap((changes_percent[region_id] / limit_percent + 1) / 2)
                if region_id in colored_ids
                else _NO_DATA_COLOR
                for region_id in region_ids.tolist()
            ]
            pixels = np.where(region_ids[:, None] == 0, 1, np.array(colors))[indices]
            pixels[is_boundary, :3] *= 0.8
            axes.imshow(pixels, interpolation="none")
            axes.set_axis_off()
        axes_grid[0, column].set_title(f"section {z}")
    figure.suptitle(textwrap.fill(title, int(0.8 * _CHARACTERS_PER_INCH * figure.get_figwidth())))
    figure.colorbar(scale, ax=axes_grid, shrink=0.7, label="change, %")
    return _encode_svg(figure)
