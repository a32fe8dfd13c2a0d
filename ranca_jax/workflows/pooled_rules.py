"""The thresholds and backgrounds that the images of one run share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ranca_jax.blockwise.result import SAMPLE_ROW_COUNT, SegmentationResult
from ranca_jax.measurement.marker_thresholds import MarkerRule, estimate_marker_rule
from ranca_jax.measurement.nuclei import concatenate_tables
from ranca_jax.measurement.ratios import OutsideLevel
from ranca_jax.measurement.spot_thresholds import SpotRule, estimate_spot_rule
from ranca_jax.options import Options


class PooledRules(NamedTuple):
    """The values of the `SegmentationResult` fields with these names."""

    marker_rules: Sequence[MarkerRule]
    spot_rules: Sequence[SpotRule]
    run_outside_levels: dict[str, float]

    def apply(self, result: SegmentationResult) -> SegmentationResult:
        return replace(result, **self._asdict())


def needs_pooled_rules(result: SegmentationResult) -> bool:
    """Return whether the outputs of `result` depend on the other images of its run."""
    channels = result.options.measured_channels
    levels = [outside.level for outside in result.own_outside_levels.values()]
    has_no_outside = result.nuclei.count > 0 and None in levels
    return has_no_outside or any(channel.threshold is None for channel in channels)


def get_given_rules(options: Options) -> PooledRules:
    """Return the rules of `options`, in which every threshold must be given."""
    return PooledRules(
        [estimate_marker_rule({}, marker) for marker in options.markers],
        [estimate_spot_rule({}, spots) for spots in options.spots],
        {},
    )


def estimate_pooled_rules(
    results: Sequence[SegmentationResult],
    control_roles: Sequence[int],
    outside_levels: Iterable[tuple[str, OutsideLevel]],
) -> PooledRules:
    """Estimate one threshold for each marker and each channel of foci, and each background.

    Args:
        results: the images that need pooled rules. They share their options.
        control_roles: for each, -1 for a negative control, 1 for a positive control, or 0.
        outside_levels: the items of the `own_outside_levels` of every image of the run.
    """
    options = results[0].options
    fraction = SAMPLE_ROW_COUNT / max(sum(result.nuclei.count for result in results), 1)
    samples = [result.sample_rows(fraction) for result in results]
    shared_names = set.intersection(*map(set, samples))
    names = [name for name in shared_names if name.startswith(("marker_", "nuclear_", "_spots_"))]
    pooled = concatenate_tables([{name: sample[name] for name in names} for sample in samples])
    row_roles = np.repeat(control_roles, [len(sample["id"]) for sample in samples])
    known_levels = defaultdict(list)
    for channel, outside in outside_levels:
        if outside.level is not None:
            known_levels[channel].append(outside.level)
    return PooledRules(
        [estimate_marker_rule(pooled, marker, row_roles) for marker in options.markers],
        [estimate_spot_rule(pooled, spots) for spots in options.spots],
        {channel: float(np.median(levels)) for channel, levels in known_levels.items()},
    )
