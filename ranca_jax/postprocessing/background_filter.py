"""Telling the brighter patches of a glowing ground from nuclei, where the networks are in doubt."""

import numpy as np
from einops import reduce
from jaxtyping import Bool, Float, Int

from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import WORKING_PERIOD
from ranca_jax.postprocessing.flow_clustering import Labels

_CELLS, _SAMPLES = 10, 3  # along a side of the square that is looked at, and of a cell
_REACH = 1.25  # diameters
_MOST_REACH_PX = 30  # within a block's halo
_LEAST_GROUND = 20  # cells: packed tissue has less, and is left alone
_SPREADS = 3  # times the ground's interquartile range, by which a faint nucleus stands out


def _quartiles(values: Float[np.ndarray, "n cell"], known: np.ndarray) -> np.ndarray:
    """Of each row's known values. `nanquantile` would loop over the rows."""
    ranks = (known.sum(1, keepdims=True) - 1).clip(0) * np.array([1, 2, 3]) // 4
    return np.take_along_axis(np.sort(np.where(known, values, np.inf)), ranks, 1).T


def is_background_texture(
    raw: np.ndarray,
    labels: Labels,
    ids: Int[np.ndarray, " n"],
    centres: Float[np.ndarray, "n 3"],
    widths: Float[np.ndarray, " n"],
    calibration: Calibration,
    faint_share: float,
) -> Bool[np.ndarray, " n"]:
    """Whether each is both faint for this image, and lost in the variation of the ground around it.

    All but `raw` is on the working grid. `widths` are in the usual nucleus's.
    """
    grid, (z, *across) = calibration.grid, (centres.T + 0.5).astype(np.intp)
    reach = (_REACH * calibration.typical_diameter_px * grid.zoom * widths.clip(1)).clip(
        max=_MOST_REACH_PX
    )
    steps = np.outer(reach, np.linspace(-1, 1, _CELLS * _SAMPLES)).round().astype(np.intp)
    y, x = (
        (at[:, None] + steps).clip(0, n - 1) for at, n in zip(across, labels.shape[1:], strict=True)
    )
    place = z[:, None, None], y[:, :, None], x[:, None]
    periods = grid.binning * WORKING_PERIOD, grid.period, grid.period
    in_image = tuple(
        np.minimum((2 * at + 1) * period // (2 * WORKING_PERIOD), side - 1)
        for at, period, side in zip(place, periods, raw.shape, strict=True)
    )
    owners, light = labels[place], raw[in_image].astype(np.float32)
    imaged = np.isfinite(light) & ((light != 0) | (not calibration.levels.zero_is_padding))
    light[~imaged], own = 0, imaged & (owners == ids[:, None, None])
    cells = f"n (y {_SAMPLES}) (x {_SAMPLES}) -> n (y x)"
    ground = reduce(imaged & (owners == 0), cells, "all")
    judged = (ground.sum(1) >= _LEAST_GROUND) & own.any((1, 2))
    low, middle, high = _quartiles(reduce(light, cells, "mean")[judged], ground[judged])
    rise = light[judged].mean((1, 2), where=own[judged]) - middle
    judged[judged] = rise < np.minimum(
        faint_share * calibration.levels.contrast, _SPREADS * (high - low)
    )
    return judged
