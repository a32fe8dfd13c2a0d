"""Which of the sizer's populations are nuclei, and which are their parts or their colonies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ranca_jax.calibration.diameter import Peak

_NUCLEUS_UM = (2.0, 60.0)
_SURE_NUCLEUS_UM = (3.0, 40.0)  # between two readings of the same objects, this decides
_PEER_AREA = 0.2  # of the main population's, for another to count as nuclei too
_NESTED_SHARE = 0.2  # of the smaller population's marks
_WIDEST_PX = 280  # past this, a round thing is tissue
_WIDEST_PART_PX = 200  # and so it is past this, if the sizer saw only a part of one
_PEER_SUPPORT = 0.5  # about one clear nucleus
_LONE_SUPPORT, _OUTNUMBERED = 2, 4  # as an embryo is by its nuclei
_COLONY_COVER = 0.35  # chromocentres cover less of their nucleus
# Threads of chromatin, at the scale where they look like nuclei, fill theirs, and none is clear.
_THREADS_COVER, _THREADS_DOUBT = 0.38, 0.033
_TEXTURE_DOUBT = 0.16  # twice that of packed nuclei
_SPECIMEN_NUCLEI = 7.5  # that would lie side by side across the smallest masked specimen


class InteriorStatistics(NamedTuple):
    """What the first network finds inside the larger objects, at the size of the smaller."""

    cover: float
    doubt: float
    least_doubt: float  # that a tenth of it stays under


Look = Callable[[Peak, Peak], InteriorStatistics]


def _plausible(peaks: Sequence[Peak], pixel_um: float) -> list[Peak]:
    """Those of a nucleus's size in micrometres, if any are: pixel sizes are often wrong."""
    fitting = [p for p in peaks if _NUCLEUS_UM[0] <= p.diameter_px * pixel_um <= _NUCLEUS_UM[1]]
    is_enough = fitting and fitting[0].area_px > _PEER_AREA * peaks[0].area_px
    return fitting if is_enough else list(peaks)


def _nuclei_of_nested(
    small: Peak, large: Peak, pixel_um: float, look: Look, is_masked: bool
) -> Peak:
    fits = [
        _SURE_NUCLEUS_UM[0] <= peak.diameter_px * pixel_um <= _SURE_NUCLEUS_UM[1]
        for peak in (small, large)
    ]
    if sum(fits) == 1:
        return small if fits[0] else large
    if small.area_px > large.area_px:
        return small
    if small.support < large.support:  # a colony has more members than one
        return large
    is_lone = large.support < min(_LONE_SUPPORT, small.support / _OUTNUMBERED)
    if is_lone and large.support < _PEER_SUPPORT and large.diameter_px > _WIDEST_PART_PX:
        return small
    cover, doubt, least_doubt = look(small, large)
    if cover > _THREADS_COVER and least_doubt > _THREADS_DOUBT:
        return large
    is_specimen = is_masked and large.diameter_px > _SPECIMEN_NUCLEI * small.diameter_px
    if doubt > _TEXTURE_DOUBT and not (is_specimen and small.support > _LONE_SUPPORT):
        return large
    return small if is_lone or is_specimen or cover > _COLONY_COVER else large


def select_populations(
    peaks: Sequence[Peak], pixel_um: float, look: Look, fills_mask: Callable[[Peak], bool]
) -> list[Peak]:
    """The main one, and those that stand beside it. `pixel_um` is 0 where it is not known."""
    kept: list[Peak] = []
    for peak in [peak for peak in peaks if peak.diameter_px < _WIDEST_PX] or peaks:
        for index, other in enumerate(kept):
            small, large = sorted((peak, other), key=lambda each: each.diameter_px)
            # All lies in a body that fills the mask, even in planes where it was not marked.
            if (is_masked := fills_mask(large)) or large.contains(
                small.detections
            ).mean() > _NESTED_SHARE:
                kept[index] = _nuclei_of_nested(small, large, pixel_um, look, is_masked)
                break
        else:
            kept.append(peak)
    kept = _plausible(kept, pixel_um)
    return kept[:1] + [
        peak
        for peak in kept[1:]
        if peak.area_px > _PEER_AREA * kept[0].area_px and peak.support > _PEER_SUPPORT
    ]
