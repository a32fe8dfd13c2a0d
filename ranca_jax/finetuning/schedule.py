"""The training config and phases of fine-tuning, and step counts that fit a time budget."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranca_jax.config import ModelConfig, Routing, UNetConfig
from ranca_jax.model import (
    ISOLATED,
    STREAMS,
    Model,
    get_clump_names,
    get_network_names,
    get_stage_names,
)
from ranca_jax.training.config import DataSource, Schedule, Schedules, TrainConfig
from ranca_jax.training.image_pool import build_pool
from ranca_jax.training.phases import NetworkTrainingSpec, Phase
from ranca_jax.training.samples import Sample
from ranca_jax.training.train_phase import train_phase

_FIRST_NETWORK = get_stage_names(1)[0]
_PROBE_STEP_COUNT = 16
_UNREACHABLE_UNCERTAINTY = 1e9  # a routing threshold that no tile exceeds
_FIRST_PHASE_TIME_FRACTION = 0.5  # if a specialist's phase follows


def _reduce_to_one_stream(config: ModelConfig, has_specialist: bool) -> ModelConfig:
    """Keep one stream and at most one specialist: minutes are too few to train six networks."""
    routing = config.refinement.routing or Routing()
    routing = routing.model_copy(update={"cascade_doubt": _UNREACHABLE_UNCERTAINTY})
    refinement = config.refinement.model_copy(
        update={"routing": routing if isinstance(config.backbone, UNetConfig) else None}
    )
    return config.model_copy(
        update={"stages": 1, "clump_stages": int(has_specialist), "refinement": refinement}
    )


def build_finetuning_config(model_config: ModelConfig, seed: int = 0) -> TrainConfig:
    """Build the training config for fine-tuning.

    Args:
        model_config: The config of the starting model.
        seed: The random seed.

    Returns:
        The config. Its data source and step counts are placeholders.
    """
    has_specialist = bool(
        model_config.specialist and model_config.clump_stages and model_config.refinement.routing
    )
    return TrainConfig(
        seed=seed,
        model=_reduce_to_one_stream(model_config, has_specialist),
        data=(DataSource(folder="examples"),),
        schedules=Schedules(
            first_stage=Schedule(batch=12, patch_px=64, learning_rate=0.0007),
            clumps=Schedule(batch=4, patch_px=96, learning_rate=0.0005),
        ),
        stray_share=0,
        pool_mpx=3,
        round_steps=400,
        checkpoint_steps=800,
    )


def plan_finetuning_phases(config: TrainConfig) -> list[Phase]:
    """Return the first network's phase, and the clump specialist's if `config` has one."""
    first_spec = NetworkTrainingSpec(_FIRST_NETWORK, "cascade", STREAMS)
    context_stages = ((_FIRST_NETWORK,) * len(STREAMS),)
    clump_specs = [
        NetworkTrainingSpec(name, "clump", STREAMS, context_stages=context_stages)
        for name in get_clump_names(config.model)
    ]
    return [
        Phase("stage1", [first_spec], config.schedules.first_stage),
        *(Phase(spec.name, [spec], config.schedules.clumps) for spec in clump_specs),
    ]


def fill_untrained_networks(model: Model) -> Model:
    """Return `model` with exactly the networks that its config names.

    The second stream and the isolated specialist are not fine-tuned, so they get the weights of
    the first stream and the clump specialist.
    """
    substitutes = dict.fromkeys(get_stage_names(1), _FIRST_NETWORK)
    substitutes[ISOLATED] = next(iter(get_clump_names(model.config)), "")
    names = get_network_names(model.config)
    networks = {name: model.networks[substitutes.get(name, name)] for name in names}
    return replace(model, networks=networks)


def remove_specialists(model: Model) -> Model:
    config = _reduce_to_one_stream(model.config, has_specialist=False)
    return fill_untrained_networks(replace(model, config=config))


class StepTiming(NamedTuple):
    """The fixed cost of a phase and the cost of each step, in seconds."""

    startup_s: float
    step_s: float

    def get_step_count(self, remaining_s: float, is_last_phase: bool) -> int:
        """Return a phase's steps, so that all phases end within `remaining_s`; 0 if 20 or fewer."""
        time_fraction = 1 if is_last_phase else _FIRST_PHASE_TIME_FRACTION
        budget_s = remaining_s * time_fraction - self.startup_s
        return int(budget_s / self.step_s) if budget_s > 20 * self.step_s else 0


def measure_step_timing(
    config: TrainConfig, phase: Phase, samples: Sequence[Sample], model: Model
) -> StepTiming:
    """Estimate the timing of `phase`, by training a few steps on a pool of a tenth of the size."""
    probe_config = config.model_copy(update={"pool_mpx": config.pool_mpx / 10})
    step_times = []
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.monotonic()
        train_phase(
            probe_config,
            phase.with_steps(_PROBE_STEP_COUNT),
            samples,
            model,
            Path(directory),
            lambda *_: step_times.append(time.monotonic()),
        )
    end_time = time.monotonic()
    build_pool(np.random.default_rng(0), samples, phase.specs[0], probe_config, model)
    pool_s = 10 * (time.monotonic() - end_time)
    step_s = float(np.diff(step_times[2:-2]).mean()) + pool_s / config.round_steps / 2
    return StepTiming((end_time - start_time) / 2 + 2 * pool_s, 1.03 * step_s)
