"""Measure the power and the false positive rate of `compare` on the Allen atlas.

    python -m eval.studies ATLAS_DIR

ATLAS_DIR contains annotation.tif and structures.json. Two groups of five animals are simulated
many times as counts, with and without a loss of nuclei in one region. One study is also rendered
as label volumes, and run through `measure` and `compare`.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import tifffile
import typer

import ranca_jax
from eval.tables import format_table
from ranca_jax.analysis.group_statistics import compute_contrasts
from ranca_jax.analysis.pooling import pool_by_unit
from ranca_jax.io.atlas import read_atlas
from ranca_jax.io.write.tiff_images import write_tiff
from ranca_jax.measurement.regions import Atlas

ANIMALS_PER_GROUP = 5
AFFECTED_REGION_ID = 382  # field CA1
LOSS_FRACTION = 0.3
NUCLEI_PER_BRAIN = 300_000  # typical of a sparse marker
# Standard deviations of the log density: (between animals, between the regions of one animal).
LOG_STDS = ((0.1, 0.0), (0.15, 0.05), (0.15, 0.1))


def _sample_densities(
    rng: np.random.Generator,
    region_ids: np.ndarray,
    log_stds: tuple[float, float],
    loss_fraction: float,
) -> np.ndarray:
    """Return (animal, region) densities relative to the mean; the second group has the loss."""
    animal_std, region_std = log_stds
    animal_count = 2 * ANIMALS_PER_GROUP
    region_factors = rng.lognormal(0, 0.5, len(region_ids))
    densities = region_factors * rng.lognormal(0, animal_std, (animal_count, 1))
    densities *= rng.lognormal(0, region_std, densities.shape)
    densities[ANIMALS_PER_GROUP:, region_ids == AFFECTED_REGION_ID] *= 1 - loss_fraction
    return np.asarray(densities)


def _simulate_count_studies(atlas: Atlas, study_count: int) -> list[dict[str, object]]:
    """Return the false positive rate and the power for each entry of `LOG_STDS`."""
    label_ids, voxel_counts = np.unique_counts(atlas.labels[atlas.labels > 0])
    lineages = [set(atlas.iterate_lineage(int(label_id))) for label_id in label_ids]
    region_ids = sorted(set().union(*lineages))
    membership = np.array([[region in lineage for region in region_ids] for lineage in lineages])
    animals, region_indices = np.indices((2 * ANIMALS_PER_GROUP, len(region_ids))).reshape(2, -1)
    table = pd.DataFrame(
        {
            "unit": animals,
            "group": np.where(animals < ANIMALS_PER_GROUP, "WT", "KO"),
            "time": "",
            "side": "",
            "images": 1,
            "region": np.array(region_ids, str)[region_indices],
        }
    )
    sizes = (voxel_counts @ membership)[region_indices]
    rng = np.random.default_rng(0)

    def find_significant_regions(log_stds: tuple[float, float], loss_fraction: float) -> set[str]:
        densities = _sample_densities(rng, label_ids, log_stds, loss_fraction)
        mean_counts = densities * voxel_counts * NUCLEI_PER_BRAIN / voxel_counts.sum()
        counts = (rng.poisson(mean_counts) @ membership).ravel()
        terms = {
            "count": counts,
            "size": sizes,
            "numerator density_per_px": counts,
            "denominator density_per_px": sizes,
        }
        tests = compute_contrasts(pool_by_unit(table.assign(**terms)), "WT")
        return set(tests.loc[tests["significant"], "region"])

    return [
        {
            "between animals": f"{log_stds[0]:.0%}",
            "between regions": f"{log_stds[1]:.0%}",
            "no loss, any region significant": np.mean(
                [bool(find_significant_regions(log_stds, 0)) for _ in range(study_count)]
            ),
            "loss detected": np.mean(
                [
                    str(AFFECTED_REGION_ID) in find_significant_regions(log_stds, LOSS_FRACTION)
                    for _ in range(study_count)
                ]
            ),
        }
        for log_stds in LOG_STDS
    ]


def _simulate_volume_study(atlas: Atlas, names_path: Path, output_directory: Path) -> pd.DataFrame:
    """Run one study end to end, with single-voxel nuclei, and return its significant tests."""
    rng = np.random.default_rng(1)
    region_ids, region_indices = np.unique(atlas.labels, return_inverse=True)
    image_directory = output_directory / "images"
    label_directory = output_directory / "labels"
    result_directory = output_directory / "results"
    for directory in (image_directory, label_directory):
        directory.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(output_directory / "atlas.tif", atlas.labels, compression="zlib")
    brain_voxel_count = np.count_nonzero(atlas.labels)
    lines = ["image,animal,genotype,atlas"]
    densities_by_animal = _sample_densities(rng, region_ids, LOG_STDS[1], LOSS_FRACTION)
    for animal, densities in enumerate(densities_by_animal):
        probabilities = densities * (region_ids > 0) * NUCLEI_PER_BRAIN / brain_voxel_count
        voxel_probabilities = probabilities.astype(np.float32)[region_indices]
        is_nucleus = rng.random(region_indices.shape, np.float32) < voxel_probabilities
        labels = is_nucleus.cumsum(dtype=np.int32).reshape(region_indices.shape) * is_nucleus
        filename = f"mouse{animal}.tif"
        write_tiff(image_directory / filename, is_nucleus.view(np.uint8), (50, 50, 50))
        write_tiff(label_directory / filename, labels, None)
        genotype = "WT" if animal < ANIMALS_PER_GROUP else "KO"
        lines.append(f"{filename},m{animal},{genotype},atlas.tif")
    sheet_path = output_directory / "samples.csv"
    sheet_path.write_text("\n".join(lines))
    ranca_jax.measure(
        image_directory,
        result_directory,
        labels=label_directory,
        samples=sheet_path,
        region_names=names_path,
    )
    comparison_directory = output_directory / "comparison"
    tests = ranca_jax.compare(result_directory, sheet_path, "genotype", comparison_directory).tests
    return tests.loc[tests["significant"], ["region_name", "measure", "change_percent", "q"]]


def main(
    atlas_directory: Path,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/studies"),
    study_count: Annotated[int, typer.Option("--studies")] = 200,
) -> None:
    names_path = atlas_directory / "structures.json"
    full_atlas = read_atlas(atlas_directory / "annotation.tif", names_path, None)
    atlas = Atlas(np.ascontiguousarray(full_atlas.labels[::2, ::2, ::2]), full_atlas.regions)
    print(format_table(_simulate_count_studies(atlas, study_count)))
    significant_tests = _simulate_volume_study(atlas, names_path, output_directory)
    print(format_table(significant_tests.to_dict("records")))


if __name__ == "__main__":
    typer.run(main)
