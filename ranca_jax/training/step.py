"""One training step for one or two streams, under pmap on any number of devices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ranca_jax.config import BackboneConfig
from ranca_jax.networks.backbone import Weights, get_backbone, vmap_patches
from ranca_jax.networks.layers import DEVICE_AXIS
from ranca_jax.training.config import Schedule, TrainConfig
from ranca_jax.training.loss import compute_loss
from ranca_jax.training.patches import Batch


class TrainState(NamedTuple):
    weights: Weights
    optimizer_state: optax.OptState


def _get_muon_dimension_numbers(params: Any) -> Any:
    """Give Muon each kernel as a matrix from all inputs to outputs. Other parameters use Adam."""

    def get_dimension_numbers(leaf: jax.Array) -> Any:
        input_axes = tuple(range(leaf.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(input_axes, leaf.ndim - 1) if input_axes else None

    return jax.tree.map(get_dimension_numbers, params)


def create_optimizer(config: TrainConfig, schedule: Schedule) -> optax.GradientTransformation:
    """Return the optimizer that `config` names, with the learning rate and length of `schedule`."""
    peak_rate = schedule.learning_rate
    step_count = max(schedule.steps, 1)
    if config.optimiser == "sgd":
        return optax.sgd(lambda step: peak_rate / (1 + config.decay * step), config.momentum)

    def get_learning_rate(step: Any) -> jax.Array:
        warmup = (step + 1) / min(100, 1 + step_count / 10)
        return peak_rate * jnp.minimum(jnp.minimum(warmup, 1), (1 - step / step_count) / 0.8)

    muon = optax.contrib.muon(
        get_learning_rate,
        beta=config.momentum,
        weight_decay=0.03,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=_get_muon_dimension_numbers,
    )
    return optax.chain(optax.clip_by_global_norm(1), muon)


class Trainer:
    """Holds the streams' states on the devices, and updates them step by step.

    Each stream gets an equal group of devices, and shards its batch within that group. With fewer
    devices than streams, one device runs the streams in sequence.

    Args:
        backbone: The architecture of every stream.
        optimizer: The optimizer of every stream.
        states: The initial state of each stream.
        batch_sizes: The numbers of 2D and 3D patches in a batch. The shard count divides each.
        is_finetuning: Whether the weights come from a trained network.
    """

    def __init__(
        self,
        backbone: BackboneConfig,
        optimizer: optax.GradientTransformation,
        states: Sequence[TrainState],
        batch_sizes: Sequence[int],
        is_finetuning: bool,
    ) -> None:
        devices_per_stream = jax.local_device_count() // len(states)
        self._shard_count = max(
            count
            for count in range(1, max(devices_per_stream, 1) + 1)
            if math.gcd(*batch_sizes) % count == 0
        )
        self._group_count = len(states) if devices_per_stream else 1
        device_ids = np.arange(self._group_count * self._shard_count).reshape(self._group_count, -1)
        self._device_groups = (
            tuple(map(tuple, device_ids.tolist())) if self._shard_count > 1 else None
        )
        self._network = get_backbone(backbone).build_training_module(
            self._device_groups, is_finetuning
        )
        self._optimizer = optimizer
        self._update_devices = jax.pmap(self._update_device, DEVICE_AXIS, donate_argnums=0)
        self._pending_losses: list[Any] = []
        upload = jax.pmap(lambda tree: tree)  # a step on host arrays would be compiled separately
        self._states = upload(
            self._distribute(states, lambda leaf: np.stack([leaf] * self._shard_count))
        )

    def _distribute(self, stream_trees: Sequence[Any], shard_leaf: Callable) -> list[Any]:
        """Return one tree for each stream that a device runs, with a leading device axis."""
        sharded = [jax.tree.map(shard_leaf, tree) for tree in stream_trees]
        if self._group_count == 1:
            return sharded
        return [jax.tree.map(lambda *leaves: np.concatenate(leaves), *sharded)]

    def _gather(self, distributed_trees: list[Any]) -> list[Any]:
        """Return one host tree for each stream, from the first device of its group."""
        first_device_ids = range(0, self._group_count * self._shard_count, self._shard_count)
        return [
            jax.tree.map(itemgetter(device_id), tree)
            for tree in jax.device_get(distributed_trees)
            for device_id in first_device_ids
        ]

    def _update_stream(self, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        def compute_batch_loss(params: Any) -> tuple[jax.Array, Any]:
            apply_network = vmap_patches(
                partial(
                    self._network.apply, state.weights | {"params": params}, mutable=["batch_stats"]
                )
            )
            patch_count = sum(len(patches["planes"]) for patches in batch)
            loss = jnp.zeros(())
            for patches in batch:
                outputs, batch_stats = apply_network(patches["planes"], patches.get("context"))
                targets = jnp.asarray(patches["targets"])
                loss += len(outputs) / patch_count * compute_loss(outputs, targets)
            return loss, jax.tree.map(itemgetter(0), batch_stats)  # equal for all patches

        params = state.weights["params"]
        (loss, batch_stats), gradient = jax.value_and_grad(compute_batch_loss, has_aux=True)(params)
        if self._device_groups:
            loss, gradient = jax.lax.pmean(
                (loss, gradient), DEVICE_AXIS, axis_index_groups=self._device_groups
            )
        updates, optimizer_state = self._optimizer.update(gradient, state.optimizer_state, params)
        weights = {**batch_stats, "params": optax.apply_updates(params, updates)}
        return TrainState(weights, optimizer_state), loss

    def _update_device(self, states: list[TrainState], batches: list[Batch]) -> tuple[list, list]:
        results = [self._update_stream(*pair) for pair in zip(states, batches, strict=True)]
        return [state for state, _ in results], [loss for _, loss in results]

    def dispatch_step(self, batches: Sequence[Batch]) -> None:
        """Start a step with one batch for each stream, without waiting for it."""
        sharded_batches = self._distribute(
            batches, lambda leaf: leaf.reshape(self._shard_count, -1, *leaf.shape[1:])
        )
        self._states, losses = self._update_devices(self._states, sharded_batches)
        self._pending_losses.append(losses)

    def pop_mean_losses(self) -> list[float]:
        """Wait for all steps, and return each stream's mean loss since the previous call."""
        step_losses = [self._gather(losses) for losses in self._pending_losses]
        self._pending_losses = []
        return [float(mean) for mean in np.mean(step_losses, axis=0)]

    def fetch_states(self) -> list[TrainState]:
        """Copy each stream's state to the host."""
        return self._gather(self._states)
