"""Pooling of the images of each experimental unit, such as a well or an animal."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ranca_jax.analysis.measures import (
    PER_IMAGE_SUFFIX,
    get_measure_kind,
    get_relative_density_name,
)

# Groups are compared within each stratum. A column is "" where it does not apply.
STRATUM_COLUMNS = ["time", "region", "side"]
UNIT_COLUMNS = ["group", "unit"]
# A test with fewer nuclei per unit, on average, has too little power to justify its cost in the
# false discovery correction.
MIN_TESTED_NUCLEUS_COUNT = 10
MIN_REGION_COUNT = 20  # to estimate a unit's overall density, or a prior variance, from regions


def _compute_relative_densities(densities: pd.DataFrame) -> pd.DataFrame:
    """Divide densities by each unit's median factor: clearing and staining scale all regions."""
    is_reliable = (densities["nuclei"] >= MIN_TESTED_NUCLEUS_COUNT) & (densities["side"] == "")
    by_unit = densities[is_reliable].pivot(
        index=["time", "region"], columns=UNIT_COLUMNS, values="value"
    )
    log_densities = np.log(by_unit.dropna())
    if len(log_densities) < MIN_REGION_COUNT:
        return densities[:0]
    log_ratios = log_densities.sub(log_densities.mean(axis=1), axis=0)
    unit_factors = np.exp(log_ratios.median()).rename("factor")
    factors = densities.join(unit_factors, on=UNIT_COLUMNS)["factor"]
    return densities.assign(
        measure=densities["measure"].map(get_relative_density_name),
        value=densities["value"] / factors,
        noise=densities["noise"] / factors,
    )


def _iter_pooled_measures(sums: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield a table of each measure, given the summed terms of each stratum and unit."""
    is_region = sums["region"] != ""
    has_equal_image_counts = sums.loc[~is_region, "images"].nunique() == 1
    base = sums[[*STRATUM_COLUMNS, *UNIT_COLUMNS, "images"]].assign(nuclei=sums["count"])
    measures = [name.removeprefix("numerator ") for name in sums if name.startswith("numerator ")]
    for measure in measures:
        kind = get_measure_kind(measure)
        numerator = sums[f"numerator {measure}"]
        denominator = sums[f"denominator {measure}"].where(sums[f"denominator {measure}"] > 0)
        table = base.assign(measure=measure, value=numerator / denominator)
        if kind == "count":
            divisor = 1 if has_equal_image_counts else denominator
            yield table.assign(
                measure=measure + ("" if has_equal_image_counts else PER_IMAGE_SUFFIX),
                nuclei=numerator,
                value=numerator / divisor,
                noise=np.sqrt(np.maximum(numerator, 1)) / divisor,
                # The count of a region that the image encloses is a total, whatever its size.
                size=(sums["size"] / divisor).where(sums["enclosed"] < sums["images"], 0),
            )
        elif kind == "density":
            count = sums.get(f"numerator {measure.rpartition('density')[0]}positive", sums["count"])
            table = table.assign(nuclei=count, noise=np.sqrt(np.maximum(count, 1)) / denominator)
            yield table
            if table.loc[is_region, "value"].count() > is_region.sum() / 2:
                yield _compute_relative_densities(table[is_region])
        elif kind == "percent":
            fraction = (numerator / 100 + 0.5) / (denominator + 1)
            yield table.assign(noise=100 * np.sqrt(fraction * (1 - fraction) / denominator))
        else:
            variance = sums.get(f"squares {measure}", np.nan) / denominator - table["value"] ** 2
            yield table.assign(noise=np.sqrt(variance.clip(0) / denominator).fillna(0))


def pool_by_unit(image_terms: pd.DataFrame) -> pd.DataFrame:
    """Pool the images of each experimental unit.

    Args:
        image_terms: rows of `extract_additive_terms`, with `STRATUM_COLUMNS` and `UNIT_COLUMNS`.
            The optional column `enclosed` is 1 for a region that lies wholly inside its image.

    Returns:
        One row per stratum, unit and `measure`, with its `value`. `noise` is the standard
        deviation of that value from the sampling of nuclei alone. `size` is the area or volume
        that a count depends on: 0 if there is none, and NaN if it is unknown.
    """
    keys = [*STRATUM_COLUMNS, *UNIT_COLUMNS]
    sums = image_terms.groupby(keys, sort=False).sum(min_count=1).reset_index()
    sums.insert(0, "numerator count", sums["count"])
    sums["denominator count"] = sums["images"]
    sums["enclosed"] = sums.get("enclosed", 0)
    tables = [table.assign(size=table.get("size", 0.0)) for table in _iter_pooled_measures(sums)]
    units = pd.concat(tables, ignore_index=True).dropna(subset="value")
    return units.astype({"nuclei": int})
