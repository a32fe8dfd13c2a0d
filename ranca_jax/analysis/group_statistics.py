"""Group means, and tests of each group against a reference group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ranca_jax.analysis.measures import get_measure_kind
from ranca_jax.analysis.pooling import MIN_REGION_COUNT, MIN_TESTED_NUCLEUS_COUNT, STRATUM_COLUMNS

CONFIDENCE_LEVEL = 0.95
FALSE_DISCOVERY_RATE = 0.05
UNEQUAL_AREAS = "unequal areas"
INFERENCE_COLUMNS = ["low", "high", "change_low", "change_high", "hedges_g", "p", "q"]
_MAX_AREA_RATIO = 1.01  # of the largest to the smallest area whose counts are tested
_TEST_COLUMNS = [*STRATUM_COLUMNS, "measure"]
_GROUP_SUFFIXES = ("", "_reference")  # of the columns of the compared and the reference group
_MAX_PRIOR_DEGREES_OF_FREEDOM = 40  # nested regions are not independent


def _compute_critical_t(degrees_of_freedom: Any) -> Any:
    return stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees_of_freedom)


def _summarize_groups(units: pd.DataFrame) -> pd.DataFrame:
    return (
        units.groupby([*_TEST_COLUMNS, "group"], sort=False)
        .agg(
            n=("value", "size"),
            mean=("value", "mean"),
            sd=("value", "std"),
            noise=("noise", "mean"),
            nuclei=("nuclei", "mean"),
        )
        .reset_index()
    )


def compute_group_means(units: pd.DataFrame) -> pd.DataFrame:
    """Return each group's mean and Student's t interval, limited to the measure's possible range.

    Args:
        units: the rows of `pool_by_unit`.
    """
    means = _summarize_groups(units)
    half_width = means["sd"] / np.sqrt(means["n"]) * _compute_critical_t(means["n"] - 1)
    kinds = means["measure"].map(get_measure_kind)
    return means.assign(
        low=np.maximum(means["mean"] - half_width, np.where(kinds == "mean", -np.inf, 0)),
        high=np.minimum(means["mean"] + half_width, np.where(kinds == "percent", 100, np.inf)),
    )


def _run_t_test(
    difference: pd.Series, standard_error: pd.Series, degrees_of_freedom: Any
) -> pd.DataFrame:
    half_width = standard_error * _compute_critical_t(degrees_of_freedom)
    return pd.DataFrame(
        {
            "difference": difference,
            "low": difference - half_width,
            "high": difference + half_width,
            "p": 2 * stats.t.sf((difference / standard_error).abs(), degrees_of_freedom),
        }
    )


def _compute_mean_variance(means: pd.DataFrame, suffix: str = "") -> pd.Series:
    """Return the variance of each mean, with the sampling noise as a lower bound on the std."""
    return np.maximum(means[f"sd{suffix}"], means[f"noise{suffix}"]) ** 2 / means[f"n{suffix}"]


def _test_difference(
    contrasts: pd.DataFrame, difference_variance: pd.Series, degrees_of_freedom: pd.Series
) -> pd.DataFrame:
    """Run a t test, and add Fieller's interval for the percent change, which agrees with it.

    `change_high` is NaN if the interval has no upper limit, because the reference mean may be 0.
    """
    mean = contrasts["mean"]
    reference_mean = contrasts["mean_reference"]
    variance, reference_variance = (
        _compute_mean_variance(contrasts, suffix) for suffix in _GROUP_SUFFIXES
    )
    covariance = (variance + reference_variance - difference_variance) / 2
    t_squared = _compute_critical_t(degrees_of_freedom) ** 2
    # The limits of the ratio r of the means solve: quadratic * r**2 - 2 * linear * r + constant.
    quadratic = reference_mean**2 - t_squared * reference_variance
    linear = mean * reference_mean - t_squared * covariance
    discriminant = linear**2 - quadratic * (mean**2 - t_squared * variance)
    root = np.sqrt(discriminant.where((discriminant >= 0) & (reference_mean > 0)))
    low_ratio = (linear - root) / quadratic
    is_signed = contrasts["measure"].map(get_measure_kind) == "mean"
    tests = _run_t_test(mean - reference_mean, np.sqrt(difference_variance), degrees_of_freedom)
    return tests.assign(
        change_low=100 * (low_ratio.where(is_signed, low_ratio.clip(0)) - 1),
        change_high=100 * ((linear + root) / quadratic.where(quadratic > 0) - 1),
    )


def _run_welch_test(contrasts: pd.DataFrame) -> pd.DataFrame:
    variances = [_compute_mean_variance(contrasts, suffix) for suffix in _GROUP_SUFFIXES]
    total_variance = variances[0] + variances[1]
    degrees_of_freedom = total_variance**2 / sum(
        variance**2 / (contrasts[f"n{suffix}"] - 1)
        for variance, suffix in zip(variances, _GROUP_SUFFIXES, strict=True)
    )
    return _test_difference(contrasts, total_variance, degrees_of_freedom)


def _pool_variances(contrasts: pd.DataFrame, stds: Sequence[pd.Series]) -> pd.Series:
    """Return the pooled variance, given the `stds` of the compared and the reference group."""
    sum_of_squares = sum(
        (contrasts[f"n{suffix}"] - 1) * std**2
        for std, suffix in zip(stds, _GROUP_SUFFIXES, strict=True)
    )
    return sum_of_squares / (contrasts["n"] + contrasts["n_reference"] - 2)


def _pool_relative_variances(contrasts: pd.DataFrame, std_column: str) -> pd.Series:
    """Return the pooled squared coefficient of variation."""
    relative_stds = [
        contrasts[std_column + suffix] / contrasts[f"mean{suffix}"] for suffix in _GROUP_SUFFIXES
    ]
    return _pool_variances(contrasts, relative_stds)


def _run_moderated_test(contrasts: pd.DataFrame) -> pd.DataFrame:
    """Run Smyth's moderated t test on log ratios, with a prior variance fitted to all regions.

    Five animals estimate one region's variance too poorly for a real effect to be detected among
    hundreds of regions. The test is valid only for relative densities: in other measures, all
    regions share the error of the animal.
    """
    sample_variance = _pool_relative_variances(contrasts, "sd")
    counting_variance = _pool_relative_variances(contrasts, "noise")
    excess = (sample_variance - counting_variance)[counting_variance <= counting_variance.median()]
    prior_variance = counting_variance + max(excess.clip(upper=excess.quantile(0.95)).mean(), 0)
    # `dof` is degrees of freedom.
    sample_dof = contrasts["n"] + contrasts["n_reference"] - 2
    ratios = (sample_variance / prior_variance).clip(1e-3)
    _, prior_dof, _, scale = stats.f.fit(ratios, 1, 10, fdfn=sample_dof.median(), floc=0, scale=1)
    prior_dof = min(prior_dof, _MAX_PRIOR_DEGREES_OF_FREEDOM)
    total_dof = sample_dof + prior_dof
    variance = (sample_dof * sample_variance + prior_dof * scale * prior_variance) / total_dof
    standard_error = np.sqrt(
        np.maximum(variance, counting_variance)
        * (1 / contrasts["n"] + 1 / contrasts["n_reference"])
    )
    log_ratio = np.log(contrasts["mean"] / contrasts["mean_reference"])
    tests = _run_t_test(log_ratio, standard_error, total_dof)
    relative_changes = np.expm1(tests[["difference", "low", "high"]])
    return tests.assign(
        **relative_changes.mul(contrasts["mean_reference"], axis=0),
        change_low=100 * relative_changes["low"],
        change_high=100 * relative_changes["high"],
    )


def _join_pairs(units: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Join each row of `units` with the row of the same unit in the `reference` group."""
    is_reference = units["group"] == reference
    return units[~is_reference].merge(
        units[is_reference], on=[*_TEST_COLUMNS, "unit"], suffixes=_GROUP_SUFFIXES
    )


def select_paired_units(units: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Return the rows that a paired test uses.

    Args:
        units: the rows of `pool_by_unit`.
        reference: the name of the reference group.
    """
    keys = [*_TEST_COLUMNS, "unit"]
    return units.merge(_join_pairs(units, reference)[keys].drop_duplicates(), on=keys)


def _build_paired_contrasts(
    units: pd.DataFrame, reference: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both groups' means over their shared units, and the paired t tests."""
    pairs = _join_pairs(units, reference)
    reference_pairs = pairs.assign(
        **{name: pairs[f"{name}_reference"] for name in ("value", "noise", "nuclei")}
    )
    contrasts = _summarize_groups(pairs).merge(
        _summarize_groups(reference_pairs), on=[*_TEST_COLUMNS, "group"], suffixes=_GROUP_SUFFIXES
    )
    differences = _summarize_groups(
        pairs.assign(
            value=pairs["value"] - pairs["value_reference"],
            noise=np.hypot(pairs["noise"], pairs["noise_reference"]),
        )
    )
    variance = _compute_mean_variance(differences)
    return contrasts, _test_difference(contrasts, variance, differences["n"] - 1)


def _build_unpaired_contrasts(
    units: pd.DataFrame, reference: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both groups' means, and Welch's or the moderated t tests."""
    means = _summarize_groups(units)
    is_reference = means["group"] == reference
    contrasts = means[~is_reference].merge(
        means[is_reference], on=_TEST_COLUMNS, suffixes=_GROUP_SUFFIXES
    )
    tests = _run_welch_test(contrasts)
    is_eligible = _has_enough_nuclei(contrasts) & tests["p"].notna()
    is_eligible &= (contrasts["mean"] > 0) & (contrasts["mean_reference"] > 0)
    for measure, rows in contrasts[is_eligible].groupby("measure"):
        if get_measure_kind(str(measure)) == "relative_density" and len(rows) >= MIN_REGION_COUNT:
            tests.loc[rows.index] = _run_moderated_test(rows)
    return contrasts, tests


def _has_enough_nuclei(contrasts: pd.DataFrame) -> pd.Series:
    return contrasts[["nuclei", "nuclei_reference"]].max(axis=1) >= MIN_TESTED_NUCLEUS_COUNT


def _has_equal_areas(contrasts: pd.DataFrame, units: pd.DataFrame, reference: str) -> pd.Series:
    """Return whether all units of each contrast's two groups have the same `size`."""
    keys = [*_TEST_COLUMNS, "group"]
    limits = units.groupby(keys)["size"].agg(["min", "max"])
    compared, references = (
        groups.join(limits, on=keys)
        for groups in (contrasts[keys], contrasts[keys].assign(group=reference))
    )
    min_size = np.minimum(compared["min"], references["min"])
    return np.maximum(compared["max"], references["max"]) <= _MAX_AREA_RATIO * min_size


def compute_contrasts(units: pd.DataFrame, reference: str, paired: bool = False) -> pd.DataFrame:
    """Test each group against the reference group.

    Args:
        units: the rows of `pool_by_unit`.
        reference: the name of the reference group.
        paired: whether to compare each unit with the reference's unit of the same name. The means
            and group sizes are then those of the complete pairs.

    Returns:
        One row per stratum, measure and group. `q` is the Benjamini-Hochberg adjustment over all
        rows that have a `p`. In the other rows, `not_tested` gives the reason.
    """
    build_contrasts = _build_paired_contrasts if paired else _build_unpaired_contrasts
    contrasts, tests = build_contrasts(units, reference)
    has_equal_areas = _has_equal_areas(contrasts, units, reference)
    reasons = {
        "too few units": contrasts[["n", "n_reference"]].min(axis=1) < 2,
        "too few nuclei": ~_has_enough_nuclei(contrasts),
        UNEQUAL_AREAS: ~has_equal_areas,
        "no variation": tests["low"].isna() | (tests["low"] == tests["high"]),
    }
    not_tested = np.select(list(reasons.values()), list(reasons), "")
    p_values = tests["p"].where(not_tested == "")
    q_values = p_values.copy()
    if p_values.notna().any():
        q_values[p_values.notna()] = stats.false_discovery_control(p_values.dropna())
    pooled_std = np.sqrt(_pool_variances(contrasts, [contrasts["sd"], contrasts["sd_reference"]]))
    bias_correction = 1 - 3 / (4 * (contrasts["n"] + contrasts["n_reference"]) - 9)
    reference_mean = contrasts["mean_reference"]
    table = contrasts[[*_TEST_COLUMNS, "group", "n", "mean"]].assign(
        reference=reference,
        **contrasts[["n_reference", "mean_reference"]],
        **tests[["difference", "low", "high"]],
        change_percent=100 * tests["difference"] / reference_mean.where(reference_mean > 0),
        hedges_g=bias_correction * tests["difference"] / pooled_std.replace(0, np.nan),
        p=p_values,
        q=q_values,
        significant=q_values <= FALSE_DISCOVERY_RATE,
        **tests[["change_low", "change_high"]],
        not_tested=not_tested,
    )
    table.loc[~has_equal_areas, INFERENCE_COLUMNS] = np.nan
    return table
