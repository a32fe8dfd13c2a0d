"""The paper's protocol on BBBC038: 16 training images and 26 test images, all crowded.

They are the images of each split with the most touching nuclei relative to their side length.
The paper cropped patches from its images; here each image is cropped to its central 256 x 256 px.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ranca_jax.calibration.estimate import calibrate_array
from ranca_jax.measurement.metrics import renumber_labels, score
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.pipeline import segment_array
from ranca_jax.training.config import DataSource, TrainConfig
from ranca_jax.training.log import MetricsLog
from ranca_jax.training.phases import plan_phases
from ranca_jax.training.run import run_phase
from ranca_jax.training.samples import Sample
from ranca_jax.training.sources import assign_halves, load_directory_samples

TRAIN_IMAGE_NAMES = """0402a81e7526 07fb37aafa66 0ea221716cf1 150b0ffa318c 175dbb364bfe 4dbbb275960a
538b7673d507 5afb7932e9c7 6b72b61b8006 8efed2e62c91 9586e48a9a43 9bb6e39d5f44 df53d0b6c2c4
ed8c31b001a0 f29fd9c52e04 f6863b83d75e"""
TEST_IMAGE_NAMES = """0a849e0eb15f 0ed3555a4bd4 1962d0c5faf3 1ef68e93964c 336d3e410576 432f367a4c5b
43a71aeb641f 4be73d68f433 4f949bd8d914 52b267e20519 550450e4bff4 697a05c6fe4a 699f2992cd71
78a981bd27ba 8b59819fbc92 912a679e4b9b a4816cc1fb76 a984e7fb886a ca20076870e8 d616d323a9ee
d6eb7ce7723e df40099c6306 eea70a7948d2 f0d0ab13ff53 fac507fa4d16 fe9adb627a6f"""
_CROP_SIZE_PX = 256


def crop_centre(image: np.ndarray) -> np.ndarray:
    """Return the central 256 x 256 pixels of each plane of a (z, y, x) `image`."""
    y, x = (max(length - _CROP_SIZE_PX, 0) // 2 for length in image.shape[1:])
    return image[:, y : y + _CROP_SIZE_PX, x : x + _CROP_SIZE_PX]


@dataclass(frozen=True)
class Protocol:
    """Trains on the protocol's training images, and scores on its test images."""

    bbbc038_directory: Path
    output_directory: Path

    def _load_split(self, split: str, names: str) -> list[Sample]:
        source = DataSource(folder=str(self.bbbc038_directory / split), names=tuple(names.split()))
        return [
            Sample(
                sample.name, crop_centre(sample.image), renumber_labels(crop_centre(sample.labels))
            )
            for sample in load_directory_samples(source, 0)
        ]

    @cached_property
    def train_samples(self) -> list[Sample]:
        return self._load_split("train", TRAIN_IMAGE_NAMES)

    @cached_property
    def test_samples(self) -> list[Sample]:
        return self._load_split("test", TEST_IMAGE_NAMES)

    def train_model(self, name: str, config: TrainConfig) -> Model:
        """Train all phases of `config`, resuming from the checkpoints saved under `name`."""
        directory = self.output_directory / "models" / name
        directory.mkdir(parents=True, exist_ok=True)
        model = Model(config.model, {})
        for phase in plan_phases(config):
            samples = assign_halves(self.train_samples, config.seed)
            model = run_phase(config, phase, samples, model, MetricsLog(directory))
        return model

    def score_segmenter(self, segment_sample: Callable[[Sample], np.ndarray]) -> dict:
        """Return the pooled test scores, with the per-image scores under the key "each"."""
        pairs = [(sample.labels, segment_sample(sample)) for sample in self.test_samples]
        return score(pairs) | {"each": [score([pair]) for pair in pairs]}

    def score_model(
        self, model: Model, sequence: NetworkSequence | None = None, **config_overrides: object
    ) -> dict:
        """Score `model`. One that rescales gets the true diameter, bypassing its size network."""
        model = replace(model, config=model.config.model_copy(update=config_overrides))

        def segment_sample(sample: Sample) -> np.ndarray:
            diameter_px = sample.diameter_px if model.config.sizing else None
            calibration = calibrate_array(model, sample.image, diameter_px)
            return segment_array(model, sample.image, calibration, sequence).rasterize_labels()

        return self.score_segmenter(segment_sample)
