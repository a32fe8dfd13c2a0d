"""Loading of a run's labelled images, and their split into the two halves of cross-training."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.io.label_files import find_pairs, read_pairs
from ranca_jax.measurement.metrics import CentreAnnotations, renumber_labels
from ranca_jax.model import STREAMS
from ranca_jax.simulate import artefacts
from ranca_jax.simulate.randomness import log_uniform
from ranca_jax.training.config import DataSource
from ranca_jax.training.samples import Sample
from ranca_jax.training.scenes import simulate_scene


def _simulate_samples(source: DataSource, seed: Sequence[int]) -> list[Sample]:
    """Return `source.count` simulated images; none for an unbounded source."""
    is_2d = source.simulated == "planes"
    shape = (1, 192) if is_2d else (32, 128)
    samples = []
    for index in range(source.count or 0):
        rng = np.random.default_rng([*seed, index])
        depth_planes = None if is_2d else rng.uniform(3, 7)
        scene = simulate_scene(rng, log_uniform(rng, 12, 22), depth_planes, shape)
        artefacts.add_noise(rng, scene)
        name = f"simulated-{source.simulated}-{index}"
        samples.append(Sample(name, scene.image, renumber_labels(scene.labels)))
    return samples


def read_samples(
    pairs: dict[str, tuple[Path, Path]],
    max_count: int | None = None,
    channel: int | str | None = None,
    axes: str | None = None,
) -> list[Sample]:
    """Read images with their instance labels.

    Args:
        pairs: The (image path, label path) of each name, as `find_pairs` returns them.
        max_count: The number of pairs to read, from the first; by default all.
        channel: The nuclear channel, as for `segment`.
        axes: The axis order of the image files, as for `segment`.

    Returns:
        One sample for each pair, with consecutive label ids.
    """
    samples = []
    for name, image, labels in read_pairs(dict(islice(pairs.items(), max_count)), channel, axes):
        if isinstance(labels, CentreAnnotations):
            raise RancaError(
                f"{pairs[name][1]} has only centres, and training needs outlines: "
                "supply a label image, or use `finetune`, which accepts centres"
            )
        samples.append(Sample(name, fill_non_finite(image), renumber_labels(labels)))
    return samples


def load_directory_samples(source: DataSource, seed: int) -> list[Sample]:
    """Read the images of `source.folder`: `source.names`, or else all in an order set by `seed`."""
    pairs = find_pairs(source.path)
    if missing_names := [name for name in source.names or () if name not in pairs]:
        raise RancaError(
            f"{source.path} has no image named {', '.join(missing_names)}: "
            "correct `names` in the config"
        )
    names = source.names or np.random.default_rng(seed).permutation(list(pairs)).tolist()
    return read_samples({name: pairs[name] for name in names}, source.count)


def load_samples(sources: Sequence[DataSource], seed: int, rng_stream: int = 0) -> list[Sample]:
    """Return the images of all `sources`. Each `rng_stream` simulates different images."""
    return [
        replace(sample, source_index=source_index)
        for source_index, source in enumerate(sources)
        for sample in (
            _simulate_samples(source, (seed, rng_stream, source_index))
            if source.simulated
            else load_directory_samples(source, seed)
        )
    ]


def hash_samples(samples: Sequence[Sample]) -> str:
    """Return a digest of the images and their ground truth, as 16 hexadecimal digits."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(np.ascontiguousarray(sample.image).data)
        truth = sample.labels if sample.centres is None else sample.centres.ravel()
        digest.update(np.ascontiguousarray(truth).data)
    return digest.hexdigest()[:16]


def assign_halves(
    samples: Sequence[Sample], seed: int, has_unbounded_source: bool = False
) -> list[Sample]:
    """Assign the images of each source alternately to halves a and b.

    Args:
        samples: The images to assign.
        seed: The seed of their order within a source.
        has_unbounded_source: Whether the run also simulates new images, so a half may be empty.

    Returns:
        The samples, reordered, with `half` set.
    """
    if len(samples) < len(STREAMS) and not has_unbounded_source:
        raise RancaError(
            f"cross-training needs at least 2 labelled images, and the config's data has "
            f"{len(samples)}: add images or a simulated source"
        )
    shuffled = [samples[index] for index in np.random.default_rng(seed).permutation(len(samples))]
    ordered = sorted(shuffled, key=lambda sample: (not sample.label_count, sample.source_index))
    return [replace(sample, half=STREAMS[index % 2]) for index, sample in enumerate(ordered)]
