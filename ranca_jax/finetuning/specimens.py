"""Grouping of samples by specimen, so that a model is scored on specimens that it has not seen."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ranca_jax.errors import RancaError
from ranca_jax.io.sample_sheet import SampleSheet
from ranca_jax.training.samples import Sample

logger = logging.getLogger(__name__)

Specimen = list[Sample]


class SampleOrigin(NamedTuple):
    """The specimen and the image that a sample shows. Equal strings mean the same one."""

    specimen: str
    image: str

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any], sheet: SampleSheet | None) -> SampleOrigin:
        """Identify a specimen by its animal, or else its well, or else its image file.

        Args:
            summary: The image's summary row, with at least `name` and `image`.
            sheet: A sample sheet, whose cells override those of `summary`.
        """
        cells = dict(summary)
        if sheet:
            row = sheet.find_row(summary)
            if not (row and (row.cells.get("animal") or row.cells.get("well"))):
                raise RancaError(
                    f"the sample sheet {sheet.path} gives no animal or well for "
                    f"{summary['image']}: add a row with the columns image and animal"
                )
            cells |= {name: cell for name, cell in row.cells.items() if cell and name != "image"}
        container = cells.get("plate") or cells.get("folder") or ""
        specimen = cells.get("animal") or f"{container}/{cells.get('well') or cells['image']}"
        return cls(specimen, summary["name"])


Dataset = dict[Sample, SampleOrigin]


def group_by_specimen(dataset: Dataset) -> list[Specimen]:
    """Return the samples of each specimen. Within a lone specimen, group by image, or by crop."""
    specimens: dict[str, Specimen] = defaultdict(list)
    images: dict[str, Specimen] = defaultdict(list)
    for sample, origin in dataset.items():
        specimens[origin.specimen].append(sample)
        images[origin.image].append(sample)
    if len(specimens) > 1:
        return list(specimens.values())
    logger.warning(
        "all labels come from one specimen, so the scores may not hold for others: "
        "label a second specimen to test that"
    )
    return list(images.values()) if len(images) > 1 else [[sample] for sample in dataset]


def flatten_specimens(specimens: Sequence[Specimen]) -> list[Sample]:
    """Return the samples of all `specimens`, in order."""
    return [sample for specimen in specimens for sample in specimen]


def _count_voxels(samples: Sequence[Sample]) -> int:
    return sum(sample.image.size for sample in samples)


def _select_stratified(specimens: Sequence[Specimen], count: float) -> list[Specimen]:
    """Return about `count` of `specimens`, but at least 1, at evenly spaced ranks of nuclei."""
    ranked = sorted(specimens, key=lambda specimen: sum(sample.true_count for sample in specimen))
    count = min(max(round(count), 1), len(ranked))
    if (count, len(ranked)) == (1, 2):  # the larger of two is left to train on
        return ranked[:1]
    return [ranked[int((index + 0.5) * len(ranked) / count)] for index in range(count)]


def subsample_images(samples: Sequence[Sample], max_voxel_count: float) -> list[Sample]:
    """Return samples with about `max_voxel_count` voxels at most, stratified by nucleus count."""
    count = len(samples) * max_voxel_count / _count_voxels(samples)
    return flatten_specimens(_select_stratified([[sample] for sample in samples], count))


def subsample_specimens(specimens: Sequence[Specimen], max_voxel_count: float) -> list[Specimen]:
    """Return about `max_voxel_count` voxels at most, from as many specimens as possible."""
    samples = flatten_specimens(specimens)
    if _count_voxels(samples) <= max_voxel_count:
        return list(specimens)
    sample_count = len(samples) * max_voxel_count / _count_voxels(samples)
    selected = _select_stratified(specimens, max(sample_count, 2))
    return [subsample_images(specimen, max_voxel_count / len(selected)) for specimen in selected]


def split_specimens(
    specimens: Sequence[Specimen], held_out_fraction: float, max_voxel_count: float
) -> tuple[list[Sample], list[Specimen]]:
    """Hold out whole specimens.

    Args:
        specimens: At least 2 specimens.
        held_out_fraction: The fraction of the specimens to hold out, below 0.5.
        max_voxel_count: The approximate maximum number of held-out voxels to return.

    Returns:
        The training samples, and the held-out specimens.
    """
    samples = flatten_specimens(specimens)
    fraction = min(held_out_fraction, max_voxel_count / _count_voxels(samples))
    held_out = _select_stratified(specimens, fraction * len(specimens))
    training = flatten_specimens([specimen for specimen in specimens if specimen not in held_out])
    return training, subsample_specimens(held_out, max_voxel_count)
