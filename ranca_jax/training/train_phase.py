"""The training loop of one phase, from its first step or from a checkpoint."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import jax
import numpy as np

from ranca_jax.errors import RancaError
from ranca_jax.geometry import ceil_div
from ranca_jax.model import Model, get_backbone_config, initialize_network
from ranca_jax.networks.backbone import Weights
from ranca_jax.networks.precision import measure_input_ranges
from ranca_jax.networks.weight_transfer import transfer_weights
from ranca_jax.training.checkpoints import CheckpointStore
from ranca_jax.training.config import TrainConfig
from ranca_jax.training.data_loader import (
    BatchLoader,
    choose_worker_count,
    derive_seed,
    iter_step_batches,
)
from ranca_jax.training.image_pool import split_batch_size
from ranca_jax.training.patches import Batch
from ranca_jax.training.phases import NetworkTrainingSpec, Phase
from ranca_jax.training.samples import Sample
from ranca_jax.training.step import Trainer, TrainState, create_optimizer

# Takes the number of completed steps, and each stream's mean loss since the previous call.
LossCallback = Callable[[int, list[float]], None]

_REPORT_COUNT = 200  # in a long phase. The host waits for the device only at a report.
_RANGE_BATCH_COUNT = 24
# The quantile over patches of each activation range, so that a rare, very bright patch does not
# reduce the precision of all others.
_RANGE_QUANTILE = 0.97


def _get_initial_weights(config: TrainConfig, spec: NetworkTrainingSpec, model: Model) -> Weights:
    """Return random weights, overwritten by those of `spec.name` or `spec.parent` in `model`."""
    key = jax.random.key(derive_seed(config, spec, 0))
    trained = model.networks.get(spec.name) or model.networks.get(spec.parent or "", {})
    return transfer_weights(initialize_network(config.model, spec.name, key), trained)


def _finalize_weights(
    config: TrainConfig, spec: NetworkTrainingSpec, weights: Weights, batches: Sequence[Batch]
) -> Weights:
    """Round kernels to `config.stored_as`, and add the input ranges that quantization needs."""

    def round_leaf(leaf: np.ndarray) -> np.ndarray:
        return np.asarray(leaf, config.stored_as if leaf.ndim > 1 else None).astype(np.float32)

    def pool_ranges(*leaves: np.ndarray) -> np.ndarray:
        return np.quantile(np.concatenate(leaves), _RANGE_QUANTILE, axis=0).astype(np.float32)

    weights = jax.tree.map(round_leaf, weights)
    backbone = get_backbone_config(config.model, spec.name)
    patch_ranges = [
        measure_input_ranges(backbone, weights, patches["planes"], patches.get("context"))
        for batch in batches
        for patches in batch
    ]
    ranges = jax.tree.map(pool_ranges, *patch_ranges)
    return weights | ({"ranges": ranges} if ranges else {})


def _load_range_batches(
    config: TrainConfig, phase: Phase, samples: Sequence[Sample], model: Model
) -> list[tuple[Batch, ...]]:
    """Return a few batches for each network of `phase`, to measure its input ranges on."""
    step_count = min(_RANGE_BATCH_COUNT, config.round_steps, phase.schedule.steps)
    schedule = phase.schedule.model_copy(update={"steps": step_count, "pools": 1})
    config = config.model_copy(update={"pool_mpx": min(config.pool_mpx, 3)})
    loader = BatchLoader(config, phase.specs, schedule, samples, model)
    return list(zip(*map(loader, range(step_count)), strict=True))


def train_phase(
    config: TrainConfig,
    phase: Phase,
    samples: Sequence[Sample],
    model: Model,
    checkpoint_directory: Path,
    report_losses: LossCallback,
) -> dict[str, Weights]:
    """Train the networks of one phase.

    Args:
        config: The training config.
        phase: The networks to train, and their schedule.
        samples: The stored training images.
        model: The networks trained so far, which supply initial weights and context.
        checkpoint_directory: Where checkpoints are written, and restored from if one exists.
        report_losses: Called at regular intervals, and after every checkpoint.

    Returns:
        The trained weights, by network name.
    """
    schedule = phase.schedule
    initial_weights = {spec.name: _get_initial_weights(config, spec, model) for spec in phase.specs}
    if not schedule.steps:
        return {name: model.networks.get(name, value) for name, value in initial_weights.items()}
    optimizer = create_optimizer(config, schedule)
    initial_states = [
        TrainState(weights, jax.jit(optimizer.init)(weights["params"]))
        for weights in initial_weights.values()
    ]
    checkpoints = CheckpointStore(checkpoint_directory)
    start_step, states = checkpoints.restore(jax.device_get(initial_states))
    first_spec = phase.specs[0]
    trainer = Trainer(
        get_backbone_config(config.model, first_spec.name),
        optimizer,
        states,
        list(split_batch_size(samples, first_spec, config, schedule.batch).values()),
        is_finetuning=first_spec.parent is not None,
    )
    loader = BatchLoader(config, phase.specs, schedule, samples, model)
    report_interval = min(ceil_div(schedule.steps, _REPORT_COUNT), config.checkpoint_steps)
    with closing(iter_step_batches(loader, start_step, choose_worker_count(schedule))) as iterator:
        for step, batches in enumerate(iterator, start_step + 1):
            trainer.dispatch_step(batches)
            is_checkpoint = step % config.checkpoint_steps == 0 or step == schedule.steps
            if is_checkpoint or step % report_interval == 0:
                losses = trainer.pop_mean_losses()
                if not np.isfinite(losses).all():
                    raise RancaError(
                        f"{phase.name} diverged by step {step}, with losses {losses}: lower its "
                        f"learning_rate from {schedule.learning_rate}"
                    )
                if is_checkpoint:
                    checkpoints.save(step, trainer.fetch_states())
                report_losses(step, losses)
    range_batches = _load_range_batches(config, phase, samples, model)
    return {
        spec.name: _finalize_weights(config, spec, state.weights, batches)
        for spec, state, batches in zip(
            phase.specs, trainer.fetch_states(), range_batches, strict=True
        )
    }
