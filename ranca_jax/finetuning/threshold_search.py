"""Selection among model variants, and a coordinate search of the decoding thresholds."""

import time
from collections.abc import Sequence

from ranca_jax.finetuning.model_comparison import MatchCounts
from ranca_jax.model import Model
from ranca_jax.postprocessing.decode import decode_instances
from ranca_jax.training.samples import Sample

_MIN_PRESENCE_VALUES = (0, 0.4, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8)
# Fields of the decoding config with their candidate values, in search order.
_SEARCH_SPACE: list[tuple[str, tuple[float, ...]]] = [
    ("min_peak", (0, 0.8, 0.9, 0.93, 0.96)),
    ("min_presence", _MIN_PRESENCE_VALUES),
    ("faint_share", (0,)),
    ("foreground", (0.2, 0.3, 0.4, 0.5, 0.6)),
    ("min_area_px", (4, 10, 30, 60)),
    ("merge_ratio", (0.4, 0.55, 0.7, 0.82)),
    ("fragment_px", (25, 45, 70)),
    ("min_presence", _MIN_PRESENCE_VALUES),  # again, since its optimum depends on "foreground"
]
_MIN_SCORE_GAIN = 0.003  # for a change to be accepted


class _CachedPredictions:
    """One model's predicted maps for some images, to decode with different thresholds."""

    def __init__(self, model: Model, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._calibrations = [sample.get_calibration(model) for sample in samples]
        self._maps = [
            sample.segment(model, calibration).maps
            for sample, calibration in zip(samples, self._calibrations, strict=True)
        ]

    def score_decoding(self, model: Model) -> float:
        """Return the selection score of the cached maps, decoded with the thresholds of `model`."""
        predictions = []
        for sample, maps, calibration in zip(
            self._samples, self._maps, self._calibrations, strict=True
        ):
            decoding = model.config.get_decoding(not sample.is_3d)
            instances = decode_instances(maps, decoding, calibration, sample.image)
            predictions.append(instances.rasterize_labels(sample.image.shape))
        return MatchCounts.from_predictions(self._samples, predictions).compute_selection_score()


def search_thresholds(models: Sequence[Model], samples: Sequence[Sample], deadline: float) -> Model:
    """Select the best of `models`, and optimize its decoding thresholds one at a time.

    Args:
        models: The variants to compare. Of two with similar scores, the earlier is selected.
        samples: The labelled images to score on.
        deadline: The value of `time.monotonic()` after which no further candidate is tried.

    Returns:
        The selected model, with the best thresholds found.
    """
    best_model = models[0]
    start_time = time.monotonic()
    best_predictions = _CachedPredictions(best_model, samples)
    best_score = best_predictions.score_decoding(best_model)
    evaluation_s = time.monotonic() - start_time
    for model in models[1:]:
        if time.monotonic() + 2 * evaluation_s > deadline:
            break
        predictions = _CachedPredictions(model, samples)
        if (score := predictions.score_decoding(model)) > best_score + _MIN_SCORE_GAIN:
            best_model = model
            best_predictions = predictions
            best_score = score
    is_mostly_2d = 2 * sum(not sample.is_3d for sample in samples) > len(samples)
    decoding_key = best_model.config.get_decoding_key(is_mostly_2d)
    for name, values in _SEARCH_SPACE:
        for value in values:
            current_value = getattr(getattr(best_model.config, decoding_key), name)
            if time.monotonic() < deadline and value != current_value:
                model = best_model.with_settings(decoding_key, **{name: value})
                if (score := best_predictions.score_decoding(model)) > best_score + _MIN_SCORE_GAIN:
                    best_model = model
                    best_score = score
    return best_model
