"""Calibrating an image: a first estimate of its nuclei, checked against those that are found."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from ranca_jax.calibration import depth
from ranca_jax.calibration.depth import VoxelSize
from ranca_jax.calibration.diameter import Peak, find_diameter_peaks
from ranca_jax.calibration.sampling import Reader, select_textured_boxes
from ranca_jax.calibration.size_selection import InteriorStatistics, select_populations
from ranca_jax.config import Sizing, UNetConfig
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box
from ranca_jax.inference.destripe import detect_stripe_axis, remove_stripes
from ranca_jax.inference.intensity import fill_non_finite, measure_intensity_statistics
from ranca_jax.inference.parameters import MIN_LINKED_DEPTH_PLANES, Calibration, get_axis_order
from ranca_jax.inference.predictor import FirstPassCache, TiledPredictor
from ranca_jax.inference.resample import Grid
from ranca_jax.inference.zero_lines import fill_zero_lines, find_zero_lines
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.networks.outputs import FOREGROUND, NUCLEUS, SIZE, SIZE_UNIT_PX, UNCERTAINTY, VECTOR
from ranca_jax.networks.quantized_maps import (
    BACKGROUND_MAPS,
    DIAMETER_TABLE,
    OFFSET_TABLE,
    PROBABILITY_SCALE,
    QuantizedMaps,
)

_LOOKS = (48, 512)  # crops; where the first look finds no nuclei, the second follows
_KEPT_CROPS = 4
_SMALL_VOXELS = 2**22  # the first look sees enough of an image this small
_CORRECTIONS = 2
_NEEDLESS_ZOOM = 1.15  # training varies the scale by more than this
# From the grid in use to the one that the nuclei found would get; less, if the sizer saw little.
_TOLERATED_OCTAVES = 0.5
_ROUGH = 1.6  # a diameter judged by eye says which objects are meant, and may be off by this
_SHARED_DIAMETER_TOLERANCE = 2.0  # wells of one plate may hold different cells
_LEAST_FOUND = 0.4  # nuclei, for a size to rest on
_GUESSES = tuple(map(Grid, (16, 22, 32, 45, 64)))
_LEAST_SUPPORT = 0.5  # a sizer that saw less only makes one more guess
_SURE_SUPPORT, _MOST_DOUBT = 2, 0.15  # a sizer this sure is not overruled by a pass this unsure
_MOST_GUESSED_DOUBT = 0.18  # a lone spindle has up to 0.15
_SURE_FOREGROUND = 0.8 * PROBABILITY_SCALE
_FINER = 1.28
_LOOK_PX, _PROFILE_PLANES = 112, 24  # on each side of the nuclei whose depth is measured
_DEPTH_LOOKS = 3  # in one plane alone, the haze over a nucleus may be all that is found
# Working planes: nuclei found this flat were binned too much, if less binning deepens them so.
_FLAT_PLANES, _DEEPER_PLANES = 1.3, 0.4
_ENDLESS_PLANES = 8
_FINEST_DOTS = 10  # chromocentres that would lie side by side across their nucleus
_FILLED, _MOST_IMAGED = 0.6, 0.85  # of the imaged area by a specimen, and of the crop by that area
_WIDEST_PX, _NARROWEST_PX = 44, 7  # that two populations are fitted between, on the working grid

Place = tuple[int, int, int]


class CalibrationResult(NamedTuple):
    calibration: Calibration
    first_pass_cache: FirstPassCache  # the passes run here, for reuse in this process


class _Look(NamedTuple):
    maps: np.ndarray  # one plane's evidence
    box: Box  # of the image: the plane's rows and columns, and the planes around it
    calibration: Calibration


class _Found(NamedTuple):
    """The usual nucleus of some evidence, in working voxels."""

    nuclei: float
    diameter_px: float
    planes: float
    doubt: float = 0

    @classmethod
    def of(cls, evidence: QuantizedMaps) -> _Found:
        sparse = evidence[..., ::3, ::3]
        inside = sparse[:, FOREGROUND] > PROBABILITY_SCALE // 2
        sizes, rises = sparse[:, SIZE][inside], OFFSET_TABLE[0][sparse[:, VECTOR.start][inside]]
        if not len(sizes):
            return cls(0, 1, 1)
        sure = 1 - sparse[:, UNCERTAINTY][inside] / PROBABILITY_SCALE
        areas = 9 * np.bincount(sizes, sure, len(DIAMETER_TABLE))
        # As for labels, larger nuclei weigh more, so that specks and slivers do not decide.
        weights = (areas / DIAMETER_TABLE).cumsum()
        diameter = float(DIAMETER_TABLE[np.searchsorted(weights, weights[-1] / 2)])
        # An ellipsoid's voxels lie 3/16 of its depth from its middle plane, on average.
        planes = max(16 / 3 * float(np.abs(rises).mean()), 1)
        return cls(
            float((areas / DIAMETER_TABLE**2).sum()) / planes, diameter, planes, 1 - sure.mean()
        )


def _refuse_bright_ground(model: Model, planes: list[np.ndarray], peaks: list[Peak]) -> None:
    """Skew alone cannot tell dark nuclei from crowded bright ones, so the sizer is asked too."""
    values = np.sort(np.concatenate([plane[::7, ::7].ravel() for plane in planes]))
    values = values[values != 0] if np.any(values != 0) else values
    low, middle, high = (float(values[int(len(values) * share)]) for share in (0.002, 0.5, 0.998))
    if middle - low > high - middle:
        inverted = find_diameter_peaks(model, [-plane.astype(np.float32) for plane in planes])
        if sum(peak.support for peak in inverted) > 2 * sum(peak.support for peak in peaks) + 1:
            raise RancaError(
                "the nuclei are dark on a bright background, as in bright-field or histology; "
                "this model counts bright nuclei in fluorescence images"
            )


def select_working_grid(
    sizing: Sizing, diameter: float | None, planes: float | None, widest: float = 0
) -> Grid:
    """The grid of training, but spared a slight enlargement, and finer where that is cheap."""
    if sizing.most_in_runs_px:
        run_px = (sizing.working_px[0], sizing.most_in_runs_px)
        sizing = sizing.model_copy(update={"working_px": run_px})
    grid = Grid.from_nucleus_size(sizing, diameter, planes)
    if diameter and widest * grid.zoom > _WIDEST_PX:
        return Grid.from_zoom(
            min(max(_WIDEST_PX / widest, _NARROWEST_PX / diameter), grid.zoom), grid.binning
        )
    if 1 < grid.zoom <= _NEEDLESS_ZOOM:
        return Grid(binning=grid.binning)
    if planes is None and grid.zoom < 0.5:
        return Grid(round(grid.period / min(0.5 / grid.zoom, _FINER)))
    return grid


@dataclass(frozen=True)
class _Surveyor:
    """Axes are in the method's order."""

    model: Model
    route: NetworkSequence
    read: Reader
    shape: tuple[int, ...]
    voxel_um: VoxelSize | None
    boxes: list[Box]
    has_zero_lines: bool

    def read_filled(self, box: Box) -> np.ndarray:
        volume = fill_non_finite(self.read(box))
        return fill_zero_lines(volume) if self.has_zero_lines else volume

    def calibration(self, diameter: float | None, planes: float | None, grid: Grid) -> Calibration:
        def binned(box: Box) -> np.ndarray:
            first = max(min(box[0].start, self.shape[0] - grid.binning), 0)
            planes = slice(first, min(first + grid.binning, self.shape[0]))
            return grid.resample_to_working(self.read_filled((planes, *box[1:])))[0].astype(
                np.float32, copy=False
            )

        crops = [binned(box) for box in self.boxes]
        axis = detect_stripe_axis(crops) if self.model.config.removes_stripes else None
        levels = measure_intensity_statistics(remove_stripes(crop[None], axis)[0] for crop in crops)
        return Calibration(
            diameter, grid, levels, planes, stripe_axis=axis, has_zero_lines=self.has_zero_lines
        )

    def places_of(self, peak: Peak | None) -> list[Place]:
        """Where most of its nuclei were seen, and then the same spot in each other crop."""
        own = self.boxes[peak.window.plane if peak else 0]
        y, x = peak.window.centre if peak else [(side.stop - side.start) / 2 for side in own[1:]]
        return [
            (planes.start, rows.start + int(y), columns.start + int(x))
            for planes, rows, columns in sorted(self.boxes, key=lambda box: box != own)
        ]

    def first_pass(self, calibration: Calibration, place: Place) -> tuple[_Found, FirstPassCache]:
        """On the piece that holds this voxel."""
        predictor = TiledPredictor(self.model, self.route, calibration, self.shape)
        piece = predictor.get_tile_at(place)
        if (slab := predictor.start_first_pass(piece, self.read)) is None:
            return _Found(0, 1, 1), {}
        kept = slab.fetch_maps()[: len(piece.planes), :, *piece.valid_region]
        return _Found.of(kept), {piece.key: slab}

    def _around(self, place: Place, reach: Sequence[int]) -> Box:
        starts = (
            max(min(at - far, n - 2 * far), 0)
            for at, far, n in zip(place, reach, self.shape, strict=True)
        )
        return tuple(
            slice(start, min(start + 2 * far, n))
            for start, far, n in zip(starts, reach, self.shape, strict=True)
        )

    def _look(self, grid: Grid, place: Place) -> _Look:
        """The first network on one plane, around this voxel."""
        flat = self.calibration(SIZE_UNIT_PX / grid.zoom, None, grid)
        box = self._around(place, (_PROFILE_PLANES, *[round(_LOOK_PX / flat.grid.zoom)] * 2))
        plane = self.read((slice(place[0], place[0] + 1), *box[1:]))
        predictor = TiledPredictor(
            self.model, NetworkSequence.from_config(self.model.config, fast=True), flat, plane.shape
        )
        slab = predictor.start_first_pass(predictor.get_tile_at((0, 0, 0)), plane.__getitem__)
        _, rows, columns = flat.grid.get_working_shape(plane.shape)
        maps = slab.fetch_maps()[0] if slab else np.tile(BACKGROUND_MAPS, (1, rows, columns))
        return _Look(maps[:, :rows, :columns], box, flat)

    def contents(self, sizing: Sizing, small: Peak, large: Peak) -> InteriorStatistics:
        grid, crop = (
            select_working_grid(sizing, small.diameter_px, 1),
            self.boxes[small.window.plane],
        )
        maps, box, _ = self._look(grid, self.places_of(small)[0])
        corner = [box[axis].start - crop[axis].start for axis in (1, 2)]
        across = np.argwhere(np.ones(maps.shape[1:], bool)) / grid.zoom + corner
        held = large.contains(np.column_stack([np.full(len(across), small.window.plane), across]))
        between = grid.zoom * math.sqrt(small.diameter_px * large.diameter_px)
        found = (
            held
            & (
                (maps[FOREGROUND] > PROBABILITY_SCALE // 2) & (DIAMETER_TABLE[maps[SIZE]] < between)
            ).ravel()
        )
        doubts = maps[UNCERTAINTY].ravel()[found] / PROBABILITY_SCALE if found.any() else np.ones(1)
        cover = found.sum() / max(held.sum(), 1)
        return InteriorStatistics(cover, float(doubts.mean()), float(np.quantile(doubts, 0.1)))

    def surest(self, grids: Iterable[Grid], place: Place) -> tuple[float, Grid] | None:
        """The grid on which the first network is sure of the most, and the size that it sees there.

        The sizer may pass over a lone spindle, which at most scales looks like part of a vessel.
        """
        areas = {}
        for grid in grids:
            maps = self._look(grid, place).maps
            found = _Found.of(maps[None])
            if found.nuclei >= _LEAST_FOUND and found.doubt < _MOST_GUESSED_DOUBT:
                sure = np.count_nonzero(maps[FOREGROUND] > _SURE_FOREGROUND)
                areas[found.diameter_px / grid.zoom, grid] = sure / grid.zoom**2
        return max(areas, key=areas.__getitem__, default=None)

    def _depth_at(self, sizing: Sizing, diameter: float, place: Place) -> float | None:
        maps, box, flat = self._look(select_working_grid(sizing, diameter, 1), place)
        working = flat.preprocess(self.read(box)).astype(np.float32)
        if flat.levels.zero_is_padding:  # its edge would run through every plane
            working[working == 0] = flat.levels.usual
        nuclei, z = maps[NUCLEUS] > PROBABILITY_SCALE // 2, place[0] - box[0].start
        return depth.measure_depth(working, z, nuclei, diameter * flat.grid.zoom)

    def depth(self, sizing: Sizing, diameter: float, places: list[Place]) -> float:
        """In planes, from the nuclei that the first network finds in a few of them."""
        sphere_planes = depth.get_sphere_depth(diameter, self.voxel_um)
        if sphere_planes and sphere_planes < MIN_LINKED_DEPTH_PLANES:
            return sphere_planes
        each = (self._depth_at(sizing, diameter, place) for place in places)
        planes = float(np.median(list(islice(filter(None, each), _DEPTH_LOOKS)) or 1))
        return depth.clip_depth(planes, sphere_planes)

    def _is_overbinned(self, calibration: Calibration, place: Place, found: _Found) -> bool:
        """Packed nuclei that the networks cannot follow along z look flat at any binning."""
        if found.planes > _FLAT_PLANES or (grid := calibration.grid).binning == 1:
            return False
        finer = replace(calibration, grid=replace(grid, binning=grid.binning // 2))
        return self.first_pass(finer, place)[0].planes > found.planes + _DEEPER_PLANES

    def _fills_mask(self, peak: Peak) -> bool:
        """Whether it is one body that fills all that was not set to zero."""
        imaged = self.read(self.boxes[peak.window.plane]) != 0
        share = np.pi / 4 * peak.diameter_px**2 / max(int(imaged.sum()), 1)
        return bool(share > _FILLED and imaged.mean() < _MOST_IMAGED)

    def nuclei_among(self, sizing: Sizing, peaks: list[Peak]) -> list[Peak]:
        pixel_um = self.voxel_um[2] if self.voxel_um else 0
        found = select_populations(
            peaks, pixel_um, partial(self.contents, sizing), self._fills_mask
        )
        finer = [p for p in peaks if _FINEST_DOTS * p.diameter_px < found[0].diameter_px]
        # A body that runs unchanged through the whole stack is tissue, and its dots are nuclei.
        if finer and self.shape[0] >= _ENDLESS_PLANES:
            planes = self.depth(sizing, found[0].diameter_px, self.places_of(found[0]))
            if planes >= min(self.shape[0], 2 * _PROFILE_PLANES):
                return finer
        return found

    def survey(
        self, sizing: Sizing, diameter: float | None, planes: float | None
    ) -> CalibrationResult:
        """`diameter` and `planes` are what was given. They stand, though the zoom may move."""
        crops = [self.read_filled(box)[0] for box in self.boxes]
        peaks = find_diameter_peaks(self.model, crops)
        _refuse_bright_ground(self.model, crops, peaks)
        if sizing.checked:
            peaks = self.nuclei_among(sizing, peaks)
        main, peers = next(iter(peaks), None), [peak.diameter_px for peak in peaks[1:]]
        widest = max(peers, default=0) if sizing.checked and not diameter else 0
        places = self.places_of(main)
        size, deep = diameter or (main and main.diameter_px), planes
        is_checked = sizing.checked and isinstance(self.model.config.backbone, UNetConfig)
        if is_checked and not diameter and not (main and main.support > _LEAST_SUPPORT):
            grids = dict.fromkeys([*_GUESSES, select_working_grid(sizing, size, None)])
            if guessed := self.surest(grids, places[0]):
                size, grid = guessed
                if self.shape[0] == 1:
                    return CalibrationResult(self.calibration(size, None, grid), {})
        if self.shape[0] == 1 or not size:
            deep = None
        elif not planes:
            deep = self.depth(sizing, size, places)
        calibration = self.calibration(size, deep, select_working_grid(sizing, size, deep, widest))
        if not (size and is_checked):
            return CalibrationResult(calibration, {})
        for turn in range(_CORRECTIONS + 1):
            found, started = self.first_pass(calibration, places[0])
            grid = calibration.grid
            if found.nuclei < _LEAST_FOUND:
                break
            seen = found.diameter_px / grid.zoom
            stands = main and main.support > _SURE_SUPPORT and found.doubt > _MOST_DOUBT
            size = size if diameter or stands else seen
            if deep and not planes and self._is_overbinned(calibration, places[0], found):
                deep = depth.clip_depth(deep / 2, depth.get_sphere_depth(size, self.voxel_um))
            scaled, tolerated = size, _TOLERATED_OCTAVES * min(main.support if main else 0, 1)
            if diameter and diameter != sizing.diameter_px:
                scaled = float(np.clip(seen, diameter / _ROUGH, diameter * _ROUGH))
                tolerated = math.log2(_NEEDLESS_ZOOM)
            better = select_working_grid(sizing, scaled, deep, widest)
            moved = np.abs(np.log2([better.zoom / grid.zoom, better.binning / grid.binning])).max()
            other = None if size == seen else seen
            calibration = replace(calibration, diameter_px=size, planes=deep, other_px=other)
            if moved <= tolerated or turn == _CORRECTIONS:
                break
            calibration = self.calibration(size, deep, better)
        return CalibrationResult(calibration, started)


def transpose_reader(read: Reader, axes: tuple[int, ...]) -> Reader:
    """A reader of the same image with its axes in this order."""
    if axes == (0, 1, 2):
        return read
    return lambda box: np.ascontiguousarray(
        read(tuple(box[k] for k in np.argsort(axes))).transpose(axes)
    )


def calibrate_image(
    model: Model,
    read: Reader,
    shape: tuple[int, ...],
    *,
    fast: bool = False,
    diameter: float | None = None,
    planes: float | None = None,
    voxel_um: VoxelSize | None = None,
    shared_diameter: float | None = None,
) -> CalibrationResult:
    """Calibrate a (z, y, x) image, reading only a little of a large one.

    `shared_diameter` is the typical one, in pixels, among the images of the same acquisition. It
    replaces an estimate that is far from it.
    """
    sizing, axis = model.config.sizing, depth.find_depth_axis(shape, voxel_um)
    if sizing is None and (diameter or planes):
        raise RancaError("this model works at one scale, so it takes no diameter and no planes")
    axes = get_axis_order(axis)
    read, shape = transpose_reader(read, axes), tuple(shape[k] for k in axes)
    voxel_um = voxel_um and (voxel_um[axes[0]], voxel_um[axes[1]], voxel_um[axes[2]])
    for looked_at in _LOOKS:
        boxes = select_textured_boxes(read, shape, looked_at, _KEPT_CROPS)
        has_zero_lines = any(find_zero_lines(read(box)[0]).any() for box in boxes)
        sequence = NetworkSequence.from_config(model.config, fast)
        surveyor = _Surveyor(model, sequence, read, shape, voxel_um, boxes, has_zero_lines)
        if sizing is None:
            found = CalibrationResult(surveyor.calibration(None, None, Grid()), {})
        else:
            found = surveyor.survey(sizing, diameter or sizing.diameter_px, planes or sizing.planes)
            if shared_diameter:
                ratio = (found.calibration.diameter_px or math.inf) / shared_diameter
                if max(ratio, 1 / ratio) > _SHARED_DIAMETER_TOLERANCE:
                    fixed = sizing.model_copy(update={"diameter_px": shared_diameter})
                    found = surveyor.survey(fixed, shared_diameter, planes or sizing.planes)
        sized = found.calibration.diameter_px or sizing is None
        if (sized and found.calibration.levels.contrast) or math.prod(shape) <= _SMALL_VOXELS:
            break
    return found._replace(
        calibration=replace(found.calibration, depth_axis=axis, is_unsized=not sized)
    )


def calibrate_array(model: Model, volume: np.ndarray, diameter: float | None = None) -> Calibration:
    """For a (z, y, x) array."""
    return calibrate_image(model, volume.__getitem__, volume.shape, diameter=diameter).calibration
